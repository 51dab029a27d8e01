"""What an expert goes on learning from, and what it declines to learn from."""

import pytest
import torch
from experts import change, expert, same_tensors, single
from tiny import calibrated, clean, noisy, tinted, trained

from hf_swiftta.method import health


def with_an_expert(kind="vit", **fields):
    model = calibrated(kind, cfa="off", **fields)
    for seed in range(3):
        model(noisy(16, seed))
    assert len(model.experts) == 1 and model.experts[0].images
    return model


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_a_frozen_camera_is_served_and_not_learnt_from(kind):
    model, frame = trained(kind, cfa="off"), noisy(1, 9)
    (expert_id,) = model(frame).expert_ids.tolist()
    before = expert(model, expert_id)
    assert model(frame.expand(40, -1, -1, -1)).expert_ids.all()
    assert expert(model, expert_id).images == before.images and same_tensors(expert(model, expert_id), before)


@pytest.mark.parametrize("fault", [None, "collapsed"])
def test_a_frozen_picture_neither_withdraws_an_expert_nor_erases_a_withdrawn_one(fault, monkeypatch):
    model, frame = with_an_expert(), noisy(1, 9)
    model(frame)
    change(model, health=health.Health(fault=fault))
    before = expert(model)
    monkeypatch.setattr(health, "REST", 16)
    monkeypatch.setattr(health, "RATE", 1)
    monkeypatch.setattr(health, "fault_in", lambda *_: "collapsed")  # were there a verdict, it would be this
    for _ in range(4):
        model(frame + 0.01 * torch.randn(16, 3, 32, 32))
    after = expert(model)
    assert (after.health.fault, after.rollbacks) == (fault, 0) and same_tensors(after, before)


@pytest.mark.parametrize("router", ["groups", "single"])
def test_one_dim_frame_does_not_stop_an_experts_learning(router):
    dimmed, usual = (with_an_expert(router=router, layer_norms=True, settle_after=0, guard=False) for _ in range(2))
    dimmed(0.08 * (noisy(1, 8) + 1) - 1), usual(noisy(1, 8))
    before = expert(dimmed)
    for seed in range(10, 18):
        assert dimmed(noisy(4, seed)).expert_ids.tolist() == [1] * 4
        usual(noisy(4, seed))
    assert all(expert(dimmed).updates[name] > count for name, count in before.updates.items())
    assert dimmed.experts[0].images >= usual.experts[0].images - 1


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_settled_expert_still_follows_its_domain(kind):
    model = single(kind)
    model(tinted(8))
    change(model, updates=dict.fromkeys(expert(model).updates, 10**6))
    before = expert(model).state["norm_statistics"]["offset"]
    for seed in range(24):
        model(2 * clean(4, seed))
    assert model.experts[0].settled and not torch.equal(expert(model).state["norm_statistics"]["offset"], before)


def test_an_update_that_overflows_is_dropped_and_learning_goes_on(monkeypatch):
    model = single(layer_norms=True, settle_after=0)
    model(tinted(8))
    before, grad = expert(model).state["norm_deltas"]["values"], torch.autograd.grad
    with monkeypatch.context() as patch:
        patch.setattr(torch.autograd, "grad", lambda *given: [own * torch.inf for own in grad(*given)])
        model(tinted(8, 1))
    assert torch.equal(expert(model).state["norm_deltas"]["values"], before)
    model(tinted(8, 2))
    after = expert(model).state["norm_deltas"]["values"]
    assert after.isfinite().all() and not torch.equal(after, before)

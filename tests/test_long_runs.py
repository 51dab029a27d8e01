"""Settling, waking, the guard, and what an expert declines to learn from."""

import copy
from dataclasses import replace

import pytest
import torch
from tiny import calibrated, mixed, noisy, tinted, trained

from hf_swiftta.config import Settings
from hf_swiftta.experts.course import Course


def follow(course, gaps, **fields):
    actions = []
    for gap in gaps:
        course, action = course.after(gap, 16, 16, Settings(**fields))
        actions.append(action)
    return course, actions


def change(model, expert_id, **fields):
    model._server.change_bank(lambda bank: bank.with_expert(expert_id, replace(bank.get(expert_id), **fields)))


def settle(model, expert_id):
    change(model, expert_id, course=Course(age=10**6, measured=128, level=1e3, best=1e3, settled=True))


def test_an_expert_settles_only_once_its_gap_has_stopped_falling():
    course, _ = follow(Course(), [0.98**step for step in range(200)])
    assert not course.settled
    assert follow(course, [0.98**200] * 100)[0].settled
    assert not follow(course, [0.98**200] * 500, settle_after=0)[0].settled


def test_a_settled_expert_sleeps_through_noise_and_wakes_young_at_a_slow_drift():
    settled = Course(age=10**6, measured=128, level=0.2, best=0.2, settled=True)
    assert follow(settled, (0.2 + 0.05 * torch.randn(2000)).abs().tolist())[0].settled
    woken, _ = follow(settled, torch.linspace(0.2, 0.4, 100).tolist(), settle_after=2000)
    assert not woken.settled and woken.age < 1000 and not woken.rollbacks


def test_a_gap_that_going_back_does_not_cure_is_no_rollback():
    course, _ = follow(Course(), [0.2] * 6)
    course, actions = follow(course, [3.0] * 3)
    assert actions[0] == "go back to the copy" and (course.rollbacks, course.age) == (0, 16)


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("kind", ["vit", "segformer"])
def test_a_collapsed_expert_is_rolled_back_and_says_so(kind, guard, caplog, no_witness):
    model = calibrated(kind, router="single", cfa="off", class_term=False, equaliser=False, guard=guard, settle_after=0)
    for seed in range(60):
        model(tinted(8, seed))
    healthy, expert = model.experts[0].gap, model._server.keeper.state.bank.experts[1]
    change(model, 1, tensors={"layer_norms": 3 * torch.randn_like(expert.tensors["layer_norms"])})
    for seed in range(60, 80):
        model(tinted(8, seed))
    assert model.experts[0].rollbacks == guard == ("Expert 1 was rolled back" in caplog.text)
    assert (model.experts[0].gap < 1.5 * healthy) == guard


@pytest.mark.parametrize("kind", ["vit", "segformer"])
def test_a_settled_expert_costs_no_backward_pass_and_wakes_when_its_domain_moves(kind, monkeypatch, no_witness):
    model = calibrated(kind, router="single", cfa="off", settle_after=100)
    for seed in range(300):
        if model(tinted(8, seed)) and model.experts[0].settled:
            break
    steps = model.experts[0].steps
    with monkeypatch.context() as patch:
        patch.delattr(torch.autograd, "grad")
        model(tinted(8, 0))
    assert model.experts[0].settled and model.experts[0].steps == steps
    for seed in range(12):
        model(10 * noisy(8, seed))
    assert model.experts[0].steps > steps


@pytest.mark.parametrize("kind", ["vit", "distilled", "segformer"])
def test_only_images_whose_expert_learns_pay_for_a_gradient(kind):
    model, x = trained(kind), mixed(18, 9)
    everyone = copy.deepcopy(model)
    settle(model, 1)
    passes = []
    last = model._server.engine.targets.blocks(model._server.engine.network)[-1]
    last.register_forward_hook(lambda _, __, output: passes.append((len(output), output.requires_grad)))
    out = model(x)
    learning = int((out.expert_ids > 1).sum())
    assert passes == [(learning, True), (18 - learning, False)] and 1 in out.expert_ids
    torch.testing.assert_close(out.logits, everyone(x).logits, atol=1e-4, rtol=1e-4)
    own, theirs = (m._server.keeper.state.bank.experts[2].resume["moments"] for m in (model, everyone))
    torch.testing.assert_close(own, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["vit", "segformer", "resnet"])
def test_a_frozen_camera_is_served_and_teaches_nothing(kind):
    model, frame = trained(kind, cfa="off"), noisy(1, 9)
    model(frame)
    before = model.experts, model._binding.package(model._server, False, None).files
    assert model(frame.expand(40, -1, -1, -1)).expert_ids.all()
    assert (model.experts, model._binding.package(model._server, False, None).files) == before

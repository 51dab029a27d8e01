"""Where backward passes are spent: the pace, the budget and the witness."""

from dataclasses import replace

import pytest
import torch
from tiny import base, calibrated, clean, mixed, noisy, snapshot, tinted

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.config import Settings
from hf_swiftta.experts.course import MOST_CREDIT, Course
from hf_swiftta.experts.standing import Standing


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each backward pass through the model."""
    sizes, grad = [], torch.autograd.grad

    def counted(loss, inputs, **more):
        sizes.extend([len(inputs[0])] if isinstance(inputs, list) and inputs[0].ndim == 3 else [])
        return grad(loss, inputs, **more)

    monkeypatch.setattr(torch.autograd, "grad", counted)
    return sizes


def spent(course, lessons, **fields):
    taken = []
    for lesson in lessons:
        course, graded = course.spending(lesson, Settings(**fields))
        taken.append(graded)
    return torch.tensor(taken)


@pytest.mark.parametrize("budget", [1, 1.1, 1.13, 1.25, 1.5, 1.99, 2, 5])
def test_no_start_of_a_stream_overspends_and_the_whole_of_it_spends_what_it_may(budget):
    share, taken = min(1, max(0, (budget - 1.1) / 0.9)), spent(Course(), range(1000), budget=budget)
    assert (taken.cumsum(0) <= share * torch.arange(1, 1001) + 1e-3).all() and taken.sum() >= 1000 * share - 1.001


def test_repeats_save_up_for_new_scenes_but_not_without_end():
    video = [frame // 10 if frame % 10 == 9 else None for frame in range(500)]
    assert spent(Course(), video, budget=1.2).sum() == 50
    assert spent(Course(), [None] * 5000 + [*range(40)], budget=1.11).sum() == MOST_CREDIT
    assert not spent(Course(credit=MOST_CREDIT), range(40), budget=1).any()


def test_the_pace_falls_with_age_and_rises_with_the_gap_and_takes_turns_among_cameras():
    def pace(age, level):
        return Course(age=age, level=level).pace(Settings(settle_after=50))

    assert pace(49, 0) == 1 == pace(100, 0.2) and pace(75, 0.1) == pytest.approx(16 / 81) == pace(150, 0.2)
    assert pace(10**6, 0.1) == 1 / 16
    taken = spent(Course(age=60, level=0.1), range(1200), settle_after=50)
    for cameras in (2, 3, 4):
        assert (taken.view(-1, cameras).float().mean(0) - pace(60, 0.1)).abs().max() < 0.02


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("kind", ["vit", "segformer"])
def test_a_wrapper_keeps_to_its_budget_and_counts_every_lesson(kind, size, passes, no_witness):
    model = calibrated(kind, router="single", budget=1.325, settle_after=0)
    for batch in tinted(48).split(size):
        model(batch)
    expert = model._server.keeper.state.bank.get(1)
    assert sum(passes) == 12 == expert.course.age and expert.images == 48 and expert.tensors["layer_norms"].any()
    assert kind == "segformer" or expert.offset.scenes == 48 == expert.resume["tracked_images"]


def test_with_no_backward_pass_the_rest_still_learns_and_more_budget_takes_up_the_deltas(passes, tmp_path):
    model = calibrated(budget=1)
    for seed in range(8):
        model(noisy(16, seed))
    expert = model._server.keeper.state.bank.get(1)
    assert not passes and expert.tensors["layer_norms"].any() and not expert.course.settled
    assert expert.tensors["equaliser"].any() and expert.offset.mean.any()
    model.save_pretrained(tmp_path)
    SwiTTAWrapper.from_pretrained(tmp_path, base_model=model.model, budget=2)(noisy(16, 9))
    assert passes == [16]


@pytest.mark.parametrize("units", ["relative", "plain"])
def test_matching_takes_the_later_norms_half_way_to_their_clean_moments(units, no_witness):
    off = {"equaliser": False, "exposure": False, "recentre": False, "cfa": "off"}
    model, twin, seen = calibrated(router="single", budget=1, delta_units=units, **off), base().eval(), {}
    model.calibrate(clean(100))
    norms = [norm for block in twin.vit.layers[2:] for norm in (block.layernorm_before, block.layernorm_after)][:-1]
    for norm in norms:
        norm.register_forward_pre_hook(lambda own, given: seen.update({own: torch.layer_norm(given[0], (32,))}))

    def levels(x):
        twin(x)
        return [(seen[n][:, 1:].mean((0, 1)), seen[n][:, 1:].std(1, correction=0).log().mean(0)) for n in norms]

    x = clean(13, 5) + 0.1 * tinted(13)
    model(x)
    for norm, (home, usual), (mean, spread) in zip(norms, levels(clean(100)), levels(x), strict=True):
        gain, shift = (0.5 * 13 / 16 * gap.detach() for gap in (usual - spread, home - mean))
        norm.bias.data += norm.weight.data * (shift - gain * home.detach())
        norm.weight.data *= 1 + gain
    expected = twin(noisy(4)).logits
    assert (expected - base().eval()(noisy(4)).logits).abs().max() > 0.02
    torch.testing.assert_close(model(noisy(4)).logits, expected, atol=2e-3, rtol=0)


def test_matching_leaves_deltas_that_a_gradient_taught(learnt, tmp_path):
    learnt.save_pretrained(tmp_path)
    model = SwiTTAWrapper.from_pretrained(tmp_path, base_model=learnt.model, budget=1)
    routed = int(model(noisy(16, 9)).expert_ids.mode().values)
    before, after = (own._server.keeper.state.bank.get(routed) for own in (learnt, model))
    assert after.images > before.images and torch.equal(after.tensors["layer_norms"], before.tensors["layer_norms"])


@pytest.mark.parametrize("kind", ["vit", "segformer"])
def test_by_default_an_expert_settles_on_a_steady_domain(kind, passes, no_witness):
    model = calibrated(kind, cfa="off", class_term=False)  # a random model's classes explain nothing
    for seed in range(300):
        model(noisy(16, seed))
        if model.experts[0].settled:
            break
    expert, before = model.experts[0], sum(passes)
    model(noisy(16, 99))
    assert expert.settled and expert.gap < 0.5 * expert.first_gap and sum(passes) == before < 0.9 * expert.images


def test_going_back_in_a_split_batch_forgets_what_the_bad_deltas_showed(no_witness):
    model = calibrated(router="single", cfa="off", class_term=False, equaliser=False, budget=1.55, settle_after=0)
    for seed in range(30):
        model(tinted(16, seed))
    bad = {"layer_norms": 3 * torch.randn_like(model._server.keeper.state.bank.get(1).tensors["layer_norms"])}
    model._server.change_bank(lambda bank: bank.with_expert(1, replace(bank.get(1), tensors=bad)))
    for seed in range(30, 34):
        model(tinted(64, seed))
    assert model.experts[0].rollbacks == 1


def test_a_run_under_a_budget_resumes_exactly(tmp_path):
    model = calibrated(budget=1.4)
    for seed in range(3):
        model(mixed(17, seed))
    model.save_pretrained(tmp_path)
    resumed = SwiTTAWrapper.from_pretrained(tmp_path, base_model=model.model)
    for seed in range(3, 6):
        assert torch.equal(model(mixed(17, seed)).logits, resumed(mixed(17, seed)).logits)
    assert snapshot(model) == snapshot(resumed)


def test_the_witness_looks_less_often_at_an_expert_that_hardly_changes():
    old = Standing(frames=640)
    looks = [len(s.due(96, None, pace)) for s, pace in ((Standing(), 0), (old, 1), (old, 0.1))]
    assert looks == [6, 6, 2] and len(replace(old, fault="unrelated").due(96, None, 0)) == 6


@pytest.mark.parametrize("budget", [0.5, -1, float("nan"), float("inf"), "1.5", True])
def test_a_budget_is_a_number_from_one(budget):
    with pytest.raises(ValueError, match="budget"):
        SwiTTAConfig(budget=budget)

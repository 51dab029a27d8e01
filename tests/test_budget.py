"""Which batches a correction observes, and where backward passes are spent."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from experts import change, expert, single
from tiny import calibrated, clean, mixed, noisy, snapshot, tinted

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper
from hf_swiftta.config import Settings
from hf_swiftta.corrections.optimizer import BACKWARD, FORWARD, LOWEST_RATE, backward_rate
from hf_swiftta.method import health
from hf_swiftta.method.bank import Bank
from hf_swiftta.method.expert import Expert

BANK = replace(Bank.empty(1), experts={1: Expert({})})


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each backward pass through the model."""
    sizes, grad = [], torch.autograd.grad

    def counted(loss, inputs, **more):
        sizes.extend([len(inputs[0])] if isinstance(inputs, list) and inputs[0].ndim == 3 else [])
        return grad(loss, inputs, **more)

    monkeypatch.setattr(torch.autograd, "grad", counted)
    return sizes


def due(batches, rate, bank=BANK):
    correction = SimpleNamespace(name="any", update_rate=lambda _: rate, lowest_rate=0)
    return torch.tensor([replace(bank, batches=batch).is_due(correction) for batch in range(batches)])


@pytest.mark.parametrize("budget", [1, 1.13, 1.5, 5])
def test_every_start_of_a_stream_spends_its_budget_to_within_a_few_passes(budget):
    share = min(1, max(0, (budget - FORWARD) / BACKWARD))
    taken = due(1000, backward_rate(Settings(budget=budget), 0))
    assert (taken.cumsum(0) - share * torch.arange(1, 1001)).abs().max() <= (4 if 0 < share < 1 else 0)


def test_the_rate_of_backward_passes_falls_with_age_but_never_to_nothing():
    rates = [backward_rate(Settings(settle_after=50, budget=5), images) for images in (0, 50, 75, 100, 10**6)]
    assert rates[0] == rates[1] == 1 > rates[2] > rates[3] > rates[4] == LOWEST_RATE > 0
    assert backward_rate(Settings(settle_after=0, budget=5), 10**6) == 1


@pytest.mark.parametrize("cameras", [2, 3, 4, 8])
def test_updates_reach_every_camera_that_takes_turns(cameras):
    for rate in (1 / 2, 1 / 8, 1 / 16):
        shares = due(3072, rate).view(-1, cameras).float().mean(0)
        assert shares.tolist() == pytest.approx([rate] * cameras, rel=0.25)


@pytest.mark.parametrize("cameras", [2, 3, 4, 8])
def test_the_check_for_harm_reaches_every_camera_that_takes_turns_however_frames_are_batched(cameras):
    sampled = torch.tensor(BANK.sampled_for_health(6144))
    shares = (sampled % cameras).bincount(minlength=cameras) / (6144 / cameras)
    assert shares.tolist() == pytest.approx([health.RATE] * cameras, rel=0.25)
    starts = range(0, 6144, cameras)
    assert [s + row for s in starts for row in replace(BANK, frames=s).sampled_for_health(cameras)] == sampled.tolist()


def test_only_an_expert_that_is_in_use_and_may_change_asks_for_more_than_the_lowest_rate():
    pinned, withdrawn = Expert({}, pinned=True), Expert({}, health=health.Health(fault="collapsed"))
    assert due(8, 1).all() and not due(8, 1, replace(BANK, recent=(0,))).any()
    assert not due(8, 1, replace(BANK, experts={1: pinned, 2: withdrawn})).any()


@pytest.mark.parametrize(("kind", "size"), [("vit", 1), ("segformer", 4)])
def test_a_wrapper_keeps_to_its_budget_and_counts_every_image(kind, size, passes):
    model = single(kind, layer_norms=True, budget=FORWARD + BACKWARD / 4, settle_after=0)
    for batch in tinted(48).split(size):
        model(batch)
    assert abs(sum(passes) - 12) <= 2 * size and expert(model).updates["norm_deltas"] == sum(passes)
    assert expert(model).images == 48 and expert(model).state["norm_deltas"]["values"].any()


def test_with_no_backward_pass_the_rest_still_learns_and_more_budget_takes_up_the_deltas(passes, tmp_path):
    model = single(layer_norms=True, budget=1)
    model(noisy(16))
    assert not passes and expert(model).state.keys() == {"spectrum", "norm_statistics", "recentring"}
    model.save_pretrained(tmp_path)
    SwiTTAWrapper.from_pretrained(tmp_path, base_model=model.model, budget=5)(noisy(16, 9))
    assert passes == [16]


def test_a_settled_expert_takes_few_backward_passes(passes):
    model = single(layer_norms=True, settle_after=8)
    model(noisy(8))
    assert not model.experts[0].settled
    change(model, updates=dict.fromkeys(expert(model).updates, 10**6))
    for seed in range(32):
        model(noisy(1, seed))
    assert model.experts[0].settled and 0 < len(passes[1:]) <= 32 * LOWEST_RATE + 2


def test_a_run_under_a_budget_resumes_exactly(tmp_path):
    model = calibrated(layer_norms=True, budget=1.6)
    for seed in range(5):
        model(mixed(17, seed))
    model.save_pretrained(tmp_path)
    resumed = SwiTTAWrapper.from_pretrained(tmp_path, base_model=model.model)
    for seed in range(5, 8):
        assert torch.equal(model(mixed(17, seed)).logits, resumed(mixed(17, seed)).logits)
    assert snapshot(model) == snapshot(resumed) and "norm_deltas" in expert(model).state


@pytest.mark.parametrize("budget", [0.5, -1, float("nan"), float("inf"), "1.5", True])
def test_a_budget_is_a_number_from_one(budget):
    with pytest.raises(ValueError, match="budget"):
        SwiTTAConfig(budget=budget)


@pytest.mark.parametrize("shifted_first", [True, False])
def test_an_expert_learns_wherever_its_frames_lie_in_a_batch(shifted_first):
    model = calibrated()
    for seed in range(4):
        model(torch.cat([noisy(16, seed), clean(40, 50 + seed)][:: 1 if shifted_first else -1]))
    (expert,) = model._server.keeper.state.bank.experts.values()
    assert expert.updates["spectrum"] == expert.images == 48 and expert.updates["norm_statistics"] >= 16


def test_a_domain_that_comes_rarely_is_still_learnt():
    model = calibrated()
    model(noisy(16))
    bank = replace(model._server.keeper.state.bank, recent=(0,))
    statistics = model._server.engine.corrections["norm_statistics"]
    due = [replace(bank, batches=batch).is_due(statistics) for batch in range(800)]
    assert sum(due) / 800 == pytest.approx(statistics.lowest_rate, abs=0.01)

import itertools

import numpy as np
import pytest
import torch

from hf_swiftta.config import Settings
from hf_swiftta.method import cfa


def smooth(logits, streams=None, contexts=None, **fields):
    results, contexts = cfa.aggregator(Settings(**fields))(
        contexts or {}, logits.unbind(), streams or "a" * len(logits)
    )
    return torch.stack(results), contexts


def weak_classifier(labels, classes=50):
    """Calibrated logits that are right about half the time."""
    return 2.2 * (torch.randn(len(labels), classes) + 2.2 * torch.nn.functional.one_hot(labels, classes))


def test_window_is_equations_8_to_12():
    logits, window = 2 * torch.randn(25, 6), 5
    averages = []
    for c in range(1, window + 1):
        mask = torch.tensor([[(max(0, i - c + 1) <= j <= i) / min(c, i + 1) for j in range(25)] for i in range(25)])
        averages.append((mask @ logits).softmax(1))
    stacked = torch.stack(averages, dim=1)
    expected = stacked[range(25), stacked.amax(2).argmax(1)]
    torch.testing.assert_close(smooth(logits, cfa="window", cfa_window=window, cfa_protect=1.0)[0].exp(), expected)


def test_filter_is_the_posterior_over_all_class_sequences(monkeypatch):
    monkeypatch.setattr(cfa.Filter, "scored", lambda _, frame, posterior: posterior)
    monkeypatch.setattr(cfa, "REPEAT", 0)
    monkeypatch.setattr(cfa, "FORGETTING", 1.0)
    monkeypatch.setattr(cfa, "TRUST", 0)
    monkeypatch.setattr(cfa, "LEAST_DOUBT", 0)
    monkeypatch.setattr(cfa, "SHARE_PRIOR", 1e9)  # so the shares stay even
    logits = 1.5 * torch.randn(5, 3)
    likelihood, expected = logits.softmax(1).numpy(), np.zeros(3)
    for stay, path in itertools.product(cfa.STAY, itertools.product(range(3), repeat=5)):
        prior = np.prod([stay * (a == b) + (1 - stay) / 3 for a, b in itertools.pairwise(path)])
        expected[path[-1]] += 3 ** (cfa.DOUBT * (stay == 0)) * prior * likelihood[range(5), path].prod()
    assert smooth(logits, cfa_protect=1.0)[0][-1].exp().numpy() == pytest.approx(expected / expected.sum(), rel=1e-4)


@pytest.mark.parametrize("kind", ["filter", "window"])
@pytest.mark.parametrize("seed", range(3))
def test_neither_batching_nor_other_streams_matter(kind, seed):
    rng, logits = np.random.default_rng(seed), 3 * torch.randn(60, 7)
    streams = rng.choice(["a", "b"], 60)
    contexts, parts = {}, []
    for rows in np.split(np.arange(60), np.sort(rng.choice(np.arange(1, 60), 8, replace=False))):
        part, contexts = smooth(logits[rows], list(streams[rows]), contexts, cfa=kind)
        parts.append(part)
    assert torch.equal(torch.cat(parts)[streams == "a"], smooth(logits[streams == "a"], cfa=kind)[0])


def test_filter_helps_in_runs_and_does_no_harm_without():
    def errors(labels):
        logits = weak_classifier(labels)
        return [float((values.argmax(1) != labels).float().mean()) for values in (logits, smooth(logits)[0])]

    alone, filtered = errors(torch.randint(50, (50,)).repeat_interleave(20))
    assert filtered < 0.35 * alone
    alone, filtered = errors(torch.randint(50, (1000,)))
    assert filtered <= alone + 0.005


def test_filter_lets_go_soon_after_the_runs_end(monkeypatch):
    runs = 14.0 * torch.nn.functional.one_hot(torch.arange(20).repeat_interleave(20), 1000) + torch.randn(400, 1000) / 5
    labels = torch.arange(100, 200)
    independent = torch.tensor([14.0, 6.0]).repeat(50)[:, None] * torch.nn.functional.one_hot(labels, 1000)

    def last_overruled():
        said = smooth(torch.cat([runs, independent]))[0][len(runs) :].argmax(1)
        return int((said != labels).nonzero().max())

    assert last_overruled() < 35
    monkeypatch.setattr(cfa, "MOST_LEAD", float("inf"))
    assert last_overruled() > 90


def test_a_lost_models_favourite_guess_is_not_taken_for_a_run(monkeypatch):
    labels = torch.randint(1, 1000, (600,))
    logits = 4.5 * torch.nn.functional.one_hot(labels, 1000) * (torch.rand(600, 1) < 0.3) + 0.3 * torch.randn(600, 1000)
    logits[:, 0] = 3.5

    def right(values):
        return int((values.argmax(1) == labels).sum())

    assert right(smooth(logits)[0]) >= 0.95 * right(logits)
    monkeypatch.setattr(cfa, "TRUST", 0)
    monkeypatch.setattr(cfa, "SHARE_PRIOR", 1e9)
    assert right(smooth(logits)[0]) < 0.5 * right(logits)


@pytest.mark.parametrize("seed", range(3))
def test_a_confident_bias_towards_one_class_is_not_amplified(seed, monkeypatch):
    torch.manual_seed(seed)
    labels = torch.randint(7, (500,))
    logits = torch.randn(500, 7) + 1.5 * torch.nn.functional.one_hot(labels, 7) + 2 * torch.eye(7)[0]

    def favourite(values):
        return float((values.argmax(1) == 0).float().mean())

    assert favourite(smooth(logits)[0]) < favourite(logits) + 0.03
    monkeypatch.setattr(cfa, "SHARE_PRIOR", 1e9)
    assert favourite(smooth(logits)[0]) > favourite(logits) + 0.2


@pytest.mark.parametrize("one_scene", [False, True])
@pytest.mark.parametrize("run", [1, 10])
def test_the_minority_of_two_classes_is_not_erased(run, one_scene):
    labels = (torch.rand(2000 // run) < 0.1).long().repeat_interleave(run)
    logits = torch.stack([torch.zeros(2000), 1.2 * (torch.randn(2000) + 1.2 * (2 * labels - 1))], dim=1)
    thumbnails = torch.eye(256)[0].expand(2000, -1) if one_scene else None
    smoothed = torch.stack(cfa.aggregator(Settings())({}, logits.unbind(), "a" * 2000, thumbnails)[0])
    alone, filtered = (float(values.argmax(1)[labels == 1].float().mean()) for values in (logits, smoothed))
    assert filtered > alone - 0.04


def test_frames_pool_within_a_scene_and_not_across_a_cut_between_unrelated_ones():
    labels = torch.randint(50, (200,)).repeat_interleave(4)
    logits, thumbnails = weak_classifier(labels), torch.eye(256)[:200].repeat_interleave(4, 0)
    told, untold = (
        torch.stack(cfa.aggregator(Settings())({}, logits.unbind(), "a" * 800, given)[0]).argmax(1) != labels
        for given in (thumbnails, None)
    )
    alone = logits.argmax(1) != labels
    assert told[::4].sum() <= alone[::4].sum() + 3 < untold[::4].sum()
    assert told[3::4].sum() < 0.3 * alone[3::4].sum()


@pytest.mark.parametrize("kind", ["filter", "window"])
def test_a_confident_one_frame_event_survives(kind):
    logits = torch.randn(51, 1000) / 5
    logits[:50, 0], logits[50, 1], logits[50, 0] = 14, 9.5, 5
    assert 0.9 < logits[50].softmax(0)[1] < 0.95
    assert smooth(logits, cfa=kind, cfa_protect=1.0)[0][-1].argmax() == 0
    assert smooth(logits, cfa=kind)[0][-1].argmax() == 1


@pytest.mark.parametrize("kind", ["filter", "window"])
def test_an_empty_frame_keeps_its_own_answer_and_leaves_the_context_alone(kind):
    logits, thumbnails = weak_classifier(torch.zeros(9, dtype=torch.long)), torch.eye(256)[:9]
    thumbnails[4], others = 0, torch.arange(9) != 4
    aggregate = cfa.aggregator(Settings(cfa=kind))
    said = torch.stack(aggregate({}, logits.unbind(), "a" * 9, thumbnails)[0])
    assert torch.equal(said[4], logits[4].log_softmax(0))
    assert torch.equal(
        said[others], torch.stack(aggregate({}, logits[others].unbind(), "a" * 8, thumbnails[others])[0])
    )


def test_extreme_logits_stay_finite():
    results, contexts = smooth(1e4 * torch.randn(30, 5))
    assert results.isfinite().all() and contexts["a"].isfinite().all()


def test_the_least_recently_used_context_goes_first():
    assert list(smooth(torch.randn(4, 3), "abac", max_streams=2)[1]) == ["a", "c"]

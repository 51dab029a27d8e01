"""Streams, metrics and baselines."""

import copy
import itertools

import numpy as np
import pytest
import torch
from tiny import base, clean, noisy, pictures

from hf_swiftta.benchmark import corruptions, imagenet
from hf_swiftta.benchmark.methods.cotta import SCALES, CoTTA
from hf_swiftta.benchmark.methods.tent import Tent
from hf_swiftta.benchmark.metrics import confusion, purity
from hf_swiftta.benchmark.miou import mean_iou
from hf_swiftta.benchmark.streams import DOMAIN_SETTINGS, Chain, deal


@pytest.mark.parametrize("states", [4, 15])
@pytest.mark.parametrize("setting", DOMAIN_SETTINGS)
def test_domain_chains_have_the_specified_shares_and_stay_rates(setting, states):
    sequence = np.array(Chain.for_domains(setting).sample(states, 40_000, np.random.default_rng(0)))
    rarity = (5.0 if setting[1] == "u" else 1.0) ** (np.arange(states) / (states - 1))
    assert np.bincount(sequence) / 40_000 == pytest.approx((1 / rarity) / (1 / rarity).sum(), abs=0.025)
    stays = sequence[1:] == sequence[:-1]
    if setting[0] == "1":
        assert np.array_equal(sequence, np.sort(sequence))
    elif setting == "iu":  # until the first state retires
        assert stays[:10_000].mean() == pytest.approx(1 / states, abs=0.015)
    else:
        expected = 1 - (1 - (0.85 if setting[0] == "n" else 1 / states)) * rarity
        assert [stays[sequence[:-1] == state].mean() for state in range(states)] == pytest.approx(expected, abs=0.05)


def test_a_cell_is_shuffled_once_and_cycled():
    picks = deal("ab" * 10, [5, 2] * 10, np.random.default_rng(0))
    assert sorted(picks[:10:2]) == [0, 1, 2, 3, 4] and picks[:10:2] == picks[10::2] and set(picks[1::2]) == {0, 1}


def test_photo_streams():
    photos = dict.fromkeys("abc", tuple((f"{label}/{i}", label) for label in range(10) for i in range(30)))
    independent = imagenet.order(photos, 300, continual=True, class_stay=None, seed=0)
    assert len({s.path for s in independent}) == 300 and [s.domain for s in independent] == sorted("abc" * 100)
    runs = imagenet.order(photos, 5000, continual=False, class_stay=0.95, seed=0)
    assert np.mean([a.label == b.label for a, b in itertools.pairwise(runs)]) == pytest.approx(0.95, abs=0.01)
    assert all(s.path.startswith(f"{s.label}/") for s in runs)


@pytest.mark.parametrize("name", ["gaussian_noise", "impulse_noise", "glass_blur", "snow", "frost"])
def test_a_corruption_depends_on_its_seed_alone(name):
    (image,) = pictures(clean(1, size=(40, 40)))
    first, again, other = (np.array(corruptions.corrupt(image, name, 5, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_purity():
    assert purity([0, 0, 0, 1, 1, 2], "aabbbb") == 5 / 6


@pytest.mark.parametrize("seed", range(3))
def test_miou_agrees_with_sets_of_pixels(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice([0, 1, 2, 5, 255], (4, 9, 11))
    predicted = np.where(truth == 255, 7, rng.choice([0, 1, 2, 3], truth.shape))  # 7 only where it does not count
    expected = []
    for label in range(19):
        true, said = (
            {p for p in np.ndindex(truth.shape) if m[p] == label and truth[p] != 255} for m in (truth, predicted)
        )
        expected.append(100 * len(true & said) / len(true | said) if true | said else None)
    counts = [confusion(torch.tensor(t), torch.tensor(p), 19) for t, p in zip(truth, predicted, strict=True)]
    result = mean_iou(torch.stack(counts))
    assert result["class_iou"] == pytest.approx(expected) and [expected[i] for i in (3, 5, 7)] == [0, 0, None]
    assert result["miou"] == pytest.approx(np.mean([value for value in expected if value is not None]))


def test_tent_takes_one_adam_step_on_the_norms_entropy():
    model, twin, x = base("segformer"), base("segformer").eval(), noisy(2)
    logits = twin(x).logits
    torch.distributions.Categorical(logits=logits.movedim(1, -1)).entropy().mean().backward()
    torch.testing.assert_close(Tent(model, 0.01)(x).logits, logits.detach())
    for (name, after), before in zip(model.named_parameters(), twin.parameters(), strict=True):
        is_norm = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.LayerNorm)
        expected = before - is_norm * 0.01 * before.grad / (before.grad.abs() + 1e-8)
        torch.testing.assert_close(after, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("confidence", [0.0, 1.0])
def test_cotta_follows_its_equations(confidence):
    source, x = base("segformer").eval(), noisy(1, size=(64, 64))
    method = CoTTA(copy.deepcopy(source), 0, 0.01, teacher_momentum=0.9, restore=0.0, confidence=confidence)
    resized = torch.nn.functional.interpolate
    views = [resized(x, scale_factor=scale, mode="bilinear") for scale in SCALES]
    logits = [*(source(v).logits for v in views), *(source(v.flip(3)).logits.flip(3) for v in views)]
    averaged = sum(resized(values, (16, 16), mode="bilinear").softmax(1) for values in logits) / 14
    torch.testing.assert_close(method(x).logits.exp(), averaged if confidence else source(x).logits.softmax(1))

    start, student, teacher = (
        torch.nn.utils.parameters_to_vector(m.parameters()).detach() for m in (source, method.student, method.teacher)
    )
    torch.testing.assert_close(teacher, 0.9 * start + 0.1 * student)
    if confidence:
        assert (method.student(x).logits.log_softmax(1) * averaged).sum() != (
            source(x).logits.log_softmax(1) * averaged
        ).sum()
        restoring = CoTTA(copy.deepcopy(source), 0, 0.01, restore=0.3, confidence=1.0)
        restoring(x)
        restored = torch.nn.utils.parameters_to_vector(restoring.student.parameters()) == start
        assert float(restored[student != start].float().mean()) == pytest.approx(0.3, abs=0.02)

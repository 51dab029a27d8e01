"""Statistics, losses and optimisers, each against a naive oracle."""

from unittest import mock

import numpy as np
import pytest
import torch

from hf_swiftta import statistics
from hf_swiftta.config import Settings
from hf_swiftta.corrections import objective, optimizer
from hf_swiftta.corrections.base import Update
from hf_swiftta.tasks.segmentation import mask_at


def moments_of(tokens):
    return torch.stack([tokens.mean(1), tokens.square().mean(1)], dim=1)


def test_descriptor_distance_is_equation_2():
    tokens = torch.randn(2, 50, 6) * 3 + 1
    x = tokens.numpy()
    n = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
    expected = ((n[0].mean(0) - n[1].mean(0)) ** 2).sum() + ((n[0].std(0) - n[1].std(0)) ** 2).sum()
    first, second = statistics.describe(tokens)
    assert float((first - second).square().sum()) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("images", "width"), [(40, 8), (12, 30)])
def test_whitening_gives_the_mahalanobis_distance_under_the_shrunk_covariance(images, width):
    source, others = torch.randn(images, width) * torch.rand(width) * 3 + 2, torch.randn(5, width)
    space = statistics.SourceSpace.fit(source)
    covariance = np.cov(source.numpy().T)
    covariance += np.eye(width) * statistics.SHRINKAGE * np.trace(covariance) / width
    centred = (others - source.mean(0)).numpy()
    ratio = space(others).square().sum(1).numpy() / np.einsum(
        "ij,jk,ik->i", centred, np.linalg.inv(covariance), centred
    )
    assert ratio == pytest.approx(ratio[0], rel=1e-3)


def test_unit_and_radius_hold_for_images_that_calibration_never_saw():
    scales = torch.rand(300) * 2
    space = statistics.SourceSpace.fit(torch.randn(400, 300) * scales)
    distances = space(torch.randn(2000, 300) * scales).square().sum(1)
    assert 0.9 < distances.median() < 1.1
    assert (distances < space.radius).float().mean() > 0.9


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9, 0.95, 0.93])
def test_running_mean_and_its_variance(momentum):
    weights = torch.zeros(80, dtype=torch.float64)
    for count, value in enumerate(torch.eye(80, dtype=torch.float64), start=1):
        weights = statistics.running_mean(weights, value, count, momentum)
        assert float(weights.sum()) == pytest.approx(1)
        assert float(weights[count - 1]) == pytest.approx(max(1 / count, 1 - momentum))
        assert statistics.running_mean_variance(count, momentum) == pytest.approx(float(weights.square().sum()))


def test_gap_is_equation_6_relative_to_each_layers_variance():
    source, shifted = torch.randn(30, 20, 5) * 2, torch.randn(10, 20, 5) + 1
    s, x = source.flatten(0, 1).numpy(), shifted.flatten(0, 1).numpy()
    gaps = (x.mean(0) - s.mean(0)) ** 2 + (x.std(0) - s.std(0)) ** 2
    expected = (gaps[:2].sum() / s.var(0)[:2].sum() + gaps[2:].sum() / s.var(0)[2:].sum()) / 2
    target = objective.Target.fit(moments_of(source), [2, 3])
    assert float(target.gap(moments_of(shifted).mean(0))) == pytest.approx(expected, rel=1e-4)


def test_clean_images_show_no_gap_beyond_chance():
    target = objective.Target.fit(moments_of(torch.randn(4000, 1, 400)), [400])
    running = statistics.track(torch.zeros(2, 400), 0, moments_of(torch.randn(16, 1, 400)), 0.95)
    assert target.gap(running) > 0.08
    assert target.excess_gap(running, 16, 0.95) < 0.02


def test_entropy():
    logits = 3 * torch.randn(5, 4)
    torch.testing.assert_close(objective.entropy(logits), torch.distributions.Categorical(logits=logits).entropy())


def test_a_quietened_mean_is_a_mahalanobis_distance_and_clean_images_still_show_no_gap():
    scales = torch.cat([torch.full((5,), 6.0), torch.ones(45)])
    source = torch.randn(3000, 1, 50) * scales
    target, values = objective.Target.fit(moments_of(source), [50], rank=64), source[:, 0].numpy()
    inverse = np.linalg.inv(np.cov(values.T) + np.eye(50) * objective.QUIET_SHRINKAGE * values.var(0).mean())
    offsets = torch.cat([torch.eye(50)[[0, 9]], torch.randn(3, 50)])
    gaps = np.array([float(target.gap(moments_of(source + offset).mean(0))) for offset in offsets])
    ratio = gaps / np.einsum("ij,jk,ik->i", offsets, inverse, offsets)
    assert ratio == pytest.approx(ratio[0], rel=0.01) and gaps[0] < gaps[1] / 5
    chance = np.mean([float(target.gap(moments_of(torch.randn(16, 1, 50) * scales).mean(0))) for _ in range(200)])
    assert chance == pytest.approx(float(target.noise) / 16, rel=0.15)


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_optimisers_match_torch(name):
    settings = Settings(gradient_momentum=0.5, variance_momentum=0.99)
    theirs = torch.zeros(7, requires_grad=True)
    reference = torch.optim.Adam([theirs], 0.1, (0.5, 0.99)) if name == "adam" else torch.optim.SGD([theirs], 0.1, 0.5)
    rule, slots = optimizer.OPTIMIZERS[name], 1 + (name == "adam")
    ours, state = torch.zeros(7), torch.zeros(slots, 7)
    for step in range(1, 20):
        theirs.grad = torch.randn(7)
        direction, state = rule(theirs.grad, state, step, settings)
        ours = ours - 0.1 * direction
        reference.step()
        torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.parametrize(
    ("schedule", "share"), [("constant", 1), ("age", 1 / 2), ("batch", 2 / optimizer.PAPERS_BATCH)]
)
def test_gradients_add_up_to_one_step_of_the_scheduled_size(schedule, share):
    fields = {"optimizer": "sgd", "gradient_momentum": 0.0, "learning_rate": 0.1, "images_per_step": 2}
    trained = optimizer.Trained(mock.Mock(), mock.Mock(), Settings(schedule=schedule, **fields))
    trained.initial, gradients = lambda: torch.zeros(7), torch.randn(2, 7)
    state = trained.start(source := {"any": torch.zeros(())})
    for earlier, gradient in enumerate(gradients, optimizer.HALVING_IMAGES):
        assert not state["values"].any()
        state = trained.update(source, state, Update({}, {"values": gradient}, [0], earlier))
    torch.testing.assert_close(state["values"], -0.1 * share * gradients.mean(0), atol=0, rtol=0.01)


@pytest.mark.parametrize("classes", [19, 300])
def test_masks_are_upsampled_before_the_argmax(classes):
    logits = torch.randn(classes, 6, 9)
    expected = torch.nn.functional.interpolate(logits[None], (23, 31), mode="bilinear")[0].argmax(0)
    assert torch.equal(mask_at(logits, (23, 31)).long(), expected)

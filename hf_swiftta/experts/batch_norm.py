"""Experts that hold BatchNorm statistics. They take no gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..config import Settings
from ..hooks import Arguments, Taps
from .balanced import EMPTY, Balanced
from .learner import Expert, Learner, Lesson, Shapes, Tensors, pupils_of

MOST_BYTES = 2_000_000  # of an expert: decides how many classes have a slot
PRIOR_IMAGES = 8  # "blend": a new expert starts as if it had seen this many images just like the source
CLEAN_PRIOR_IMAGES = 16  # the calibration's moments are drawn to the running statistics by this many images
SHALLOW = 0.25  # the share of the norms that a shallow expert adapts
_KEPT = ("total", "weights")  # without the rest, an expert serves the same and can still learn
_SMALLEST_VARIANCE = 1e-3  # as a share of the source's


def raw_moments(hidden: Tensor) -> Tensor:
    """Each channel's mean and mean square: (images, C, height, width) to (images, 2, C)."""
    hidden = hidden.detach()
    if hidden.is_contiguous():  # then this spares a copy; for channels-last it is five times slower on a CPU
        wide = torch.promote_types(hidden.dtype, torch.float32)
        square = torch.linalg.vector_norm(hidden, dim=(2, 3), dtype=wide).square() / hidden[0, 0].numel()
    else:
        square = hidden.float().square().mean((2, 3))
    return torch.stack([hidden.mean((2, 3), dtype=torch.float32), square.float()], dim=1)


def _standardised(raw: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    first, second = raw.unbind(1)
    return torch.stack([(first - mean) / variance.sqrt(), (second - mean * (2 * first - mean)) / variance], dim=1)


def standardised_moments(hidden: Tensor, norm: Any) -> Tensor:
    """The moments, (images, 2, C), of a norm's input once its running statistics have normalised it."""
    return _standardised(raw_moments(hidden), norm.running_mean.float(), norm.running_var.float() + norm.eps)


class _Source:
    """All adapted norms' own statistics and affine terms, end to end."""

    def __init__(self, norms: Sequence[Any]) -> None:
        def joined(part: Callable[[Any], Tensor]) -> Tensor:
            return torch.cat([part(norm) for norm in norms]).float()

        self.mean, running = joined(lambda norm: norm.running_mean), joined(lambda norm: norm.running_var)
        epsilon = torch.tensor([norm.eps for norm in norms]).repeat_interleave(
            torch.tensor([norm.num_features for norm in norms])
        )
        self.variance = running + epsilon.to(running.device)
        self.square = running / self.variance  # of the standardised input: 1, unless the channel is dead
        self.weight = joined(lambda norm: norm.weight if norm.affine else torch.ones_like(norm.running_mean))
        self.bias = joined(lambda norm: norm.bias if norm.affine else torch.zeros_like(norm.running_mean))


class BatchNormLearner(Learner):
    """Moments are those of each norm's standardised input z, less the source's. An expert makes z' of z.

    balanced: the equal-weight mixture of all classes, each of which starts at the source. The paper's.
    blend:    `test_share` of the mixture of the classes seen, and the rest the calibration's. That is then
              mapped to the calibration's moments: after training with strong augmentation even clean images
              differ from the running statistics, and taking that difference away does harm.
    """

    exact = True

    def __init__(self, norms: Mapping[str, nn.BatchNorm2d], classes: int, settings: Settings) -> None:
        self.norms, self.classes, self.settings = norms, classes, settings
        self.widths = [norm.num_features for norm in norms.values()]
        self.features = 2 * sum(self.widths)
        self.shallow_width = sum(self.widths[: math.ceil(SHALLOW * len(norms))])
        self.slots = max(1, min(classes, (MOST_BYTES - 4 * (classes + self.features)) // (4 * self.features + 16)))

    # Calibration. With none, the running statistics stand for clean images.

    def survey(self, taps: Taps) -> Callable[[Tensor, Tensor], Tensors]:
        seen: dict[nn.Module, Tensor] = {}
        for norm in self.norms.values():
            taps.before[norm].append(partial(_keep, seen, norm))
        return lambda pixels, _: {"moments": self._moments(_Source(list(self.norms.values())), seen, len(pixels))}

    def fit(self, measurements: Tensors) -> Tensors:
        return {"clean": measurements["moments"].sum(0) / (len(measurements["moments"]) + CLEAN_PRIOR_IMAGES)}

    def source_shapes(self) -> Shapes:
        return {"clean": (2, self.features // 2)}

    def _moments(self, own: _Source, seen: Mapping[nn.Module, Tensor], images: int) -> Tensor:
        """A pass's moments, less the source's: (images, 2, channels)."""
        # A norm that did not run after the router, such as an auxiliary head's, stays at the source.
        raw = [
            seen[norm] if norm in seen else own.mean.new_full((images, 2, width), torch.nan)
            for norm, width in zip(self.norms.values(), self.widths, strict=True)
        ]
        moments = _standardised(torch.cat(raw, dim=2), own.mean, own.variance)
        moments[:, 1] -= own.square
        return moments.nan_to_num_(0, 0, 0)

    # Experts

    def layout(self) -> dict[str, int]:
        return dict(zip(self.norms, self.widths, strict=True))

    def new_expert(self, parent: Expert | None) -> Expert:
        """Never from its parent: a few images say more than another domain's statistics."""
        return _holding(Expert({}, {}), Balanced.start(self.features, self.classes, self.slots))

    def accepts(self, expert: Expert) -> bool:
        owners, weights = expert.resume["owners"], expert.tensors["weights"]
        return bool(((owners >= EMPTY) & (owners < self.classes)).all() and ((weights >= 0) & (weights <= 1.001)).all())

    def blend(self, kept: Expert, gone: Expert, share: float) -> Expert:
        tensors = {name: kept.tensors[name].lerp(gone.tensors[name], share) for name in _KEPT}
        return replace(kept, tensors=tensors, resume=self.new_expert(None).resume)

    def needs_gradient(self, expert: Expert) -> bool:
        return False

    def _ends(self, source: Tensors, expert: Expert) -> tuple[Tensor, Tensor]:
        """The moments that an expert maps from, and those that it maps to: two of (2, channels)."""
        total, settings = expert.tensors["total"].view(2, -1), self.settings
        if settings.batch_norm == "balanced":
            return total / self.classes, torch.zeros_like(total)
        clean, mass = source.get("clean", torch.zeros_like(total)), _statistics(expert).mass(settings.common_share)
        share = settings.test_share / (mass + PRIOR_IMAGES * settings.class_rate)
        return clean + (total - mass * clean) * share, clean

    def _map(self, source: Tensors, expert: Expert) -> Tensor:
        """The centre and the spread of z' = (z - centre) / sqrt(spread): (2, channels)."""
        (mean, variance), (target_mean, target_variance) = map(_normaliser, self._ends(source, expert))
        spread = variance / target_variance
        mapping = torch.stack([mean - target_mean * spread.sqrt(), spread])
        if expert.shallow:
            mapping[:, self.shallow_width :] = torch.tensor([[0.0], [1.0]])
        return mapping

    def fold(self, source: Tensors, expert: Expert) -> list[tuple[Tensor, Tensor]]:
        own = _Source(list(self.norms.values()))
        centre, spread = self._map(source, expert).to(own.mean.device)
        means = (own.mean + centre * own.variance.sqrt()).split(self.widths)
        variances = (own.variance * spread).split(self.widths)
        return [
            pair
            for norm, mean, variance in zip(self.norms.values(), means, variances, strict=True)
            for pair in ((norm.get_buffer("running_mean"), mean), (norm.get_buffer("running_var"), variance - norm.eps))
        ]

    # The pass

    def attach(
        self, taps: Taps, source: Tensors, experts: Mapping[int, Expert], ids: Sequence[int], teaches: Sequence[bool]
    ) -> Lesson:
        if not any(expert_id in experts for expert_id in ids):
            return lambda *_: {}
        own, pupils, seen = _Source(list(self.norms.values())), pupils_of(ids, teaches), dict[nn.Module, Tensor]()
        present = list(dict.fromkeys(ids))
        identity = torch.tensor([[0.0], [1.0]]).expand(2, self.features // 2)
        maps = [self._map(source, experts[i]) if i in experts else identity for i in present]
        centre, spread = torch.stack(maps).to(own.mean.device).unbind(1)
        scale, rows = spread.rsqrt(), [present.index(expert_id) for expert_id in ids]
        on_output = own.bias * (1 - scale) - own.weight * centre * scale
        on_input = own.mean * (1 - scale) - own.variance.sqrt() * centre * scale
        parts = (terms[rows, :, None, None].split(self.widths, 1) for terms in (scale, on_output, on_input))
        for norm, factor, after, before in zip(self.norms.values(), *parts, strict=True):
            if pupils:
                taps.before[norm].append(partial(_keep, seen, norm))
            if type(norm).forward is nn.BatchNorm2d.forward:
                taps.after[norm].append(partial(_move_output, factor, after))
            else:  # such as timm's, whose output has been through an activation
                taps.before[norm].append(partial(_move_input, factor, before))
        if not pupils:
            return lambda *_: {}
        return lambda _, beliefs: self._learn(source, experts, pupils, self._moments(own, seen, len(ids)), beliefs)

    def _learn(
        self,
        source: Tensors,
        experts: Mapping[int, Expert],
        pupils: Mapping[int, list[int]],
        moments: Tensor,
        logits: Tensor,
    ) -> dict[int, Expert]:
        moments, labels = moments.flatten(1).cpu(), logits.argmax(1).tolist()
        settings, learnt = self.settings, {}
        momentum = settings.statistics_momentum if settings.batch_norm == "blend" else 1.0
        for expert_id, rows in pupils.items():
            expert = experts[expert_id]
            statistics = _statistics(expert).after(
                moments[rows], [labels[row] for row in rows], settings.class_rate, settings.common_share, momentum
            )
            if statistics.total.sum().isfinite():
                learnt[expert_id] = self._counted(source, _holding(expert, statistics), len(rows))
        return learnt

    def _counted(self, source: Tensors, expert: Expert, more: int) -> Expert:
        """Statistics move with every image. A step is only the moment at which the gap is noted."""
        every, images = self.settings.images_per_step, expert.images + more
        if images // every == expert.images // every:
            return replace(expert, images=images)
        measured = expert.tensors["total"].view(2, -1) / max(_statistics(expert).mass(self.settings.common_share), 1e-8)
        shift, clean = self._ends(source, expert)
        first = _gap(measured, clean) if expert.first_gap is None else expert.first_gap
        return replace(expert, images=images, steps=expert.steps + 1, first_gap=first, gap=_gap(measured, shift))


def _statistics(expert: Expert) -> Balanced:
    return Balanced(**expert.tensors, **expert.resume)


def _holding(expert: Expert, statistics: Balanced) -> Expert:
    resume = dict(vars(statistics))
    return replace(expert, tensors={name: resume.pop(name) for name in _KEPT}, resume=resume)


def _normaliser(shift: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of z, and its variance with the norm's epsilon: (..., 2, channels) to two of (..., channels)."""
    centre, square = shift.unbind(-2)
    return centre, (1 + square - centre.square()).clamp_min(_SMALLEST_VARIANCE)


def _gap(measured: Tensor, shift: Tensor) -> float:
    """Eq. 6 a channel, between features with the `measured` moments, once normalised by `shift`, and the source's."""
    (mean, variance), (centre, spread) = _normaliser(measured), _normaliser(shift)
    return float(((mean - centre).square() / spread + ((variance / spread).sqrt() - 1).square()).mean())


def _keep(seen: dict[nn.Module, Tensor], norm: nn.Module, arguments: Arguments) -> None:
    seen[norm] = raw_moments(arguments[0])


def _move_output(scale: Tensor, shift: Tensor, output: Tensor) -> Tensor:
    # In place, since nothing else holds a norm's output yet. On a CPU this beats one addcmul by half.
    return output.mul_(scale.to(output.dtype)).add_(shift.to(output.dtype))


def _move_input(scale: Tensor, shift: Tensor, arguments: Arguments) -> Arguments:
    return (torch.addcmul(shift, arguments[0], scale).to(arguments[0].dtype), *arguments[1:])

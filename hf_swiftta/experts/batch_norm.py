"""Experts that hold BatchNorm statistics. They take no gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..config import Settings
from ..hooks import Taps
from ..models.edits import Edit, Value
from ..models.norms import Norm, joined_affine
from ..models.points import Point
from ..statistics import raw_moments, standardised
from .balanced import EMPTY, Balanced
from .learner import Expert, Learner, Lesson, Shapes, Tensors, pupils_of

MOST_BYTES = 2_000_000  # of an expert: decides how many classes have a slot
PRIOR_IMAGES = 8  # "blend": a new expert starts as if it had seen this many images just like the source
CLEAN_PRIOR_IMAGES = 16  # the calibration's moments are drawn to the running statistics by this many images
SHALLOW = 0.25  # the share of the norms that a shallow expert adapts
TURNS = 16
_KEPT = ("total", "weights", "shared")  # without the rest, an expert serves the same and can still learn
_SMALLEST_VARIANCE = 1e-3  # as a share of the source's


class _Source:
    """All adapted norms' own statistics and affine terms, end to end."""

    def __init__(self, norms: Collection[Norm]) -> None:
        self.mean = torch.cat([norm.module.running_mean for norm in norms]).float()
        running = torch.cat([norm.module.running_var for norm in norms]).float()
        epsilon = torch.tensor([norm.eps for norm in norms]).repeat_interleave(
            torch.tensor([norm.width for norm in norms])
        )
        self.variance = running + epsilon.to(running.device)
        self.square = running / self.variance  # of the standardised input: 1, unless the channel is dead
        self.weight, self.bias = joined_affine(norms)


class BatchNormLearner(Learner):
    """Moments are those of each norm's standardised input z, less the source's. An expert makes z' of z.

    balanced: the equal-weight mixture of all classes, each of which starts at the source. The paper's.
    blend:    `test_share` of the mixture of the classes seen, and the rest the calibration's. That is then
              mapped to the calibration's moments: after training with strong augmentation even clean images
              differ from the running statistics, and taking that difference away does harm.
    """

    exact = True

    def __init__(self, norms: Mapping[str, Norm], classes: int | None, settings: Settings) -> None:
        """With no `classes`, as for a segmenter, images take turns at TURNS of them."""
        self.norms, self.by_class, self.classes, self.settings = norms, bool(classes), classes or TURNS, settings
        self.widths = [norm.width for norm in norms.values()]
        self.features = 2 * sum(self.widths)
        early = sorted(norms, key=lambda key: norms[key].depth or math.inf)[: math.ceil(SHALLOW * len(norms))]
        self.deep = torch.tensor([key not in early for key in norms]).repeat_interleave(torch.tensor(self.widths))
        self.bare = torch.tensor([norm.bare for norm in norms.values()]).repeat_interleave(torch.tensor(self.widths))
        room = (MOST_BYTES - 4 * (self.classes + self.features)) // (4 * self.features + 16)
        self.slots = max(1, min(self.classes, room))

    # Calibration. With none, the running statistics stand for clean images.

    def survey(self, taps: Taps, images: int) -> Callable[[Tensor], Tensors]:
        seen: dict[nn.Module, Tensor] = {}
        for norm in self.norms.values():
            norm.inlet.tap(taps, partial(_keep, seen, norm.module, images))
        return lambda _: {"moments": self._moments(_Source(self.norms.values()), seen, images)}

    def fit(self, measurements: Tensors) -> Tensors:
        return {"clean": measurements["moments"].sum(0) / (len(measurements["moments"]) + CLEAN_PRIOR_IMAGES)}

    def source_shapes(self) -> Shapes:
        return {"clean": (2, self.features // 2)}

    def _moments(self, own: _Source, seen: Mapping[nn.Module, Tensor], images: int) -> Tensor:
        """A pass's moments, less the source's: (images, 2, channels)."""
        # A norm that did not run after the router, such as an auxiliary head's, stays at the source.
        raw = [
            seen[norm.module] if norm.module in seen else own.mean.new_full((images, 2, norm.width), torch.nan)
            for norm in self.norms.values()
        ]
        moments = standardised(torch.cat(raw, dim=2), own.mean, own.variance)
        moments[:, 1] -= own.square
        return moments.nan_to_num_(0, 0, 0)

    # Experts

    def layout(self) -> dict[str, int]:
        return dict(zip(self.norms, self.widths, strict=True))

    def new_expert(self, parent: Expert | None) -> Expert:
        """Never from its parent: a few images say more than another domain's statistics."""
        start = Balanced.start(self.features, self.classes, self.slots, self.settings.common_share > 0)
        return _holding(Expert({}, {}), start)

    def accepts(self, expert: Expert) -> bool:
        owners, weights = expert.resume["owners"], expert.tensors["weights"]
        # With a shared part, a class can overshoot, and then moves back.
        sound = (weights.abs() <= 2) if "shared" in expert.tensors else (weights >= 0) & (weights <= 1.001)
        return bool(((owners >= EMPTY) & (owners < self.classes)).all() and sound.all())

    def blend(self, kept: Expert, gone: Expert, share: float) -> Expert:
        tensors = {name: tensor.lerp(gone.tensors[name], share) for name, tensor in kept.tensors.items()}
        return replace(kept, tensors=tensors, resume=self.new_expert(None).resume)

    def takes_gradients(self, expert: Expert) -> bool:
        return False

    def _ends(self, source: Tensors, expert: Expert) -> tuple[Tensor, Tensor]:
        """The moments that an expert maps from, and those that it maps to: two of (2, channels)."""
        total, settings = expert.tensors["total"].view(2, -1), self.settings
        if settings.batch_norm == "balanced":
            return total / self.classes, torch.zeros_like(total)
        clean, mass = source.get("clean", torch.zeros_like(total)), _statistics(expert).mass()
        share = settings.test_share / (mass + PRIOR_IMAGES * settings.class_rate)
        return clean + (total - mass * clean) * share, clean

    def _map(self, source: Tensors, expert: Expert) -> Tensor:
        """The centre and the spread of z' = (z - centre) / sqrt(spread): (2, channels)."""
        (mean, variance), (target_mean, target_variance) = map(_normaliser, self._ends(source, expert))
        spread = variance / target_variance
        mapping = torch.stack([mean - target_mean * spread.sqrt(), spread])
        return torch.where(self.deep, torch.tensor([[0.0], [1.0]]), mapping) if expert.shallow else mapping

    def fold(self, source: Tensors, expert: Expert) -> list[Edit]:
        own = _Source(self.norms.values())
        centre, spread = self._map(source, expert).to(own.mean.device)
        means = (own.mean + centre * own.variance.sqrt()).split(self.widths)
        variances = (own.variance * spread).split(self.widths)
        return [
            edit
            for norm, mean, variance in zip(self.norms.values(), means, variances, strict=True)
            for edit in (Value(norm.module.running_mean, mean), Value(norm.module.running_var, variance - norm.eps))
        ]

    # The pass

    def terms(self, source: Tensors, experts: Sequence[Expert | None]) -> Tensors:
        return self._terms(source, experts, _Source(self.norms.values()))

    def _terms(self, source: Tensors, experts: Sequence[Expert | None], own: _Source) -> Tensors:
        identity = torch.tensor([[0.0], [1.0]]).expand(2, self.features // 2)
        maps = [identity if expert is None else self._map(source, expert) for expert in experts]
        centre, spread = torch.stack(maps).to(own.mean.device).unbind(1)
        scale = spread.rsqrt()
        on_output = own.bias * (1 - scale) - own.weight * centre * scale
        on_input = own.mean * (1 - scale) - own.variance.sqrt() * centre * scale
        return {"scale": scale, "shift": torch.where(self.bare.to(scale.device), on_output, on_input)}

    def apply(self, taps: Taps, terms: Tensors) -> None:
        scales, shifts = terms["scale"].split(self.widths, 1), terms["shift"].split(self.widths, 1)
        for norm, scale, shift in zip(self.norms.values(), scales, shifts, strict=True):
            if norm.bare:
                norm.outlet.tap(taps, partial(_move_output, norm.outlet, scale, shift))
            else:  # such as timm's, whose output has been through an activation
                norm.inlet.tap(taps, partial(_move_input, norm.inlet, scale, shift))

    def attach(
        self, taps: Taps, source: Tensors, experts: Mapping[int, Expert], ids: Sequence[int], teaches: Sequence[bool]
    ) -> Lesson:
        if not any(expert_id in experts for expert_id in ids):
            return lambda *_: {}
        own, pupils, seen = _Source(self.norms.values()), pupils_of(ids, teaches), dict[nn.Module, Tensor]()
        for norm in self.norms.values() if pupils else ():
            norm.inlet.tap(taps, partial(_keep, seen, norm.module, len(ids)))
        present = list(dict.fromkeys(ids))
        terms, rows = self._terms(source, [experts.get(i) for i in present], own), [present.index(i) for i in ids]
        self.apply(taps, {name: term[rows] for name, term in terms.items()})
        if not pupils:
            return lambda *_: {}
        return lambda now, _, beliefs: self._learn(source, now, pupils, self._moments(own, seen, len(ids)), beliefs)

    def _learn(
        self,
        source: Tensors,
        experts: Mapping[int, Expert],
        pupils: Mapping[int, list[int]],
        moments: Tensor,
        logits: Tensor,
    ) -> dict[int, Expert]:
        moments = moments.flatten(1).cpu()
        learnt = {}
        for expert_id, rows in pupils.items():
            expert = experts[expert_id]
            turns = [(expert.images + index) % TURNS for index in range(len(rows))]
            labels = logits[rows].argmax(1).tolist() if self.by_class else turns
            statistics = self._taught(_statistics(expert), moments[rows], labels)
            if statistics.total.sum().isfinite():
                learnt[expert_id] = self._counted(source, _holding(expert, statistics), len(rows))
        return learnt

    def _taught(self, statistics: Balanced, moments: Tensor, labels: list[int]) -> Balanced:
        """TRIBE takes a call's images as one batch. A blend takes them one by one, so no cut of a stream matters."""
        settings = self.settings
        rates = (settings.class_rate, settings.common_share, settings.images_per_step)
        if settings.batch_norm == "balanced":
            return statistics.after(moments, labels, *rates)
        for image, label in zip(moments, labels, strict=True):
            statistics = statistics.after(image[None], [label], *rates, settings.statistics_momentum)
        return statistics

    def _counted(self, source: Tensors, expert: Expert, more: int) -> Expert:
        """Statistics move with every image. A step is only the moment at which the gap is noted."""
        every, images = self.settings.images_per_step, expert.images + more
        if images // every == expert.images // every:
            return replace(expert, images=images)
        measured = expert.tensors["total"].view(2, -1) / max(_statistics(expert).mass(), 1e-8)
        shift, clean = self._ends(source, expert)
        first = _gap(measured, clean) if expert.first_gap is None else expert.first_gap
        return replace(expert, images=images, steps=expert.steps + 1, first_gap=first, gap=_gap(measured, shift))


def _statistics(expert: Expert) -> Balanced:
    return Balanced(**expert.tensors, **expert.resume)


def _holding(expert: Expert, statistics: Balanced) -> Expert:
    resume = {name: tensor for name, tensor in vars(statistics).items() if tensor is not None}
    return replace(expert, tensors={name: resume.pop(name) for name in _KEPT if name in resume}, resume=resume)


def _normaliser(shift: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of z, and its variance with the norm's epsilon: (..., 2, channels) to two of (..., channels)."""
    centre, square = shift.unbind(-2)
    return centre, (1 + square - centre.square()).clamp_min(_SMALLEST_VARIANCE)


def _gap(measured: Tensor, shift: Tensor) -> float:
    """Eq. 6 a channel, between features with the `measured` moments, once normalised by `shift`, and the source's."""
    (mean, variance), (centre, spread) = _normaliser(measured), _normaliser(shift)
    return float(((mean - centre).square() / spread + ((variance / spread).sqrt() - 1).square()).mean())


def _keep(seen: dict[nn.Module, Tensor], norm: nn.Module, images: int, hidden: Tensor) -> None:
    seen[norm] = raw_moments(hidden, images)


def _move_output(point: Point, scale: Tensor, shift: Tensor, output: Tensor) -> Tensor:
    # In place, since nothing else holds a norm's output yet. On a CPU this beats one addcmul by half.
    return output.mul_(point.spread(scale.to(output.dtype), output)).add_(point.spread(shift.to(output.dtype), output))


def _move_input(point: Point, scale: Tensor, shift: Tensor, hidden: Tensor) -> Tensor:
    return torch.addcmul(point.spread(shift, hidden), hidden, point.spread(scale, hidden)).to(hidden.dtype)

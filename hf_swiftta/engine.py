"""Calibration and the step. Both only compute: what they return is committed by the wrapper."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from .backbones.base import Backbone, blank_rows, non_finite_rows
from .config import Settings
from .experts.bank import Bank
from .experts.learner import Expert, Lesson, Tensors
from .hooks import Arguments, Taps
from .router import ROUTERS, Routing
from .statistics import SourceSpace


@dataclass(frozen=True)
class Calibration:
    """What clean images look like to the base model."""

    images: int  # 0 if it was read off the model itself
    space: SourceSpace  # for the router
    source: Tensors  # for the experts
    credit: str | None = None  # for the images


@dataclass(frozen=True)
class Plan:
    """What the router decided for a batch."""

    calibration: Calibration
    routing: Routing
    experts: dict[int, Expert]
    teaches: list[bool]  # whether an image's expert takes note of it
    groups: list[list[int]]  # rows that pass together: those that need a gradient, then the rest


@dataclass(frozen=True)
class Step:
    logits: Tensor
    ids: list[int]
    novel: list[bool]
    bank: Bank


class Engine:
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self.backbone, self.settings = backbone, settings
        self.learner = backbone.learner(settings)

    def step(
        self,
        calibration: Calibration,
        bank: Bank,
        pixels: Tensor,
        learn: bool,
        in_context: Callable[[Tensor], Tensor] | None = None,
    ) -> Step:
        """Route, predict, then learn: one forward pass an image, and at most one backward pass as far as the router.

        `in_context` turns the batch's logits into a better guess at its classes, for the experts to learn by.
        """
        taps, decided = Taps(), list[tuple[Plan, Tensor, Lesson]]()

        def route(arguments: Arguments) -> Arguments | None:
            if decided:  # a module that the model calls twice
                return None
            plan = self.plan(calibration, bank, pixels, arguments[0], learn)
            decided.append((plan, arguments[0], self.attach(taps, plan, plan.groups[0])))
            return (arguments[0][plan.groups[0]], *arguments[1:]) if len(plan.groups) > 1 else None

        taps.before[self.backbone.router_module].append(route)
        with torch.set_grad_enabled(learn), taps:
            parts = [self.backbone.logits(pixels)]
        # Taps refer to themselves through `route`. Left to the cycle collector, they would hold this pass's tensors.
        taps.before[self.backbone.router_module].remove(route)
        plan, hidden, lesson = self.backbone.routed(decided)
        lessons, logits = [lesson], parts[0].detach()

        for rows in plan.groups[1:]:
            taps = Taps()
            with torch.no_grad():
                lessons.append(self.attach(taps, plan, rows))
                with taps:
                    parts.append(self.backbone.resume(pixels[rows], hidden[rows]))
                logits = torch.cat(parts)[torch.tensor([*plan.groups[0], *rows]).argsort()]

        experts, routing = dict(plan.experts), plan.routing
        with _full_precision(pixels), torch.set_grad_enabled(learn):
            beliefs = in_context(finite(logits)) if in_context else finite(logits)
            for lesson, part, rows in zip(lessons, parts, plan.groups, strict=True):
                experts |= lesson(part, beliefs[rows] if len(parts) > 1 else beliefs)
        return Step(logits, routing.ids, routing.novel, Bank.after(routing, experts, self.learner))

    def plan(self, calibration: Calibration, bank: Bank, pixels: Tensor, hidden: Tensor, learn: bool) -> Plan:
        """Route a batch, given the input of the router's module."""
        router = ROUTERS[self.settings.router](calibration.space, self.settings)
        with _full_precision(pixels):
            descriptors = finite(self.backbone.describe(hidden).cpu())
            routing = router.route(bank.domains, descriptors, blank_rows(pixels), learn=learn, pinned=bank.pinned)
        experts = bank.serving(routing, self.learner)
        teaches = [
            learn and fresh and expert_id in experts and not experts[expert_id].pinned
            for expert_id, fresh in zip(routing.ids, routing.fresh, strict=True)
        ]
        groups: tuple[list[int], list[int]] = ([], [])
        for row, expert_id in enumerate(routing.ids):
            groups[not (teaches[row] and self.learner.needs_gradient(experts[expert_id]))].append(row)
        return Plan(calibration, routing, experts, teaches, [rows for rows in groups if rows])

    def attach(self, taps: Taps, plan: Plan, rows: list[int]) -> Lesson:
        """Make a pass over these rows apply their experts."""
        ids, teaches = [plan.routing.ids[row] for row in rows], [plan.teaches[row] for row in rows]
        return self.learner.attach(taps, plan.calibration.source, plan.experts, ids, teaches)

    def own_calibration(self) -> Calibration | None:
        """What the model itself knows of its source, if that is enough for these settings."""
        descriptor = self.backbone.source_descriptor()
        if descriptor is None or ROUTERS[self.settings.router].needs_spread:
            return None
        return Calibration(0, SourceSpace.around(descriptor), {})

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Tensor]) -> Calibration:
        rows: dict[str, list[Tensor]] = defaultdict(list)
        for pixels in batches:
            useful = ~torch.tensor(blank_rows(pixels))
            for name, values in self._survey(pixels).items():
                rows[name].append(finite(values.cpu())[useful])
        images = sum(map(len, rows["descriptor"]))
        if images < self.backbone.fewest_images:
            raise ValueError(
                f"Calibration needs at least {self.backbone.fewest_images} clean images that are not blank, "
                f"got {images}. {self.backbone.advised_images} or more are advised."
            )
        measurements = {name: torch.cat(values) for name, values in rows.items()}
        with _full_precision(measurements["descriptor"]):
            space, source = SourceSpace.fit(measurements["descriptor"]), self.learner.fit(measurements)
        if images < self.backbone.advised_images:
            warnings.warn(
                f"Calibrating on only {images} images: other clean scenes may be taken for new domains. "
                f"{self.backbone.advised_images} or more are advised.",
                stacklevel=5,
            )
        return Calibration(images, space, source)

    def _survey(self, pixels: Tensor) -> Tensors:
        taps, descriptors = Taps(), list[Tensor]()

        def describe(arguments: Arguments) -> None:
            with _full_precision(pixels):
                descriptors.append(self.backbone.describe(arguments[0]))

        taps.before[self.backbone.router_module].append(describe)
        measure = self.learner.survey(taps)
        with taps:
            logits = self.backbone.logits(pixels)
        with _full_precision(pixels):
            return {"descriptor": self.backbone.routed(descriptors), **measure(logits)}


@contextmanager
def _full_precision(on: Tensor) -> Iterator[None]:
    """Suspend the caller's autocast: statistics and distances do not survive half precision."""
    with torch.autocast("cpu", enabled=False), torch.autocast(on.device.type, enabled=False):
        yield


def finite(batch: Tensor) -> Tensor:
    if bad := non_finite_rows(batch.detach()):
        raise ValueError(
            f"The model's features are NaN or infinite for images {bad}. "
            "Check that the pixels are normalised, or use a wider dtype."
        )
    return batch

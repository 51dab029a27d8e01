"""Calibration and the step. Both only compute: what they return is committed by the wrapper."""

from __future__ import annotations

import operator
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
from .router import ROUTERS, Router, Routing
from .statistics import MAX_RANK, SourceSpace

MOST_BASIS_VALUES = 300_000  # in the router's whitening, which is most of a small bank


@dataclass(frozen=True)
class Calibration:
    """What clean images look like to the base model."""

    images: int  # 0 if it was read off the model itself
    space: SourceSpace  # of glances, for the router
    centre: Tensor  # the mean descriptor of whole images, for a router that does not glance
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


#: The plan, what the router saw, and the lesson and logits of the plan's first group.
_FirstPass = tuple[Plan, Tensor, Lesson, Tensor]


class Engine:
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self.backbone, self.settings = backbone, settings
        self.learner = backbone.learner(settings)
        self.glances = backbone.glances and ROUTERS[settings.router].glances
        self.descriptor_width = backbone.glance_width if self.glances else backbone.descriptor_width
        # An equaliser acts before the router's module, so its images must be routed in a pass of their own.
        self.routes_ahead = self.glances or settings.equaliser

    def look(self, pixels: Tensor) -> Tensor:
        """What the router sees."""
        return self.backbone.glance(pixels) if self.glances else self.backbone.stem(pixels)

    def describe(self, pixels: Tensor, hidden: Tensor) -> Tensor:
        """What `look` gave, as (images, descriptor_width) on the host."""
        with _full_precision(pixels):
            described = (
                self.backbone.describe_glance(pixels, hidden) if self.glances else self.backbone.describe(hidden)
            )
        return finite(described.cpu())

    def finish(self, pixels: Tensor, hidden: Tensor) -> Tensor:
        """The logits, for a caller who has `look(pixels)` already."""
        return self.backbone.logits(pixels) if self.routes_ahead else self.backbone.resume(pixels, hidden)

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
        with torch.set_grad_enabled(learn):
            start = self._route_ahead if self.routes_ahead else self._route_within
            plan, hidden, lesson, part = start(calibration, bank, pixels, learn)
        lessons, parts, logits = [lesson], [part], part.detach()

        for rows in plan.groups[1:]:
            taps = Taps()
            with torch.no_grad():
                lessons.append(self.attach(taps, plan, rows))
                with taps:
                    parts.append(self.finish(pixels[rows], hidden[rows]))
                logits = torch.cat(parts)[torch.tensor([*plan.groups[0], *rows]).argsort()]

        experts, routing = dict(plan.experts), plan.routing
        with _full_precision(pixels), torch.set_grad_enabled(learn):
            beliefs = in_context(finite(logits)) if in_context else finite(logits)
            for lesson, part, rows in zip(lessons, parts, plan.groups, strict=True):
                experts |= lesson(part, beliefs[rows] if len(parts) > 1 else beliefs)
        return Step(logits, routing.ids, routing.novel, Bank.after(routing, experts, self.learner))

    def _route_ahead(self, calibration: Calibration, bank: Bank, pixels: Tensor, learn: bool) -> _FirstPass:
        hidden, taps = self.look(pixels), Taps()
        plan = self.plan(calibration, bank, pixels, hidden, learn)
        lesson = self.attach(taps, plan, plan.groups[0])
        with taps:
            return plan, hidden, lesson, self.backbone.logits(pixels[plan.groups[0]])

    def _route_within(self, calibration: Calibration, bank: Bank, pixels: Tensor, learn: bool) -> _FirstPass:
        taps, decided = Taps(), list[tuple[Plan, Tensor, Lesson]]()

        def route(arguments: Arguments) -> Arguments | None:
            if decided:  # a module that the model calls twice
                return None
            plan = self.plan(calibration, bank, pixels, arguments[0], learn)
            decided.append((plan, arguments[0], self.attach(taps, plan, plan.groups[0])))
            return (arguments[0][plan.groups[0]], *arguments[1:]) if len(plan.groups) > 1 else None

        taps.before[self.backbone.router_module].append(route)
        with taps:
            logits = self.backbone.logits(pixels)
        # Taps refer to themselves through `route`. Left to the cycle collector, they would hold this pass's tensors.
        taps.before[self.backbone.router_module].remove(route)
        return *self.backbone.routed(decided), logits

    def plan(self, calibration: Calibration, bank: Bank, pixels: Tensor, hidden: Tensor, learn: bool) -> Plan:
        """Route a batch, given what `look` gives."""
        router, descriptors = self.router(calibration), self.describe(pixels, hidden)
        blank = blank_rows(pixels)
        if self.glances:
            blank = list(map(operator.or_, blank, self.backbone.static_rows(descriptors, calibration.space.mean)))
        with _full_precision(pixels):
            routing = router.route(bank.domains, descriptors, blank, learn=learn, pinned=bank.pinned)
        experts = bank.serving(routing, self.learner)
        teaches = [
            learn and fresh and expert_id in experts and not experts[expert_id].pinned
            for expert_id, fresh in zip(routing.ids, routing.fresh, strict=True)
        ]
        groups: tuple[list[int], list[int]] = ([], [])
        for row, expert_id in enumerate(routing.ids):
            groups[not (teaches[row] and self.learner.needs_gradient(experts[expert_id]))].append(row)
        return Plan(calibration, routing, experts, teaches, [rows for rows in groups if rows])

    def router(self, calibration: Calibration) -> Router:
        kind = ROUTERS[self.settings.router]
        return kind(calibration.space if kind.glances else SourceSpace.around(calibration.centre), self.settings)

    def attach(self, taps: Taps, plan: Plan, rows: list[int]) -> Lesson:
        """Make a pass over these rows apply their experts."""
        ids, teaches = [plan.routing.ids[row] for row in rows], [plan.teaches[row] for row in rows]
        return self.learner.attach(taps, plan.calibration.source, plan.experts, ids, teaches)

    def own_calibration(self) -> Calibration | None:
        """What the model itself knows of its source, if that is enough for these settings."""
        descriptor = self.backbone.source_descriptor()
        if descriptor is None or ROUTERS[self.settings.router].needs_spread:
            return None
        return Calibration(0, SourceSpace.around(descriptor), descriptor, {})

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
            rank = min(MAX_RANK, MOST_BASIS_VALUES // self.backbone.glance_width)
            space, source = SourceSpace.fit(measurements["glance"], rank), self.learner.fit(measurements)
        if images < self.backbone.advised_images:
            warnings.warn(
                f"Calibrating on only {images} images: other clean scenes may be taken for new domains. "
                f"{self.backbone.advised_images} or more are advised.",
                stacklevel=5,
            )
        return Calibration(images, space, measurements["descriptor"].double().mean(0).float(), source)

    def _survey(self, pixels: Tensor) -> Tensors:
        taps, descriptors = Taps(), list[Tensor]()

        def describe(arguments: Arguments) -> None:
            with _full_precision(pixels):
                descriptors.append(self.backbone.describe(arguments[0]))

        taps.before[self.backbone.router_module].append(describe)
        measure = self.learner.survey(taps)
        with taps:
            logits = self.backbone.logits(pixels)
        whole = self.backbone.routed(descriptors)
        hidden = self.backbone.glance(pixels) if self.backbone.glances else None
        with _full_precision(pixels):
            glance = whole if hidden is None else self.backbone.describe_glance(pixels, hidden)
            return {"descriptor": whole, "glance": glance, **measure(pixels, logits)}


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

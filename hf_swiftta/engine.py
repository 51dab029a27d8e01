"""Calibration and the step. Both only compute: what they return is committed by the wrapper."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from .backbones.base import Backbone, blank_rows, non_finite_rows
from .backbones.hooks import Arguments, Taps
from .config import Settings
from .experts.bank import Bank
from .experts.learner import Expert, Lesson, Tensors
from .router import ROUTERS, Routing
from .statistics import SourceSpace


@dataclass(frozen=True)
class Calibration:
    """What clean images look like to the base model."""

    images: int
    space: SourceSpace  # for the router
    source: Tensors  # for the experts
    credit: str | None = None  # for the images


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

    def step(self, calibration: Calibration, bank: Bank, pixels: Tensor, learn: bool) -> Step:
        """Route, predict, then learn: one forward pass, and at most one backward pass as far as the router."""
        taps, router = Taps(), ROUTERS[self.settings.router](calibration.space, self.settings)
        decided: list[tuple[Routing, dict[int, Expert], Lesson]] = []

        def route(arguments: Arguments) -> None:
            with _full_precision(pixels):
                descriptors = _finite(self.backbone.describe(arguments[0]).cpu())
                routing = router.route(bank.domains, descriptors, blank_rows(pixels), learn=learn, pinned=bank.pinned)
                experts = bank.serving(routing, self.learner)
                lesson = self.learner.attach(taps, calibration.source, experts, routing.ids, learn)
            decided.append((routing, experts, lesson))

        taps.before[self.backbone.router_module].append(route)
        with torch.set_grad_enabled(learn):
            with taps.active():
                logits = _finite(self.backbone.logits(pixels))
            ((routing, experts, lesson),) = decided
            with _full_precision(pixels):
                learnt = lesson(logits)
        # Taps refer to themselves through `route`. Left to the cycle collector, they would hold this pass's tensors.
        taps.before.clear()
        return Step(logits.detach(), routing.ids, routing.novel, Bank.after(routing, experts | learnt, self.learner))

    @torch.no_grad()
    def calibrate(self, batches: Iterable[Tensor]) -> Calibration:
        rows: dict[str, list[Tensor]] = defaultdict(list)
        for pixels in batches:
            useful = ~torch.tensor(blank_rows(pixels))
            for name, values in self._survey(pixels).items():
                rows[name].append(_finite(values.cpu())[useful])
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
                stacklevel=4,
            )
        return Calibration(images, space, source)

    def _survey(self, pixels: Tensor) -> Tensors:
        taps, hidden = Taps(), list[Tensor]()
        taps.before[self.backbone.router_module].append(lambda arguments: hidden.append(arguments[0]))
        measure = self.learner.survey(taps)
        with taps.active():
            logits = self.backbone.logits(pixels)
        with _full_precision(pixels):
            return {"descriptor": self.backbone.describe(hidden[0]), **measure(logits)}


@contextmanager
def _full_precision(on: Tensor) -> Iterator[None]:
    """Suspend the caller's autocast: statistics and distances do not survive half precision."""
    with torch.autocast("cpu", enabled=False), torch.autocast(on.device.type, enabled=False):
        yield


def _finite(batch: Tensor) -> Tensor:
    if bad := non_finite_rows(batch.detach()):
        raise ValueError(
            f"The model's features are NaN or infinite for images {bad}. "
            "Check that the pixels are normalised, or use a wider dtype."
        )
    return batch

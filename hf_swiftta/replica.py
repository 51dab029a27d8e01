"""The frozen step. The host waits for the device once to check and expose the frames, and once for the result."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .devices import fetched
from .engine import Engine, Step
from .experts.bank import Bank
from .frames import Look
from .frozen import FrozenBank, Routed
from .media.scale import Screen
from .models.calling import first_weight
from .numerics import finite, full_precision, peaks
from .source import Calibration
from .tallies import Route
from .tasks.base import Batch


class Weights:
    """The norms' own tensors, from which a bank's rows are worked out."""

    def __init__(self, engine: Engine) -> None:
        modules = [norm.module for norm in engine.targets.norms.values()]
        held = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
        self.tensors = [tensor for tensor in held if not tensor.is_inference()]  # those keep no count of writes
        self.marks = self._marks(engine)

    def hold(self, engine: Engine) -> bool:
        """Whether none has been written to since, and the model has been neither moved nor given other weights."""
        return self._marks(engine) == self.marks

    def _marks(self, engine: Engine) -> object:
        first = first_weight(engine.network.model)
        return id(first), first.device, first.dtype, [tensor._version for tensor in self.tensors]


class Replica(NamedTuple):
    """A bank on the model's device, and what that was made from."""

    frozen: FrozenBank
    calibration: Calibration
    bank: Bank
    weights: Weights

    @classmethod
    def of(cls, engine: Engine, calibration: Calibration, bank: Bank, last: Replica | None) -> Replica:
        """The `last` one, as far as that still holds."""
        if not (
            last and last.frozen.engine is engine and last.calibration is calibration and last.weights.hold(engine)
        ):
            last = None
        if last and last.bank is bank:
            return last
        with torch.no_grad(), full_precision(bank.domains.centroids):
            return cls(
                FrozenBank(engine, calibration, bank, last.frozen if last else None), calibration, bank, Weights(engine)
            )

    @torch.no_grad()
    def step(self, pixels: Tensor, screen: Screen) -> Step:
        pixels, look = self.begin(pixels, screen)
        return self.end(look, *self.frozen.serve(pixels, look))

    def begin(self, pixels: Tensor, screen: Screen) -> tuple[Tensor, Look]:
        look = self.frozen.look(pixels)
        readings, strength = fetched(screen.readings, look.strength)
        screen.check(readings)
        return look.exposed(pixels, self.frozen.exposure(), strength), look

    def end(self, look: Look, outputs: Batch, routed: Routed) -> Step:
        logits, cfa = outputs["logits"], self.frozen.engine.settings.cfa != "off"
        sound = peaks(logits).isfinite() & peaks(routed.descriptors).isfinite()
        sound, rows, novel, outlines, *wanted = fetched(
            sound, routed.rows, routed.novel, look.outlines, *[logits] * cfa
        )
        finite(sound.log()[:, None])
        ids, experts = self.frozen.ids, self.frozen.experts
        routes = [
            Route(ids[row] if experts[row] else ids[0], new, ids[row])
            for row, new in zip(rows.long().tolist(), novel.bool().tolist(), strict=True)
        ]
        return Step(outputs, routes, self.bank, outlines, *wanted)

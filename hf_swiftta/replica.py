"""The frozen step. The host waits for the device once to check and expose the frames, and once for the result."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from .devices import fetched
from .engine import Engine, Step
from .experts.bank import Bank
from .frames import Look
from .frozen import FrozenBank, Routed
from .media.scale import Screen
from .numerics import finite, full_precision, peaks
from .source import Calibration
from .tallies import Route
from .tasks.base import Batch


class Replica(NamedTuple):
    """A bank on the model's device, and what that was made from."""

    frozen: FrozenBank
    calibration: Calibration
    bank: Bank
    weights: object

    @classmethod
    def of(cls, engine: Engine, calibration: Calibration, bank: Bank, last: Replica | None) -> Replica:
        """The `last` one, as far as that still holds."""
        weights = _weights(engine)
        if not (last and last.frozen.engine is engine and last.calibration is calibration and last.weights == weights):
            last = None
        if last and last.bank is bank:
            return last
        with torch.no_grad(), full_precision(bank.domains.centroids):
            return cls(FrozenBank(engine, calibration, bank, last.frozen if last else None), calibration, bank, weights)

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


def _weights(engine: Engine) -> object:
    """What changes when the model moves, or when a weight that the rows were worked out from is written to."""
    modules = (norm.module for norm in engine.targets.norms.values())
    tensors = itertools.chain.from_iterable((*own._parameters.values(), *own._buffers.values()) for own in modules)
    versions = [(id(tensor), tensor.is_inference() or tensor._version) for tensor in tensors if tensor is not None]
    return engine.network.device, engine.network.dtype, versions

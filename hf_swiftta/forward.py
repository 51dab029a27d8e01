"""The one forward pass that routes images and applies their experts: for learning, for frozen calls and for export.

`predict` reads no tensor's value and takes the `len` of no batch, so it traces into one graph for any batch size.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .corrections.base import Correction, Reader, Tensors
from .devices import moved
from .engine import Engine
from .frames import inspected
from .hooks import Taps
from .method.bank import Bank
from .method.expert import Expert
from .method.router import ROUTERS, SOURCE, place
from .models.points import Point
from .numerics import full_precision
from .padding import pasted, windows
from .source import Calibration
from .statistics import SourceSpace
from .tasks.base import Batch


class Frames(NamedTuple):
    """A batch, once the corrections that come before routing have been made."""

    inputs: Batch
    thumbnails: Tensor
    empty: Tensor  # such a frame stays with the base model, and nothing is learnt from it
    corrected: Tensor


class Routed(NamedTuple):
    points: Tensor  # in the router's space
    domains: Tensor  # each image's, as a row of the table
    served: Tensor  # the row that serves it: its domain's, unless that expert is withdrawn
    novel: Tensor


@dataclass(eq=False)
class Pass:
    """What a forward pass leaves. By each correction's name: the images' parameters, and what reads its hooks."""

    routed: Routed = field(init=False)
    outputs: Batch = field(init=False)
    parameters: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    readers: dict[str, Reader] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ExpertTable:
    """A bank on the model's device, with a row for each of the router's domains. Row 0 changes nothing."""

    engine: Engine
    corrections: Sequence[Correction]
    pictures: bool  # whether clean images can be told from noise
    router: Tensors  # `centroids`; `served`, each domain's serving row; and `ids`, each row's expert
    space: Tensors
    sources: Mapping[str, Tensors]
    parameters: Mapping[str, Tensors]  # empty if the bank has no experts

    def preprocess(self, inputs: Batch) -> Frames:
        """Each image of a padded batch is taken alone, so that padding is neither read nor changed."""
        pixels, parts, facts = inputs["pixel_values"], [], []
        with full_precision(pixels):
            for window in windows(inputs):
                thumbnails, empty = inspected(own := pixels[window], self.pictures)
                corrected = torch.zeros_like(empty)
                for correction in self.corrections:
                    own, changed = correction.preprocess(self.sources[correction.name], own, empty)
                    corrected = corrected | changed
                parts.append((window, own))
                facts.append((thumbnails, empty, corrected))
        return Frames({**inputs, "pixel_values": pasted(pixels, parts)}, *map(torch.cat, zip(*facts, strict=True)))

    def predict(self, frames: Frames, observed: Collection[str] = ()) -> Pass:
        """Route each image, and pass it through the model with its expert. The `observed` corrections watch."""
        engine, taps, done, inputs = self.engine, Taps(), Pass(), frames.inputs
        if engine.route_point is not None and "pixel_mask" not in inputs:
            return self._routed_within_the_pass(engine.route_point, frames, observed)
        # A pass of its own for the router, which ends at its layer.
        done.routed = self.route(frames, torch.cat([engine.describer(own) for own in engine.task.alone(inputs)]))
        inputs = self._apply(taps, done.routed.served, inputs, observed, done)
        with taps:
            done.outputs = engine.task.run(inputs)
        return done

    def _routed_within_the_pass(self, point: Point, frames: Frames, observed: Collection[str]) -> Pass:
        """A hook at the router's layer routes the images, and then hooks the later layers with their experts."""
        engine, taps, done = self.engine, Taps(), Pass()
        routed: list[Routed] = []

        def route(hidden: Tensor) -> None:
            if not routed:  # a model may call a module twice
                routed.append(self.route(frames, engine.describer.describe(frames.inputs["pixel_values"], hidden)))
                self._apply(taps, routed[0].served, frames.inputs, observed, done)

        point.tap(taps, route)
        with taps:
            done.outputs = engine.task.run(frames.inputs)
        del taps.before[point.module][0]  # That hook and `taps` refer to each other, and would hold tensors.
        if not routed:
            raise engine.network.never_calls(point)
        done.routed = routed[0]
        return done

    def predict_with(self, rows: Tensor, inputs: Batch) -> Batch:
        """The outputs with these rows of the table, whatever the images' domains."""
        taps = Taps()
        inputs = self._apply(taps, rows, inputs, (), Pass())
        with taps:
            return self.engine.task.run(inputs)

    def route(self, frames: Frames, descriptors: Tensor) -> Routed:
        space = SourceSpace(**self.space)
        with full_precision(descriptors):
            points = place(space, descriptors, frames.corrected)
            domains, novel = ROUTERS[self.engine.settings.router].choose(points, self.router["centroids"], space.radius)
        domains = domains.masked_fill(novel := novel | frames.empty, SOURCE)
        served = self.router["served"].index_select(0, domains)
        return Routed(points, domains, served, novel | (served != domains))

    def _apply(self, taps: Taps, rows: Tensor, inputs: Batch, observed: Collection[str], done: Pass) -> Batch:
        """Hook the pass with one row of parameters an image. So any mix of domains is one pass, forward and back."""
        for correction in self.corrections if self.parameters else ():
            name = correction.name
            own = {key: part.index_select(0, rows) for key, part in self.parameters[name].items()}
            done.parameters[name] = own
            if name in observed:
                done.readers[name] = correction.observe(taps, inputs)
                for key in correction.trainable:
                    own[key].requires_grad_()
            inputs = correction.apply(taps, self.sources[name], {**own, "adapted": rows != SOURCE}, inputs)
        if self.parameters:
            self.engine.network.speed_up(taps)
            taps.checkpointing = self.engine.settings.checkpointing
        return inputs


class Tables:
    """Makes the table of a bank. What has not changed since the last one is not worked out or uploaded again."""

    def __init__(self, engine: Engine, calibration: Calibration) -> None:
        self.engine, self.calibration, self.device = engine, calibration, engine.network.device
        self.corrections, self.space = engine.active(calibration), self._moved(vars(engine.router(calibration).space))
        self.sources = {c.name: self._moved(calibration.sources[c.name]) for c in self.corrections}
        self._starts = {c.name: c.start(self.sources[c.name]) for c in self.corrections}
        self._last: tuple[Bank, ExpertTable] | None = None
        self._rows: dict[int, tuple[object, Mapping[str, Tensors]]] = {}  # by the id of an expert's state
        self._base = Expert({})

    def serves(self, engine: Engine, calibration: Calibration) -> bool:
        return engine is self.engine and calibration is self.calibration and engine.network.device == self.device

    def state_of(self, expert: Expert, correction: Correction) -> Tensors:
        """On the device. An expert that this correction has not yet updated has its starting state."""
        own = expert.state.get(correction.name)
        return self._starts[correction.name] if own is None else self._moved(own)

    @torch.no_grad()
    def of(self, bank: Bank) -> ExpertTable:
        if (last := self._last) and last[0] is bank:
            return last[1]
        experts, known = [self._base, *(bank.experts[i] for i in bank.domains.ids[1:])], self._rows
        with full_precision(self.space["mean"]):
            rows = [known.get(id(e.state)) or (e.state, self._parameters(e)) for e in experts]
        parameters = {
            name: {key: torch.stack([row[name][key] for _, row in rows]) for key in own}
            for name, own in (rows[0][1].items() if bank.experts else ())
        }
        served = torch.tensor([SOURCE if expert.health.fault else row for row, expert in enumerate(experts)])
        router = {"centroids": bank.domains.centroids, "served": served, "ids": torch.tensor(bank.domains.ids)}
        parts = self._moved(router), self.space, self.sources, parameters
        table = ExpertTable(self.engine, self.corrections, self.calibration.pictures, *parts)
        self._last, self._rows = (bank, table), {id(row[0]): row for row in rows}
        return table

    def _parameters(self, expert: Expert) -> Mapping[str, Tensors]:
        return {c.name: c.parameters(self.sources[c.name], self.state_of(expert, c)) for c in self.corrections}

    def _moved(self, tensors: Tensors) -> Tensors:
        return {name: moved(tensor, self.device) for name, tensor in tensors.items()}

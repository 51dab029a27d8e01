"""A frozen bank as tensors on the model's device, and the pass that routes and serves by tensor operations alone.

Nothing here reads a value or takes the `len` of a batch, so it traces into one graph for any batch size.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .engine import Engine
from .experts.bank import Bank
from .experts.image_filter import ImageFilter
from .experts.learner import Expert, Tensors
from .exposure import Exposure
from .frames import Look
from .hooks import Taps
from .numerics import full_precision
from .routing.router import SOURCE, place
from .source import Calibration
from .statistics import SourceSpace
from .tasks.base import Batch


class Table(nn.Module):
    """Named tensors. They follow a module to another device, but keep their precision."""

    def __init__(self, tensors: Mapping[str, Tensor | None], device: torch.device) -> None:
        super().__init__()
        self.names = [name for name, tensor in tensors.items() if tensor is not None]
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.to(device, copy=True))

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.names}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Table:
        return super()._apply(
            lambda tensor: new if (new := fn(tensor)).dtype == tensor.dtype else tensor.to(new.device)
        )


class Routed(NamedTuple):
    descriptors: Tensor
    rows: Tensor  # each image's domain, as its place among the router's
    expert_ids: Tensor  # of what serves it: that domain's expert, unless it is withdrawn
    novel: Tensor


class FrozenBank(nn.Module):
    """It has one row for each of the router's domains. The source's, and a withdrawn expert's, change nothing."""

    def __init__(self, engine: Engine, calibration: Calibration, bank: Bank, earlier: FrozenBank | None = None) -> None:
        """Experts that have not changed since `earlier` take their rows from it."""
        super().__init__()
        self.engine, self.pictures, self.ids = engine, calibration.pictures, bank.domains.ids
        device, router = engine.network.device, engine.router(calibration)
        self.choose, self.exposes = type(router).choose, engine.exposure(calibration) is not None
        experts = [bank.experts.get(i) for i in self.ids]
        self.experts = [None if expert is None or expert.standing.fault else expert for expert in experts]
        served = torch.tensor([SOURCE if e is None else i for i, e in zip(self.ids, self.experts, strict=True)])
        self.domains = Table({"centroids": bank.domains.centroids, "served": served}, device)
        self.space = Table(vars(router.space), device)
        self.clean = Table(vars(calibration.exposure) if calibration.exposure else {}, device)
        known = earlier._rows() if earlier else {}
        rows = [known.get(id(e)) or _row(engine, calibration, e) for e in self.experts] if served.any() else [{}]
        self.terms = Table({name: torch.cat([row[name] for row in rows]) for name in rows[0]}, device)

    def _rows(self) -> dict[int, Tensors]:
        terms = self.terms.tensors().items()
        return {id(e): {name: term[row : row + 1] for name, term in terms} for row, e in enumerate(self.experts)}

    def exposure(self) -> Exposure | None:
        return Exposure(**self.clean.tensors()) if self.exposes else None

    def look(self, pixels: Tensor) -> Look:
        return Look.at(pixels, self.exposure(), self.pictures)

    def serve(self, pixels: Tensor, look: Look) -> tuple[Batch, Routed]:
        """Route exposed frames, and pass each through the model with its expert."""
        engine, taps, point = self.engine, Taps(), self.engine.route_point
        routed: list[Routed] = []

        def route(hidden: Tensor) -> None:
            if not routed:  # a model may call a module twice
                routed.append(self._route(engine.describer.on_device(pixels, hidden), look))
                self._attach(taps, routed[0].rows)

        shown = pixels
        if point is None:
            route(engine.describer.look({"pixel_values": pixels}))
            shown = self._filtered(pixels, routed[0].rows)
        else:
            point.tap(taps, route)
        with taps:
            outputs = engine.task.run({"pixel_values": shown})
        taps.before.clear()  # They refer to themselves through `route`, and would hold tensors until collected.
        if point is not None and not routed:
            raise engine.network.never_calls(point)
        return outputs, routed[0]

    def _route(self, descriptors: Tensor, look: Look) -> Routed:
        space, domains = SourceSpace(**self.space.tensors()), self.domains.tensors()
        with full_precision(descriptors):
            rows, novel = self.choose(place(space, descriptors, look.lifted), domains["centroids"], space.radius)
        rows = rows.masked_fill(novel := novel | look.empty, SOURCE)
        expert_ids = domains["served"].index_select(0, rows)
        return Routed(descriptors, rows, expert_ids, novel | ((expert_ids == SOURCE) & (rows != SOURCE)))

    def _attach(self, taps: Taps, rows: Tensor) -> None:
        terms = {name: term.index_select(0, rows) for name, term in self.terms.tensors().items()}
        if terms:
            self.engine.learner.apply(taps, terms)
        if "bias" in terms:
            self.engine.head.attach(taps, terms["bias"])

    def _filtered(self, pixels: Tensor, rows: Tensor) -> Tensor:
        if "spectrum" not in (terms := self.terms.tensors()):
            return pixels
        ends = Exposure(**self.clean.tensors()) if self.clean.names else None
        filtered = ImageFilter(terms["spectrum"].index_select(0, rows), ends)(pixels)
        wanted = terms["filters"].index_select(0, rows)[:, None, None, None]
        return self.engine.network.laid_out(torch.where(wanted, filtered, pixels))


def _row(engine: Engine, calibration: Calibration, expert: Expert | None) -> Tensors:
    more = {}
    if calibration.head is not None and engine.recentres:
        more["bias"] = engine.bias(expert)
    if calibration.spectrum is not None and engine.settings.equaliser:
        own = None if expert is None else expert.spectrum
        more["spectrum"] = torch.zeros_like(calibration.spectrum) if own is None else own
        more["filters"] = torch.tensor(own is not None)
    terms = engine.learner.terms(calibration.source, [expert])
    return {**terms, **{name: term[None].to(engine.network.device) for name, term in more.items()}}


class FrozenModel(nn.Module):
    """A copy of the base model, with the exposure, the router and every expert. It holds no state, and no CFA."""

    def __init__(self, engine: Engine, calibration: Calibration, bank: Bank) -> None:
        super().__init__()
        engine = copy.deepcopy(engine)
        self.model: Any = engine.network.model
        self.bank = FrozenBank(engine, calibration, bank)
        self.bank.experts = []  # which only a successor would ask for
        self.eval()

    def train(self, mode: bool = True) -> FrozenModel:
        """A parent's `train()` must not let the base model's statistics move."""
        super().train(False)
        self.training = mode
        return self

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, ...]:
        """Returns `(logits, expert_ids, novel)`, and after those a detector's boxes."""
        bank, engine = self.bank, self.bank.engine
        pixels = engine.task.checked_form(pixel_values).to(engine.network.dtype)
        look = bank.look(pixels)
        outputs, routed = bank.serve(look.exposed(pixels, bank.exposure()), look)
        boxes = (outputs["pred_boxes"],) if "pred_boxes" in outputs else ()
        return outputs.get("own", outputs["logits"]), routed.expert_ids, routed.novel, *boxes

"""The step. It only computes: what it returns is committed by the wrapper."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from . import scenes
from .backbones.base import CLASSIFICATION, Backbone
from .calibration import Calibration
from .config import Settings
from .experts import depth, lessons
from .experts.bank import Bank
from .experts.head import Head, Offset
from .experts.learner import Expert, pupils_of
from .experts.standing import ANSWER, SCORE, Standing, digest, hearings_of
from .hooks import Arguments, Taps
from .numerics import absurd, finite, full_precision, non_finite_rows
from .router import ROUTERS, SOURCE, Domains, Router, Routing, Views
from .statistics import SourceSpace, track
from .tallies import Route


@dataclass(frozen=True)
class Frames:
    """A batch, as the pixel stage leaves it."""

    pixels: Tensor
    outlines: Tensor
    empty: list[bool]  # blank, pure noise, or of absurd values
    cut_short: list[bool]
    lifted: list[bool]  # by the exposure


@dataclass(frozen=True)
class Plan:
    """What the router decided for a batch."""

    calibration: Calibration
    routing: Routing
    experts: dict[int, Expert]
    ids: list[int]  # of what serves each image: its domain's expert, unless that is withdrawn
    teaches: list[bool]  # whether that expert takes note of it
    groups: list[list[int]]  # rows that pass together: those that need a gradient, then the rest

    @property
    def routes(self) -> list[Route]:
        routes = zip(self.routing.novel, self.routing.ids, self.ids, strict=True)
        return [Route(served, novel or routed != served, routed) for novel, routed, served in routes]


@dataclass(frozen=True)
class Step:
    logits: Tensor
    routes: list[Route]
    bank: Bank
    outlines: Tensor | None = None


#: Called after a pass with its logits and the beliefs about its images. Returns the experts that learnt, by id.
Review = Callable[[Tensor, Tensor], dict[int, Expert]]
#: The plan, what the router saw, and the review and logits of the plan's first group.
_FirstPass = tuple[Plan, Tensor, Review, Tensor]


class Engine:
    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self.backbone, self.settings = backbone, settings
        self.learner, self.head = backbone.learner(settings), Head(backbone.heads)
        self.many_classes = backbone.classes > depth.FEW_CLASSES
        self.glances = backbone.glances and ROUTERS[settings.router].glances
        self.point_width = 1 + (backbone.glance_width if self.glances else backbone.descriptor_width)
        # An equaliser acts before the router's module, so its images must be routed in a pass of their own.
        self.routes_ahead = self.glances or settings.equaliser

    def frames(self, calibration: Calibration, pixels: Tensor) -> Frames:
        with full_precision(pixels):
            outlines, structure = scenes.survey(pixels)
            empty = scenes.blank(pixels) | absurd(pixels) | ((structure < scenes.STATIC) & calibration.pictures)
            cut_short, strength = scenes.cut_short(pixels), torch.zeros(len(pixels))
            if self.settings.exposure and calibration.exposure:
                pixels, strength = calibration.exposure(pixels, empty)
        return Frames(pixels, outlines, empty.tolist(), cut_short.tolist(), (strength > 0.5).tolist())

    def look(self, pixels: Tensor) -> Tensor:
        """What the router sees."""
        return self.backbone.glance(pixels) if self.glances else self.backbone.stem(pixels)

    def describe(self, pixels: Tensor, hidden: Tensor) -> Tensor:
        """What `look` gave, as descriptors on the host."""
        with full_precision(pixels):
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
        in_context: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Step:
        """Expose, route, predict, then learn and judge. An image takes one forward pass, or two if it is compared.

        `in_context` turns the batch's logits and outlines into a better guess at its classes, to learn by.
        """
        frames = self.frames(calibration, pixels)
        with torch.set_grad_enabled(learn):
            start = self._route_ahead if self.routes_ahead else self._route_within
            plan, hidden, review, part = start(calibration, bank, frames, learn)
        reviews, parts, logits = [review], [part], part.detach()

        for rows in plan.groups[1:]:
            taps = Taps()
            with torch.no_grad():
                reviews.append(self.attach(taps, plan, rows))
                with taps:
                    parts.append(self.finish(frames.pixels[rows], hidden[rows]))
                logits = torch.cat(parts)[torch.tensor([*plan.groups[0], *rows]).argsort()]
        if not learn:
            return Step(finite(logits), plan.routes, bank, frames.outlines)

        overflowed = {plan.ids[row] for row in non_finite_rows(logits)} & (bank.experts.keys() - bank.pinned)
        if overflowed and self.settings.guard:  # If the pixels are at fault, the base model fails on them too.
            withdrawn = {i: replace(bank.get(i), standing=Standing(fault="overflowed")) for i in overflowed}
            return self.step(calibration, Bank(bank.domains, {**bank.experts, **withdrawn}), pixels, learn, in_context)
        experts, digests = dict(plan.experts), digest(finite(logits))
        standings = self._judge(plan, frames, hidden, digests) if self.settings.guard else {}
        with full_precision(pixels), torch.enable_grad():
            beliefs = in_context(logits, frames.outlines) if in_context else logits
            for review, part, rows in zip(reviews, parts, plan.groups, strict=True):
                experts |= review(part, beliefs[rows] if len(parts) > 1 else beliefs)
        for i, rows in pupils_of(plan.ids, plan.teaches).items():
            seen = plan.experts[i].images if experts[i].score else 0
            score = track(torch.tensor(experts[i].score or 0.0), seen, digests[rows, SCORE], depth.SCORE_MOMENTUM)
            experts[i] = replace(experts[i], score=float(score))
            if experts[i].images > (learnt := plan.experts[i].images):
                experts[i] = replace(experts[i], marks=lessons.after(experts[i].marks, learnt, frames.outlines[rows]))
        experts |= {i: experts[i].judged(standing, self.learner) for i, standing in standings.items()}
        routing = plan.routing.scored(digests[:, SCORE].tolist())
        bank = Bank.after(routing.domains, routing.merges, experts, self.learner)
        return Step(logits, plan.routes, bank, frames.outlines)

    def _route_ahead(self, calibration: Calibration, bank: Bank, frames: Frames, learn: bool) -> _FirstPass:
        hidden, taps = self.look(frames.pixels), Taps()
        plan = self.plan(calibration, bank, frames, hidden, learn)
        review = self.attach(taps, plan, plan.groups[0])
        with taps:
            return plan, hidden, review, self.backbone.logits(frames.pixels[plan.groups[0]])

    def _route_within(self, calibration: Calibration, bank: Bank, frames: Frames, learn: bool) -> _FirstPass:
        taps, decided = Taps(), list[tuple[Plan, Tensor, Review]]()

        def route(arguments: Arguments) -> Arguments | None:
            if decided:  # a module that the model calls twice
                return None
            plan = self.plan(calibration, bank, frames, arguments[0], learn)
            decided.append((plan, arguments[0], self.attach(taps, plan, plan.groups[0])))
            return (arguments[0][plan.groups[0]], *arguments[1:]) if len(plan.groups) > 1 else None

        taps.before[self.backbone.router_module].append(route)
        with taps:
            logits = self.backbone.logits(frames.pixels)
        # Taps refer to themselves through `route`. Left to the cycle collector, they would hold this pass's tensors.
        taps.before[self.backbone.router_module].remove(route)
        return *self.backbone.routed(decided), logits

    def plan(self, calibration: Calibration, bank: Bank, frames: Frames, hidden: Tensor, learn: bool) -> Plan:
        """Route a batch, given what `look` gives."""
        views = Views(
            self.describe(frames.pixels, hidden), frames.outlines, frames.empty, frames.cut_short, frames.lifted
        )
        with full_precision(frames.pixels):
            routing = self.router(calibration).route(bank.domains, views, learn=learn, pinned=bank.pinned)
        experts = bank.serving(routing, self.learner)
        if learn and ROUTERS[self.settings.router].counts_scenes:
            present = {i for i in routing.ids if i in routing.domains.ids[1:] and not experts[i].pinned}
            experts |= {i: self._gauged(calibration, routing.domains, i, experts[i]) for i in present}
        ids = [SOURCE if i in experts and experts[i].standing.fault else i for i in routing.ids]
        teaches = [
            learn and news >= self.backbone.teaches and expert_id in experts and not experts[expert_id].pinned
            for expert_id, news in zip(ids, routing.news, strict=True)
        ]
        groups: tuple[list[int], list[int]] = ([], [])
        for row, expert_id in enumerate(ids):
            groups[not (teaches[row] and self.learner.needs_gradient(experts[expert_id]))].append(row)
        return Plan(calibration, routing, experts, ids, teaches, [rows for rows in groups if rows])

    def _gauged(self, calibration: Calibration, domains: Domains, expert_id: int, expert: Expert) -> Expert:
        """The expert, as deep as its domain calls for."""
        separations = domains.shift(expert_id) / self.settings.separation
        risky = self.many_classes and depth.would_erase_content(expert, separations, domains.lifted(expert_id))
        return replace(expert, shallow=risky or (self.learner.exact and depth.copes(expert, calibration.score)))

    def _bias(self, expert: Expert | None) -> Tensor:
        """What is taken from the head's input."""
        if expert is None or expert.offset is None or (expert.shallow and self.many_classes):
            return torch.zeros(self.head.shape[1])
        with full_precision(expert.offset.mean):
            return expert.offset.bias()

    def router(self, calibration: Calibration) -> Router:
        kind = ROUTERS[self.settings.router]
        space = calibration.space if kind.glances else SourceSpace.around(calibration.centre)
        return kind(space, self.settings, calibration.score if self.backbone.task == CLASSIFICATION else None)

    def attach(self, taps: Taps, plan: Plan, rows: list[int]) -> Review:
        """Make a pass over these rows apply their experts."""
        ids, teaches = [plan.ids[row] for row in rows], [plan.teaches[row] for row in rows]
        lesson = self.learner.attach(taps, plan.calibration.source, plan.experts, ids, teaches)
        clean = plan.calibration.head
        if clean is None or not self.settings.recentre or not plan.experts.keys() & set(ids):
            return lesson
        none, biases = Offset(torch.zeros_like(clean)), {i: self._bias(plan.experts.get(i)) for i in set(ids)}
        read = self.head.attach(taps, torch.stack([biases[i] for i in ids]).to(self.backbone.device))

        def review(logits: Tensor, beliefs: Tensor) -> dict[int, Expert]:
            learnt, pupils = lesson(logits, beliefs), pupils_of(ids, teaches)
            readings = read(len(ids)) - clean if learnt else clean
            for i, expert in learnt.items():
                if expert.offset or not plan.experts[i].offset:  # or the deltas behind these readings were rolled back
                    learnt[i] = replace(expert, offset=(expert.offset or none).after(readings[pupils[i]]))
            return learnt

        return review

    @torch.no_grad()
    def _judge(self, plan: Plan, frames: Frames, hidden: Tensor, digests: Tensor) -> dict[int, Standing]:
        """Each expert's standing, once some of its frames have also gone through whichever did not serve them."""
        routed, usual = plan.routing.ids, plan.calibration.answer
        domains = pupils_of(routed, [i in plan.experts and not plan.experts[i].pinned for i in routed])
        due = {i: [rows[n] for n in plan.experts[i].standing.due(len(rows), usual)] for i, rows in domains.items()}
        own, base = digests.clone(), digests.clone()
        if heard := [row for rows in due.values() for row in rows]:
            others = [SOURCE if served else i for i, served in zip(routed, plan.ids, strict=True)]
            taps = Taps()
            self.attach(taps, replace(plan, ids=others, teaches=[False] * len(others)), heard)
            with taps:
                second = digest(self.finish(frames.pixels[heard], hidden[heard])).nan_to_num(0, 0, 0)
            for row, other in zip(heard, second, strict=True):
                (own if others[row] else base)[row] = other
        hearings = hearings_of(own, base, [news >= self.backbone.teaches for news in plan.routing.news])
        return {
            i: plan.experts[i].standing.after(digests[rows, ANSWER], hearings[due[i]], usual)
            for i, rows in domains.items()
        }

    def fold(self, calibration: Calibration, expert: Expert) -> list[tuple[Tensor, Tensor]]:
        """The base model's tensors that an expert changes, each with its new value."""
        centred = self.head.fold(self._bias(expert)) if expert.offset and self.settings.recentre else []
        return self.learner.fold(calibration.source, expert) + centred

    def own_calibration(self) -> Calibration | None:
        """What the model itself knows of its source, if that is enough for these settings."""
        descriptor = self.backbone.source_descriptor()
        if descriptor is None or ROUTERS[self.settings.router].needs_spread:
            return None
        return Calibration(0, SourceSpace.around(descriptor), descriptor, {})

"""The step: expose, route, apply, learn. It only computes: what it returns is committed by the server."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .config import Settings
from .experts import depth, image_filter, lessons
from .experts.alignment import AcrossImages, Alignment, Answers, WithinImages
from .experts.bank import Bank
from .experts.batch_norm import BatchNormLearner
from .experts.gradient import GradientLearner
from .experts.head import Offset, Recentring
from .experts.image_filter import ImageFilter, filtered
from .experts.learner import Expert, Learner, Lesson, pupils_of
from .experts.standing import ANSWER, SCORE, Standing, hearings_of
from .exposure import Exposure
from .frames import Frames
from .hooks import Taps
from .models.edits import Edit
from .models.network import Stop
from .models.targets import Targets
from .numerics import finite, full_precision, non_finite_rows
from .routing.descriptors import describers
from .routing.router import ROUTERS, SOURCE, Domains, Router, Routing, Views
from .source import Calibration
from .statistics import SourceSpace, track
from .tallies import Route
from .tasks.base import Batch, Task, rows_of


@dataclass(frozen=True)
class Plan:
    """What the router decided for a batch."""

    calibration: Calibration
    routing: Routing
    experts: dict[int, Expert]
    ids: list[int]  # of what serves each image: its domain's expert, unless that is withdrawn
    teaches: list[bool]  # whether that expert takes note of it
    graded: list[bool]  # whether that takes a backward pass

    @property
    def groups(self) -> list[list[int]]:
        """Rows that pass together: those that take a backward pass, then the rest."""
        groups = ([row for row, graded in enumerate(self.graded) if graded == wanted] for wanted in (True, False))
        return [rows for rows in groups if rows]

    @property
    def routes(self) -> list[Route]:
        routes = zip(self.routing.novel, self.routing.ids, self.ids, strict=True)
        return [Route(served, novel or routed != served, routed) for novel, routed, served in routes]


@dataclass(frozen=True)
class Step:
    outputs: Batch
    routes: list[Route]
    bank: Bank
    outlines: Tensor | None = None
    on_host: Tensor | None = None  # the logits, if they have been fetched


#: Turns a batch's logits and outlines into a better guess at its classes, to learn by.
InContext = Callable[[Tensor, Tensor], Tensor]


class Pass(NamedTuple):
    rows: list[int]
    lesson: Lesson
    outputs: Batch


class Engine:
    def __init__(self, task: Task, targets: Targets, settings: Settings) -> None:
        self.task, self.network, self.targets, self.settings = task, task.network, targets, settings
        self.learner, self.head = _learner(task, targets, settings), Recentring(task.network, task.probabilities)
        self.many_classes = self.network.outputs > depth.FEW_CLASSES
        self.whole, self.glance = describers(self.network, targets)
        self.describer = self.glance if ROUTERS[settings.router].glances else self.whole
        self.point_width = 1 + self.describer.width
        # An equaliser acts before the router's point, and so may norms that the user chose.
        acts_early = settings.equaliser or settings.target_modules or settings.router_module
        self.route_point = None if acts_early else self.describer.point

    def under(self, settings: Settings) -> Engine:
        return Engine(self.task, self.targets, settings)

    def step(
        self, calibration: Calibration, bank: Bank, inputs: Batch, learn: bool, in_context: InContext | None = None
    ) -> Step:
        """An image takes one forward pass, or two if it is compared with the base model's.

        Padding reaches every feature of a deep layer, so the images of a padded batch teach in passes of their own.
        """
        frames = self.frames(calibration, inputs)
        plan, passes = self._predict(calibration, bank, frames, learn and not frames.padded)
        outputs = _in_order(passes)
        if learn and (withdrawn := self._overflowed(bank, plan, outputs["logits"])):
            return self.step(calibration, Bank(bank.domains, {**bank.experts, **withdrawn}), inputs, learn, in_context)
        logits = finite(outputs["logits"])
        if learn and frames.padded:
            bank = functools.reduce(functools.partial(self._study, calibration), self.task.alone(inputs), bank)
        elif learn:
            with full_precision(logits):
                beliefs = in_context(logits, frames.outlines) if in_context else logits
            bank = self._learn(plan, frames, passes, logits, beliefs)
        return Step(outputs, plan.routes, bank, frames.outlines)

    def _study(self, calibration: Calibration, bank: Bank, inputs: Batch) -> Bank:
        """Learn from images whose answers nobody needs. With no expert to teach, that takes no pass."""
        frames = self.frames(calibration, inputs)
        plan = self.plan(calibration, bank, frames, self.describer(frames.inputs), learn=True)
        if not plan.experts.keys() & set(plan.routing.ids):
            return Bank.after(plan.routing.domains, plan.routing.merges, plan.experts, self.learner)
        passes = self._passes(plan, frames)
        logits = _in_order(passes)["logits"]
        if withdrawn := self._overflowed(bank, plan, logits):
            return self._study(calibration, Bank(bank.domains, {**bank.experts, **withdrawn}), inputs)
        return self._learn(plan, frames, passes, finite(logits), logits)

    def frames(self, calibration: Calibration, inputs: Batch) -> Frames:
        return Frames.of(inputs, self.exposure(calibration), calibration.pictures)

    def exposure(self, calibration: Calibration) -> Exposure | None:
        return calibration.exposure if self.settings.exposure else None

    # Routing and predicting

    def _predict(self, calibration: Calibration, bank: Bank, frames: Frames, learn: bool) -> tuple[Plan, list[Pass]]:
        """One pass, routed as early as it can be. If only some images need a gradient, it starts again as two."""
        taps, plans, attached, point = Taps(), list[Plan](), list[Lesson](), self.route_point
        if point is None or frames.padded:
            descriptors = torch.cat([self.describer(inputs) for inputs in self.task.alone(frames.inputs)])
            plan = self.plan(calibration, bank, frames, descriptors, learn)
            return plan, self._passes(plan, frames)

        def route(hidden: Tensor) -> None:
            if not plans:  # a model may call a module twice
                descriptors = self.describer.describe(frames.pixels, hidden)
                plans.append(self.plan(calibration, bank, frames, descriptors, learn))
                if len(plans[0].groups) > 1:
                    raise Stop
                with torch.set_grad_enabled(plans[0].graded[0]):
                    attached.append(self.attach(taps, plans[0], plans[0].groups[0]))

        with torch.set_grad_enabled(learn), contextlib.suppress(Stop):
            point.tap(taps, route)
            with taps:
                outputs = self.task.run(frames.inputs)
        # Taps refer to themselves through `route`. Left to the cycle collector, they would hold tensors.
        del taps.before[point.module][0]
        if not plans:
            raise self.network.never_calls(point)
        (plan,) = plans
        return plan, [Pass(plan.groups[0], attached[0], outputs)] if attached else self._passes(plan, frames)

    def _passes(self, plan: Plan, frames: Frames) -> list[Pass]:
        return [self._run(plan, frames, rows, gradient=plan.graded[rows[0]]) for rows in plan.groups]

    def _run(self, plan: Plan, frames: Frames, rows: list[int], gradient: bool = False) -> Pass:
        taps = Taps()
        with torch.set_grad_enabled(gradient):
            lesson = self.attach(taps, plan, rows)
            with taps:
                return Pass(rows, lesson, self.task.run(self.shown(plan, frames, rows)))

    def plan(self, calibration: Calibration, bank: Bank, frames: Frames, descriptors: Tensor, learn: bool) -> Plan:
        views = Views(descriptors, frames.outlines, frames.empty, frames.cut_short, frames.lifted)
        with full_precision(frames.pixels):
            routing = self.router(calibration).route(bank.domains, views, learn=learn, pinned=bank.pinned)
        experts = bank.serving(routing, self.learner)
        if learn and ROUTERS[self.settings.router].counts_scenes:
            present = {i for i in routing.ids if i in routing.domains.ids[1:] and not experts[i].pinned}
            experts |= {i: self._gauged(calibration, routing.domains, i, experts[i]) for i in present}
        ids = [SOURCE if i in experts and experts[i].standing.fault else i for i in routing.ids]
        teaches = [
            learn and news >= self.task.teaches and expert_id in experts and not experts[expert_id].pinned
            for expert_id, news in zip(ids, routing.news, strict=True)
        ]
        graded, taught = [False] * len(ids), Counter[int]()
        for row, i in enumerate(ids):
            if learn and i in experts and not experts[i].pinned and self.learner.takes_gradients(expert := experts[i]):
                lesson, taught[i] = expert.images + taught[i], taught[i] + teaches[row]
                course, graded[row] = expert.course.spending(lesson if teaches[row] else None, self.settings)
                experts[i] = replace(expert, course=course)
        return Plan(calibration, routing, experts, ids, teaches, graded)

    def router(self, calibration: Calibration) -> Router:
        kind = ROUTERS[self.settings.router]
        space = calibration.space if kind.glances else SourceSpace.around(calibration.centre)
        return kind(space, self.settings, None if self.task.dense else calibration.score)

    def _gauged(self, calibration: Calibration, domains: Domains, expert_id: int, expert: Expert) -> Expert:
        """The expert, as deep as its domain calls for."""
        separations = domains.shift(expert_id) / self.settings.separation
        risky = self.many_classes and depth.would_erase_content(expert, separations, domains.lifted(expert_id))
        # A detector is as sure of its best box in fog as in sunshine.
        copes = self.learner.exact and not self.network.findings.form.boxes and depth.copes(expert, calibration.score)
        return replace(expert, shallow=risky or copes)

    # Applying experts

    def shown(self, plan: Plan, frames: Frames, rows: list[int]) -> Batch:
        """The model's inputs for these rows."""
        inputs = frames.inputs if len(rows) == len(plan.ids) else rows_of(frames.inputs, rows)
        wanted = (self.filter_of(plan.calibration, plan.experts.get(plan.ids[row])) for row in rows)
        if not (filters := {place: own for place, own in enumerate(wanted) if own}):
            return inputs
        pixels = filtered(inputs, filters)
        return {**inputs, "pixel_values": self.network.laid_out(pixels) if len(filters) == len(rows) else pixels}

    def filter_of(self, calibration: Calibration, expert: Expert | None) -> ImageFilter | None:
        return None if expert is None or expert.spectrum is None else ImageFilter(expert.spectrum, calibration.exposure)

    def attach(self, taps: Taps, plan: Plan, rows: list[int]) -> Lesson:
        """Make a pass over these rows apply their experts."""
        ids, teaches = [plan.ids[row] for row in rows], [plan.teaches[row] for row in rows]
        lesson = self.learner.attach(taps, plan.calibration.source, plan.experts, ids, teaches)
        clean = plan.calibration.head
        if clean is None or not self.recentres or not plan.experts.keys() & set(ids):
            return lesson
        none, biases = Offset(torch.zeros_like(clean)), {i: self.bias(plan.experts.get(i)) for i in set(ids)}
        read = self.head.attach(taps, torch.stack([biases[i] for i in ids]).to(self.network.device))

        def recentred(now: Mapping[int, Expert], logits: Tensor, beliefs: Tensor) -> dict[int, Expert]:
            learnt, pupils = lesson(now, logits, beliefs), pupils_of(ids, teaches)
            readings = read(logits) - clean if learnt else clean
            for i, expert in learnt.items():
                if expert.offset or not plan.experts[i].offset:  # or the deltas behind these readings were rolled back
                    learnt[i] = replace(expert, offset=(expert.offset or none).after(readings[pupils[i]]))
            return learnt

        return recentred

    @property
    def recentres(self) -> bool:
        return self.settings.recentre and self.network.head.has_slopes

    def bias(self, expert: Expert | None) -> Tensor:
        """What is taken from the head's input."""
        if expert is None or expert.offset is None or (expert.shallow and self.many_classes):
            return torch.zeros(self.head.shape[1])
        with full_precision(expert.offset.mean):
            return expert.offset.bias()

    def fold(self, calibration: Calibration, expert: Expert) -> list[Edit]:
        """What an expert changes in the base model."""
        centred = self.head.fold(self.bias(expert)) if expert.offset and self.recentres else []
        return self.learner.fold(calibration.source, expert) + centred

    # Learning

    def _overflowed(self, bank: Bank, plan: Plan, logits: Tensor) -> dict[int, Expert]:
        """Experts to withdraw at once. If the pixels are at fault, the base model then fails on them too."""
        failed = {plan.ids[row] for row in non_finite_rows(logits)} & (bank.experts.keys() - bank.pinned)
        return {i: replace(bank.get(i), standing=Standing(fault="overflowed")) for i in failed if self.settings.guard}

    def _learn(self, plan: Plan, frames: Frames, passes: list[Pass], logits: Tensor, beliefs: Tensor) -> Bank:
        experts, digests = dict(plan.experts), self.task.digest(logits)
        standings = self._judge(plan, frames, digests) if self.settings.guard else {}
        with full_precision(logits), torch.enable_grad():
            for rows, lesson, outputs in passes:
                # If the first pass made an expert go back, the second was of deltas that are now gone.
                gone = {i for i, e in experts.items() if e.course.measured == 0 < plan.experts[i].course.measured}
                taught = lesson(experts, outputs["logits"], beliefs[rows] if len(passes) > 1 else beliefs)
                experts |= {i: expert for i, expert in taught.items() if i not in gone}
        for i, rows in pupils_of(plan.ids, plan.teaches).items():
            seen = plan.experts[i].images if experts[i].score else 0
            score = track(torch.tensor(experts[i].score or 0.0), seen, digests[rows, SCORE], depth.SCORE_MOMENTUM)
            experts[i] = replace(experts[i], score=float(score))
            if experts[i].images > (learnt := plan.experts[i].images):
                experts[i] = replace(experts[i], marks=lessons.after(experts[i].marks, learnt, frames.outlines[rows]))
                if self.settings.equaliser and (clean := plan.calibration.spectrum) is not None:
                    offsets = image_filter.measured(frames.pixels[rows]) - clean
                    spectrum = image_filter.following(
                        experts[i].spectrum, learnt, offsets, self.settings.router_momentum
                    )
                    experts[i] = replace(experts[i], spectrum=spectrum)
        experts |= {i: experts[i].judged(standing, self.learner) for i, standing in standings.items()}
        routing = plan.routing if self.task.dense else plan.routing.scored(digests[:, SCORE].tolist())
        return Bank.after(routing.domains, routing.merges, experts, self.learner)

    def _judge(self, plan: Plan, frames: Frames, digests: Tensor) -> dict[int, Standing]:
        """Each expert's standing, once some of its frames have also gone through whichever did not serve them."""
        routed, usual = plan.routing.ids, plan.calibration.answer
        domains = pupils_of(routed, [i in plan.experts and not plan.experts[i].pinned for i in routed])
        due = {i: [rows[n] for n in self._due(plan.experts[i], len(rows), usual)] for i, rows in domains.items()}
        own, base = digests.clone(), digests.clone()
        if heard := [row for rows in due.values() for row in rows]:
            others = [SOURCE if served else i for i, served in zip(routed, plan.ids, strict=True)]
            second = self._run(replace(plan, ids=others, teaches=[False] * len(others)), frames, heard).outputs
            for row, other in zip(heard, self.task.digest(second["logits"]).nan_to_num(0, 0, 0), strict=True):
                (own if others[row] else base)[row] = other
        hearings = hearings_of(own, base, [news >= self.task.teaches for news in plan.routing.news])
        return {
            i: plan.experts[i].standing.after(digests[rows, ANSWER], hearings[due[i]], usual)
            for i, rows in domains.items()
        }

    def _due(self, expert: Expert, frames: int, usual: int | None) -> list[int]:
        pace = expert.course.pace(self.settings) if self.learner.takes_gradients(expert) else 0
        return expert.standing.due(frames, usual, 1 if self.learner.exact else pace)  # statistics move with every scene

    def own_calibration(self) -> Calibration | None:
        """What the model itself knows of its source, if that is enough for these settings."""
        descriptor = self.whole.source_descriptor() if self.targets.statistics and self.glance is self.whole else None
        if descriptor is None or ROUTERS[self.settings.router].needs_spread:
            return None
        return Calibration(0, SourceSpace.around(descriptor), descriptor, {})


def _learner(task: Task, targets: Targets, settings: Settings) -> Learner:
    network = task.network
    if targets.statistics:
        return BatchNormLearner(targets.norms, network.outputs if task.one_class else None, settings)
    alignment: Alignment = Answers(network.outputs)
    if task.dense and targets.norms:
        alignment = WithinImages([norm.outlet for norm in targets.norms.values()])
    elif network.head.points:
        alignment = AcrossImages(network)
    return GradientLearner(network, targets, alignment, task.one_class, settings)


def _in_order(passes: list[Pass]) -> Batch:
    """The passes' outputs as the batch's, detached."""
    if len(passes) == 1:
        return {name: tensor.detach() for name, tensor in passes[0].outputs.items()}
    order = torch.tensor([row for own in passes for row in own.rows]).argsort()
    return {name: torch.cat([own.outputs[name].detach() for own in passes])[order] for name in passes[0].outputs}

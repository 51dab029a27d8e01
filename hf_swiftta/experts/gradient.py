"""Experts that learn by gradient: LayerNorm deltas and prompts, behind an equaliser if the model takes one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from ..config import Settings
from ..hooks import Taps
from ..models.edits import Edit
from ..models.network import Network
from ..models.targets import Targets
from ..objective import QUIET_RANK, Target, class_direction, disagreement, entropy, fit_class_term, shifted
from ..statistics import track
from . import matching
from .alignment import Alignment, AtEveryBlock
from .course import Course, allowance
from .depth import FEW_CLASSES
from .equaliser import PRIOR_SCENES, Equaliser
from .layer_norm import LayerNormDeltas
from .learner import Expert, Learner, Lesson, Shapes, Tensors, pupils_of
from .optimizer import OPTIMIZERS, Progress, step_size
from .prompts import Prompts

FEEDBACK_WEIGHT = 0.1  # of the cross-entropy to what CFA believes
LOSS_SCALE = 256  # keeps fp16 gradients from underflowing; a power of two, so fp32 is not affected
COPY_DTYPE = torch.bfloat16  # of the guard's copy, which need not be exact and would swell the resume file
_NONE_PENDING = {"pending_images": torch.tensor(0), "pending_passes": torch.tensor(0)}
_RANKS = {"target": 0, "class_free": QUIET_RANK, "blocks": 0}


class GradientLearner(Learner):
    """With neither deltas nor prompts it takes no gradient, and only tunes its equaliser and measures its gap."""

    def __init__(
        self, network: Network, targets: Targets, alignment: Alignment, one_class: bool, settings: Settings
    ) -> None:
        self.network, self.norms, self.settings = network, targets.norms, settings
        self.has_classes = one_class and network.head.has_slopes
        # By the name of their statistics in the source. Calibration measures all.
        self.alignments = {"target": alignment}
        if network.block_outputs and not network.findings.form.dense:
            self.alignments["blocks"] = AtEveryBlock(network.block_outputs)
        self.aligned = "blocks" if settings.align_blocks else "target"
        self.alignment = self.alignments[self.aligned]
        self.route_point = network.route_point(network.norms[targets.route]) if targets.route else None
        self.token_width = self.route_point.channels if self.route_point else 0
        self.parts: dict[str, LayerNormDeltas | Prompts] = {}
        self.matching = None
        if settings.layer_norms and self.norms:
            self.parts["layer_norms"] = deltas = LayerNormDeltas(self.norms, settings.delta_units)
            self.matching = None if allowance(settings) else matching.Matching(network, deltas)
        if settings.prompts:
            self.parts["prompts"] = Prompts(network.prompted_blocks, settings.prompts, self.token_width)
        # Calibration measures its source whether or not it is on.
        self.equaliser = Equaliser(network.patch_projection) if network.patch_projection else None
        self.filter = self.equaliser if settings.equaliser else None
        self.zeros = {name: torch.zeros_like(tensor) for name, tensor in self.new_expert(None).tensors.items()}

    # Calibration

    def survey(self, taps: Taps, images: int) -> Callable[[Tensor], Tensors]:
        norms, tokens = matching.watch(self.network, list(self.norms.values()), taps, images), list[Tensor]()
        if route := self.route_point:
            route.tap(taps, lambda hidden: tokens.append(self.network.patches(route.tokens(hidden, images)).float()))
        moments = {name: alignment.watch(taps, images) for name, alignment in self.alignments.items()}
        profiles = self.equaliser.survey(taps) if self.equaliser else None

        def measure(logits: Tensor) -> Tensors:
            measured = {name: read(logits) for name, read in moments.items()}
            none = logits.new_zeros(images, 0, dtype=torch.float32)
            measured["norm_moments"] = norms()
            measured["token_mean"] = tokens[0].mean(1) if tokens else none
            measured["token_variance"] = tokens[0].var(1, correction=0) if tokens else none
            if self.has_classes:
                measured["class_direction"] = class_direction(logits, self.network.prototypes())
            return measured | ({"profile": profiles()} if profiles else {})

        return measure

    def fit(self, measurements: Tensors) -> Tensors:
        source = {
            "norm_deviation": measurements["norm_moments"][:, 1].square().mean(0).sqrt(),
            "norm_levels": matching.levels(measurements["norm_moments"]).mean(0),
            "token_mean": measurements["token_mean"].mean(0),
            "token_deviation": measurements["token_variance"].mean(0).sqrt(),
        }
        if self.equaliser:
            source["profile"] = measurements["profile"].mean(0)
        moments = {name: measurements[name] for name in self.alignments}
        if "class_direction" in measurements:
            source["class_term"] = fit_class_term(moments["target"][:, 0], measurements["class_direction"])
            moments["class_free"] = shifted(moments["target"], source["class_term"] * measurements["class_direction"])
        for prefix, values in moments.items():
            target = Target.fit(values, self._widths(prefix), _RANKS[prefix])
            source |= {f"{prefix}.{name}": tensor for name, tensor in vars(target).items()}
        return source

    def _widths(self, prefix: str) -> list[int]:
        return self.alignments.get(prefix, self.alignments["target"]).widths

    def source_shapes(self) -> Shapes:
        shapes: Shapes = {
            "norm_deviation": (sum(self.layout().values()),),
            "norm_levels": (2, sum(self.layout().values())),
            "token_mean": (self.token_width,),
            "token_deviation": (self.token_width,),
            **({"class_term": ()} if self.has_classes else {}),
            **({"profile": tuple(self.equaliser.initial().shape)} if self.equaliser else {}),
        }
        for prefix in (*self.alignments, *["class_free"] * self.has_classes):
            own = Target.shapes(sum(self._widths(prefix)), _RANKS[prefix])
            shapes |= {f"{prefix}.{name}": shape for name, shape in own.items()}
        return shapes

    # Experts

    def layout(self) -> dict[str, int]:
        return {key: norm.width for key, norm in self.norms.items()}

    def new_expert(self, parent: Expert | None) -> Expert:
        deltas = {name: parent.tensors[name] if parent else part.initial() for name, part in self.parts.items()}
        resume = {
            **_NONE_PENDING,
            "optimizer_steps": torch.tensor(0),
            "tracked_images": torch.tensor(0),
            "moments": torch.zeros(2, sum(self.alignment.widths)),
        }
        for name, delta in deltas.items():
            resume[f"{name}.best"] = delta.to(COPY_DTYPE)
            resume[f"{name}.pending"] = torch.zeros_like(delta)
            resume[f"{name}.{self.settings.optimizer}"] = torch.zeros(
                OPTIMIZERS[self.settings.optimizer][1], *delta.shape
            )
        if self.filter:
            deltas["equaliser"] = parent.tensors["equaliser"] if parent else self.filter.initial()
        return Expert(deltas, resume)

    def accepts(self, expert: Expert) -> bool:
        counts = [tensor for tensor in expert.resume.values() if not tensor.is_floating_point()]
        variances = [tensor[1] for name, tensor in expert.resume.items() if name.endswith(".adam")]
        return all((tensor >= 0).all() for tensor in counts + variances)

    def blend(self, kept: Expert, gone: Expert, share: float) -> Expert:
        tensors = {name: tensor.lerp(gone.tensors[name], share) for name, tensor in kept.tensors.items()}
        # It now serves both domains, so it starts afresh on what neither has learnt.
        course = Course(rollbacks=kept.course.rollbacks)
        return replace(kept, tensors=tensors, resume=self.new_expert(Expert(tensors, {})).resume, course=course)

    def takes_gradients(self, expert: Expert) -> bool:
        return bool(self.parts) and not expert.shallow

    def fold(self, source: Tensors, expert: Expert) -> list[Edit]:
        edits = [edit for name, part in self.parts.items() for edit in part.fold(source, expert.tensors[name])]
        if self.filter:
            edits += self.filter.fold(source["profile"], expert.tensors["equaliser"])
        return edits

    # The pass

    def terms(self, source: Tensors, experts: Sequence[Expert | None]) -> Tensors:
        unadapted = torch.tensor([expert is None for expert in experts]).to(self.network.device)
        return {**self._terms(source, self._stacked(experts)), "unadapted": unadapted}

    def _stacked(self, experts: Sequence[Expert | None]) -> Tensors:
        """One row an image. So a batch of many domains is one pass, and each image gets its own gradient."""
        rows = [self.zeros if expert is None else expert.tensors for expert in experts]
        return {name: torch.stack([row[name] for row in rows]).to(self.network.device) for name in self.zeros}

    def _terms(self, source: Tensors, stacked: Tensors) -> Tensors:
        terms = {
            key: term for name, part in self.parts.items() for key, term in part.terms(source, stacked[name]).items()
        }
        return terms | (self.filter.terms(source["profile"], stacked["equaliser"]) if self.filter else {})

    def apply(self, taps: Taps, terms: Tensors) -> Callable[[], Tensor] | None:
        for part in self.parts.values():
            part.apply(taps, terms)
        self.network.speed_up(taps)
        return self.filter.apply(taps, terms) if self.filter else None

    def attach(
        self, taps: Taps, source: Tensors, experts: Mapping[int, Expert], ids: Sequence[int], teaches: Sequence[bool]
    ) -> Lesson:
        adapted = [expert_id in experts for expert_id in ids]
        if not any(adapted):
            return lambda *_: {}
        pupils, learning = pupils_of(ids, teaches), torch.is_grad_enabled()
        stacked = self._stacked([experts.get(expert_id) for expert_id in ids])
        deltas = {name: stacked[name].requires_grad_(learning) for name in self.parts}
        masked = {} if all(adapted) else {"unadapted": ~torch.tensor(adapted).to(self.network.device)}
        profiles = self.apply(taps, {**self._terms(source, stacked), **masked})
        taps.checkpointing = self.settings.checkpointing

        # Deltas that a gradient has taught are better than matching would make them.
        matched = {i: rows for i, rows in pupils.items() if not (experts[i].shallow or experts[i].course.measured)}
        matches = self.matching if matched and "norm_levels" in source else None
        young = matches and any(experts[i].images < matching.FIRST_IMAGES for i in matched)
        every = 1 if young else self.alignment.watch_every
        if not learning and all(experts[i].images % every + len(rows) < every for i, rows in pupils.items()):
            return lambda now, *_: {i: replace(now[i], images=now[i].images + len(rows)) for i, rows in pupils.items()}
        moments = self.alignment.watch(taps, len(ids))
        wanted = matches.watch(taps, source, len(ids)) if matches else None

        def lesson(now: Mapping[int, Expert], logits: Tensor, beliefs: Tensor) -> dict[int, Expert]:
            tuned = self._tune(source, now, pupils, profiles().cpu() - source["profile"]) if profiles else now
            if wanted:
                tuned = {**tuned, **self._follow("layer_norms", tuned, matched, wanted())}
            return self._learn(source, tuned, pupils, deltas if learning else {}, moments(logits), logits, beliefs)

        return lesson

    def _tune(
        self, source: Tensors, experts: Mapping[int, Expert], pupils: Mapping[int, list[int]], offsets: Tensor
    ) -> dict[int, Expert]:
        """The pupils, with equalisers that follow their domains as the router does. Settled ones do too.

        Among few classes the deltas can learn a drawing's style, and a filter towards photos only gets in their way.
        """
        if self.equaliser and self.network.outputs <= FEW_CLASSES:
            offsets = offsets * ~self.equaliser.drawn(source["profile"], offsets)[:, None]
        return self._follow("equaliser", experts, pupils, offsets)

    def _follow(
        self, name: str, experts: Mapping[int, Expert], pupils: Mapping[int, list[int]], values: Tensor
    ) -> dict[int, Expert]:
        """The pupils, of whose tensors one is the running mean of these images' values."""
        followed = {}
        for expert_id, rows in pupils.items():
            expert = experts[expert_id]
            mean = track(
                expert.tensors[name], expert.images + PRIOR_SCENES, values[rows], self.settings.router_momentum
            )
            followed[expert_id] = replace(expert, tensors={**expert.tensors, name: mean})
        return followed

    def _learn(
        self,
        source: Tensors,
        experts: Mapping[int, Expert],
        pupils: Mapping[int, list[int]],
        deltas: Tensors,
        moments: Tensor,
        logits: Tensor,
        beliefs: Tensor,
    ) -> dict[int, Expert]:
        """With no `deltas` there is no backward pass, and only the gap is measured."""
        settings = self.settings
        targets = {expert_id: self._target(source, experts[expert_id]) for expert_id in pupils}
        if settings.class_term:
            prototypes = self.network.prototypes()
            doubted = [row for i, rows in pupils.items() if not self._believed(experts[i]) for row in rows]
            direction = class_direction(beliefs, prototypes)
            direction[doubted] -= class_direction(logits[doubted], prototypes)
            moments = shifted(moments, float(source["class_term"]) * direction)

        values, running = moments.detach().cpu(), {}
        for expert_id, rows in pupils.items():
            state = experts[expert_id].resume
            count = int(state["tracked_images"])
            running[expert_id] = track(state["moments"], count, values[rows], settings.statistics_momentum)

        gradients = {}
        if deltas:
            slopes = torch.zeros_like(values)
            for expert_id, rows in pupils.items():
                slopes[rows] = targets[expert_id].slope(running[expert_id])
            if settings.align_blocks:  # Eq. 6 in the features' own units, and an image's weight in Eq. 7
                slopes *= (1 - settings.statistics_momentum) * source["blocks.deviation"].square().sum()
            loss = settings.alignment_weight * (moments * slopes.to(moments.device)).sum()
            if settings.entropy_weight:
                loss = loss + settings.entropy_weight * entropy(logits).sum()
            if settings.cfa_feedback and settings.cfa != "off":
                loss = loss + FEEDBACK_WEIGHT * disagreement(logits, beliefs).sum()
            scaled = torch.autograd.grad(LOSS_SCALE * loss, list(deltas.values()))
            gradients = {name: gradient.cpu() / LOSS_SCALE for name, gradient in zip(deltas, scaled, strict=True)}

        learnt = {}
        for expert_id, rows in pupils.items():
            sums = {name: gradient[rows].sum(0) for name, gradient in gradients.items()}
            expert = self._accumulate(experts[expert_id], targets[expert_id], running[expert_id], sums, len(rows))
            # An overflow, as half precision can have, costs this lesson and no more.
            if all(tensor.sum().isfinite() for tensor in (*expert.tensors.values(), *expert.resume.values())):
                learnt[expert_id] = expert
        return learnt

    def _believed(self, expert: Expert) -> bool:
        """Whether the class term takes a frame's own prediction at its word, or only what CFA adds to that.

        Among few classes a shift soon makes one the favourite. A term that believed it would leave that bias
        in place, and learning would deepen it until every frame got one answer.
        """
        return self.network.outputs > FEW_CLASSES or bool(expert.offset and expert.offset.lopsided())

    def _target(self, source: Tensors, expert: Expert) -> Target:
        prefix = "class_free" if self.settings.class_term and self._believed(expert) else self.aligned
        if f"{prefix}.mean" not in source:
            raise ValueError("This calibration is too old for align_blocks=True. Calibrate again, or set it to False.")
        return Target(*(source[f"{prefix}.{field.name}"] for field in fields(Target)))

    def _accumulate(self, expert: Expert, target: Target, running: Tensor, sums: Tensors, images: int) -> Expert:
        state = {**expert.resume, "moments": running}
        for name, more in {
            "pending_images": images,
            "tracked_images": images,
            "pending_passes": images * bool(sums),
        }.items():
            state[name] = state[name] + more
        for name, gradient in sums.items():
            state[f"{name}.pending"] = state[f"{name}.pending"] + gradient
        expert = replace(expert, resume=state, images=expert.images + images)
        if state["pending_images"] < self.settings.images_per_step:
            return expert
        gap = target.excess_gap(running, int(state["tracked_images"]), self.settings.statistics_momentum)
        return self._review(expert, gap)

    def _review(self, expert: Expert, gap: float) -> Expert:
        """Enough images have come in: take a step, or whatever else the expert's course calls for."""
        state, passes = dict(expert.resume), int(expert.resume["pending_passes"])
        expert = replace(expert, gap=gap, first_gap=gap if expert.first_gap is None else expert.first_gap)
        forward_only = not (self.parts and allowance(self.settings))  # a step is then only when the gap is noted
        if expert.shallow or forward_only:
            state |= {f"{name}.pending": self.zeros[name] for name in self.parts}
            return replace(expert, resume=state | _NONE_PENDING, steps=expert.steps + forward_only)
        course, action = expert.course.after(gap, int(state["pending_images"]), passes, self.settings)
        expert = replace(expert, course=course)
        if action == "go back to the copy":
            best = {name: state[f"{name}.best"].float() for name in self.parts}
            fresh = self.new_expert(Expert({**expert.tensors, **best}, {}))
            return replace(expert, tensors=fresh.tensors, resume=fresh.resume, offset=None)
        if action == "keep a copy":
            state |= {f"{name}.best": expert.tensors[name].to(COPY_DTYPE) for name in self.parts}
        if not passes:
            return replace(expert, resume=state | _NONE_PENDING)
        return self._step(replace(expert, resume=state), gap)

    def _step(self, expert: Expert, gap: float) -> Expert:
        state, optimizer = dict(expert.resume), self.settings.optimizer
        state["optimizer_steps"] = state["optimizer_steps"] + 1
        directions, descent = {}, 0.0
        for name in self.parts:
            # The mean, if all images gave one. From fewer it is as noisy as that, and so has less of the signal.
            gradient = state[f"{name}.pending"] / (state["pending_images"] * state["pending_passes"]).sqrt()
            directions[name], state[f"{name}.{optimizer}"] = OPTIMIZERS[optimizer][0](
                gradient, state[f"{name}.{optimizer}"], int(state["optimizer_steps"]), self.settings
            )
            descent += float((gradient * directions[name]).sum())
            state[f"{name}.pending"] = torch.zeros_like(gradient)
        pace = expert.course.pace(self.settings) or 1
        rate = step_size(self.settings, Progress(expert.course.age, gap, descent, pace, int(state["pending_images"])))
        state |= _NONE_PENDING
        tensors = {name: expert.tensors[name] - rate * directions[name] for name in self.parts}
        return replace(expert, tensors={**expert.tensors, **tensors}, resume=state, steps=expert.steps + 1)

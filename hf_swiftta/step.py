"""The step: correct, route and predict; then update. It only computes, and the server commits what it returns.

The host waits for the device twice: to learn which frames need their exposure corrected, and in `_fetch`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .corrections import class_shares
from .corrections.base import Correction, Update
from .devices import fetched
from .engine import Engine
from .forward import ExpertTable, Frames, Pass, Tables
from .media.scale import Screen
from .method import health, sketch
from .method.bank import Bank
from .method.expert import Expert
from .method.router import SOURCE, Novelty, Sample
from .numerics import finite, full_precision, peaks
from .outputs import Route
from .tasks.base import Batch
from .tasks.digest import ANSWER

LOSS_SCALE = 256  # keeps fp16 gradients from underflowing; a power of two, so fp32 is not affected


class Step(NamedTuple):
    outputs: Batch
    routes: list[Route]
    bank: Bank
    thumbnails: Tensor | None = None  # on the host, for CFA; and likewise a classifier's logits
    logits: Tensor | None = None


class Fetched(NamedTuple):
    """What the host is told of a batch, with one row an image."""

    routes: list[Route]
    overflowed: Tensor
    points: Tensor
    thumbnails: Tensor
    digests: Tensor
    paired: Tensor  # the digests of the paired predictions, where there are any
    logits: Tensor


def step(tables: Tables, bank: Bank, inputs: Batch, screen: Screen | None, learn: bool) -> Step:
    """One batch. No output depends on an update that is made from the same batch."""
    engine, table = tables.engine, tables.of(bank)
    if learn and bank.experts and "pixel_mask" in inputs:
        return _padded_step(tables, bank, inputs, screen)
    frames = table.preprocess(inputs)
    due = [c for c in table.corrections if learn and bank.is_due(c)]
    with torch.set_grad_enabled(any(correction.trainable for correction in due)):
        done = table.predict(frames, [correction.name for correction in due])
    sampled = bank.sampled_for_health(len(frames.empty)) if learn and engine.settings.guard else []
    seen = _fetch(table, bank, frames, done, screen, learn, sampled)
    if learn and engine.settings.guard and (withdrawn := bank.without_overflow(seen.routes, seen.overflowed)):
        return step(tables, withdrawn, inputs, None, learn)
    answer = _answer(bank, done, seen)
    if not learn:
        return answer

    with full_precision(done.routed.points):
        samples = map(Sample, seen.points, seen.thumbnails, seen.digests[:, ANSWER])
        routing = engine.router(tables.calibration).update(bank.domains, samples, bank.pinned)
        used = zip(seen.routes, routing.novelty, strict=True)
        rows = _rows_by_expert((route.expert_id if novelty else SOURCE for route, novelty in used), bank)
        experts = {**bank.experts, **_updated(tables, bank, due, done, rows, seen)}
        if engine.settings.guard:
            distinct = [novelty == Novelty.SCENE for novelty in routing.novelty]
            experts |= _watched(experts, bank, seen, sampled, distinct, tables.calibration.answer)
        return answer._replace(bank=bank.after(routing, experts, engine.calibrated(tables.calibration)))


def frozen_step(table: ExpertTable, bank: Bank, frames: Frames, done: Pass, screen: Screen) -> Step:
    """The end of a step that does not learn, for a caller that has compiled `table.predict`."""
    return _answer(bank, done, _fetch(table, bank, frames, done, screen, False, []))


def _padded_step(tables: Tables, bank: Bank, inputs: Batch, screen: Screen | None) -> Step:
    """Padding reaches every feature of a deep layer, so each image is learnt from in a pass of its own."""
    learnt, images = bank, tables.engine.task.alone(inputs)
    if screen:
        screen.check(screen.readings.cpu())
    for image in images:
        learnt = step(tables, learnt, image, None, learn=True).bank
    failed = {i: e for i, e in learnt.experts.items() if e.health.fault == "overflowed" and i in bank.experts}
    serving = replace(bank, experts={**bank.experts, **failed})
    return step(tables, serving, inputs, None, learn=False)._replace(bank=learnt)


def _fetch(
    table: ExpertTable, bank: Bank, frames: Frames, done: Pass, screen: Screen | None, learn: bool, sampled: list[int]
) -> Fetched:
    task, routed, logits = table.engine.task, done.routed, done.outputs["logits"].detach()
    nothing = logits.new_zeros(len(logits), 0)
    digests = task.digest(logits) if learn else nothing
    paired = digests.clone()
    if sampled:  # An expert's frame goes through the base model too, and a withdrawn expert's through that expert.
        others = _picked(routed.domains - routed.served, sampled)
        with torch.no_grad():
            second = table.predict_with(others, {name: _picked(own, sampled) for name, own in frames.inputs.items()})
        for row, digest in zip(sampled, task.digest(second["logits"]).nan_to_num(0, 0, 0), strict=True):
            paired[row] = digest
    overflowed = ~(peaks(logits).isfinite() & peaks(routed.points).isfinite())
    readings, domains, served, novel, *rest = fetched(
        *(screen.readings if screen else nothing, routed.domains, routed.served, routed.novel, overflowed),
        *(routed.points if learn else nothing, frames.thumbnails, digests, paired),
        logits if table.engine.settings.cfa != "off" else nothing,
    )
    if screen:
        screen.check(readings)
    ids, columns = bank.domains.ids, (served.long().tolist(), novel.bool().tolist(), domains.long().tolist())
    return Fetched([Route(ids[row], new, ids[domain]) for row, new, domain in zip(*columns, strict=True)], *rest)


def _answer(bank: Bank, done: Pass, seen: Fetched) -> Step:
    finite((1 - seen.overflowed).log()[:, None])
    outputs = {name: tensor.detach() for name, tensor in done.outputs.items()}
    return Step(outputs, seen.routes, bank, seen.thumbnails, seen.logits)


def _rows_by_expert(ids: Iterable[int], bank: Bank) -> dict[int, list[int]]:
    """Of the experts that may change."""
    rows = defaultdict(list)
    for row, expert_id in enumerate(ids):
        if expert_id != SOURCE and not bank.experts[expert_id].pinned:
            rows[expert_id].append(row)
    return rows


def _picked(tensor: Tensor, rows: list[int]) -> Tensor:
    """`tensor[rows]`, which would upload the list and wait for that."""
    return tensor if len(rows) == len(tensor) else torch.stack([tensor[row] for row in rows])


def _updated(
    tables: Tables, bank: Bank, due: list[Correction], done: Pass, rows: Mapping[int, list[int]], seen: Fetched
) -> dict[int, Expert]:
    """The experts that served something new, once each correction that was `due` has been updated with it."""
    if not rows:
        return {}
    experts = {
        i: _with_answers(bank.experts[i].on(tables.device), seen.digests[own, ANSWER]) for i, own in rows.items()
    }
    evenness = {i: _evenness(tables.engine, expert) for i, expert in experts.items()}
    answers, updates = seen.digests[:, ANSWER].long().tolist(), dict[tuple[int, Correction], Update]()
    with torch.enable_grad():
        for correction in due:
            measured = done.readers[correction.name](done.outputs["logits"])
            for i, own in rows.items():
                picked = {name: _picked(tensor, own) for name, tensor in measured.items()}
                earlier = bank.experts[i].updates.get(correction.name, 0)
                updates[i, correction] = Update(picked, {}, [answers[row] for row in own], earlier, evenness[i])
        gradients = _gradients(tables, bank, done, updates)

    with torch.no_grad():
        for (i, correction), update in updates.items():
            if correction.trainable and not gradients:
                continue
            sums = {key: _picked(gradients[correction.name, key], rows[i]).sum(0) for key in correction.trainable}
            state, source = tables.state_of(experts[i], correction), tables.sources[correction.name]
            new = correction.update(source, state, update._replace(gradients=sums))
            experts[i] = experts[i].with_state(correction.name, _if_finite(new, state), len(rows[i]))
        return {i: _counted(tables, expert, seen.thumbnails[rows[i]]) for i, expert in experts.items()}


def _with_answers(expert: Expert, answers: Tensor) -> Expert:
    return replace(expert, answers=torch.cat([expert.answers, answers])[-class_shares.ANSWERS :])


def _evenness(engine: Engine, expert: Expert) -> float:
    """A mask or a set of boxes holds many classes, so no one class fills such a stream."""
    task = engine.task
    return 1.0 if task.dense else class_shares.evenness(expert.answers, len(task.classes), engine.settings.class_shares)


def _gradients(
    tables: Tables, bank: Bank, done: Pass, updates: Mapping[tuple[int, Correction], Update]
) -> dict[tuple[str, str], Tensor]:
    """One backward pass gives each image's gradient for its own row of each trainable tensor."""
    leaves = {(c.name, key): done.rows[c.name][key] for _, c in updates for key in c.trainable}
    terms = (
        c.loss(tables.sources[c.name], tables.state_of(bank.experts[i], c), update)
        for (i, c), update in updates.items()
    )
    if not leaves or not (losses := [term for term in terms if term is not None]):
        return {}
    scaled = torch.autograd.grad(LOSS_SCALE * torch.stack(losses).sum(), list(leaves.values()))
    return {key: gradient / LOSS_SCALE for key, gradient in zip(leaves, scaled, strict=True)}


def _if_finite(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """An overflow, as half precision can have, costs this update and no more."""
    if new is old:
        return old
    sound = torch.stack([tensor.sum().float() for tensor in new.values()]).sum().isfinite()
    return {name: torch.where(sound, tensor, old[name]) for name, tensor in new.items()}


def _counted(tables: Tables, expert: Expert, thumbnails: Tensor) -> Expert:
    """The expert with these images on its record. Its alignment loss is noted once in `images_per_step`."""
    every, images = tables.engine.settings.images_per_step, expert.images + len(thumbnails)
    counts = {c: expert.updates.get(c.name, 0) for c in tables.corrections}
    slowing = [c.update_rate(count) == c.update_rate(2**53) for c, count in counts.items() if c.update_rate(2**53) < 1]
    marks = sketch.after(expert.sketch, expert.images, thumbnails)
    counted = replace(expert, images=images, sketch=marks, settled=bool(slowing) and all(slowing))
    if images // every == expert.images // every:
        return counted
    measures = ((c, c.first_gap if expert.gaps is None else c.gap, n) for c, n in reversed(counts.items()) if n)
    gaps = (measure(tables.sources[c.name], tables.state_of(expert, c), n) for c, measure, n in measures)
    return counted.stepped(next((gap for gap in gaps if gap is not None), None))


def _watched(
    experts: Mapping[int, Expert],
    bank: Bank,
    seen: Fetched,
    sampled: list[int],
    distinct: list[bool],
    usual: int | None,
) -> dict[int, Expert]:
    """The experts whose domains were met, with what the check for harm has now seen of them."""
    watched = {}
    for i, rows in _rows_by_expert((route.domain for route in seen.routes), bank).items():
        compared = [row for row in rows if distinct[row] and row in sampled]
        pairs = torch.stack([seen.digests[compared], seen.paired[compared]], dim=1)
        pairs = pairs.flip(1) if experts[i].health.fault else pairs
        now = experts[i].health.after(seen.digests[rows, ANSWER], sum(distinct[row] for row in rows), pairs, usual)
        watched[i] = (
            experts[i].restarted() if now.scenes >= health.REST and now.fault else replace(experts[i], health=now)
        )
    return watched

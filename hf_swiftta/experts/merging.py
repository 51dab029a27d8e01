"""Pooling two banks that were learnt from one calibration."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..routing.router import Draft, Router
from .bank import Bank
from .course import Course
from .learner import Expert, Learner


def pooled(own: Bank, other: Bank, router: Router, learner: Learner) -> tuple[Bank, dict[int, int]]:
    """`own` with what `other` has learnt, and the id that each of `other`'s experts has in it."""
    draft, experts = Draft(own.domains, router.settings.max_experts), dict(own.experts)
    ids = _partners(own, other, router)
    for their_id, theirs in other.experts.items():
        their_row = other.domains.ids.index(their_id)
        centroid, scenes = other.domains.centroids[their_row], other.domains.counts[their_row]
        if their_id not in ids:
            draft.next_id = max(draft.next_id, their_id)  # it keeps its id, unless that was ever used here
            ids[their_id] = draft.add(centroid, scenes)
            experts[ids[their_id]] = replace(theirs, merged=())
            continue
        row, ours = draft.ids.index(ids[their_id]), experts[ids[their_id]]
        share = _share(ours, theirs)
        experts[ids[their_id]] = _combined(ours, theirs, share, learner)
        draft.centroids[row] = draft.centroids[row].lerp(centroid, share)
        draft.counts[row] += round(scenes * theirs.news_to(ours) / max(theirs.images, 1))

    draft.fixed |= {expert_id for expert_id, expert in experts.items() if expert.pinned}
    while len(draft.ids) - 1 > draft.capacity:
        if not draft.merge_closest():
            raise ValueError(
                f"Together they have {len(draft.fixed) - 1} pinned experts, which leave too little room under "
                f"max_experts={draft.capacity}. Raise that, or unpin some."
            )
        gone, heir, _ = draft.merges[-1]
        ids = {their_id: heir if expert_id == gone else expert_id for their_id, expert_id in ids.items()}
    if not torch.equal(draft.centroids, own.domains.centroids):
        draft.remeasure()
    return Bank.after(draft.finish(), draft.merges, experts, learner), {i: ids[i] for i in other.experts}


def _partners(own: Bank, other: Bank, router: Router) -> dict[int, int]:
    """For each of `other`'s experts whose domain `own` knows, the expert that it joins.

    Pairs are made nearest first, and no expert is in two: what one site has told apart stays apart.
    """
    candidates = []
    for row, (own_id, ours) in enumerate(own.experts.items(), start=1):
        for their_row, (their_id, theirs) in enumerate(other.experts.items(), start=1):
            ends = own.domains.centroids[row], other.domains.centroids[their_row]
            known, outgrown = (a.images > 0 and not a.news_to(b) for a, b in ((theirs, ours), (ours, theirs)))
            if ours.pinned and theirs.pinned and not _alike(ours, theirs):
                continue
            scenes = own.domains.counts[row], other.domains.counts[their_row]
            if known or outgrown or router.same_domain(*ends, *scenes):
                distance = float((ends[0] - ends[1]).square().sum())
                candidates.append((not (known or outgrown), distance, their_id, own_id, known and not theirs.pinned))
    partners: dict[int, int] = {}
    for *_, their_id, own_id, adds_nothing in sorted(candidates):
        if their_id not in partners and (adds_nothing or own_id not in partners.values()):
            partners[their_id] = own_id
    return partners


def _alike(first: Expert, second: Expert) -> bool:
    pairs = [(first.spectrum, second.spectrum), *((own, second.tensors[name]) for name, own in first.tensors.items())]
    return all(a is b if a is None or b is None else torch.equal(a, b) for a, b in pairs)


def _share(ours: Expert, theirs: Expert) -> float:
    """Of `theirs` in the result. Both started from what they inherited, so only what each has added weighs."""
    rank = [(expert.pinned, not expert.standing.fault) for expert in (ours, theirs)]
    if rank[0] != rank[1]:
        return float(rank[1] > rank[0])
    own_news, their_news = ours.news_to(theirs), theirs.news_to(ours)
    return 0.0 if ours.pinned else their_news / max(own_news + their_news, 1)


def _combined(ours: Expert, theirs: Expert, share: float, learner: Learner) -> Expert:
    combined = ours.joined(theirs, share, learner)
    if not 0 < share < 1:
        return combined
    # Its domain is no wider than before, so it does not start again at its first step size.
    first, second = ours.course, theirs.course
    course = Course(
        age=max(first.age, second.age),
        settled=first.settled and second.settled,
        rollbacks=max(first.rollbacks, second.rollbacks),
    )
    return replace(combined, course=course)

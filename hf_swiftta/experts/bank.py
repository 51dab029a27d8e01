"""The bank: every expert, with what the router knows of its domain. A change makes a new bank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..routing.router import Domains, Merge, Routing
from .learner import MAX_NAME, Expert, Learner

MERGES_KEPT = 256  # an expert remembers this many ids that were merged into it


def checked_name(what: str, name: str, most: int = MAX_NAME) -> str:
    """A caller's text, if a bank can store it."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, got {name!r}.")
    if len(name) > most or name.encode(errors="replace").decode() != name:
        raise ValueError(f"{what} must be valid Unicode of at most {most} characters, got {name!r:.80}.")
    return str(name)


@dataclass(frozen=True)
class ExpertSummary:
    """A read-only view of one expert.

    Attributes:
        id: As in `expert_ids`. Never reused.
        name: The caller's, if any.
        images: How many it has learnt from. Frames that show nothing new are not among them.
        steps: How many updates it has made.
        first_gap: How far its features were from the source's at its first step. 0 is as close as clean images.
        gap: The same, now.
        settled: Whether it has little left to win, and so costs no backward pass until its gap grows.
        rollbacks: How often the guard has put it back to an earlier state.
        pinned: Whether it is kept as it is.
        merged: The ids of experts that were merged into it (the latest 256).
        withdrawn: Whether it was found to do harm, so that the base model serves its domain.
        alarm: Why it was withdrawn, or that its domain gets one answer whatever it shows.
    """

    id: int
    name: str | None
    images: int
    steps: int
    first_gap: float | None
    gap: float | None
    settled: bool
    rollbacks: int
    pinned: bool
    merged: tuple[int, ...]
    withdrawn: bool = False
    alarm: str | None = None


@dataclass(frozen=True)
class Bank:
    domains: Domains
    experts: Mapping[int, Expert]

    @classmethod
    def empty(cls, point_width: int, next_id: int = 1) -> Bank:
        return cls(Domains.empty(point_width, next_id), {})

    def emptied(self) -> Bank:
        return self.empty(self.domains.centroids.shape[1], self.domains.next_id)

    @property
    def pinned(self) -> list[int]:
        return [expert_id for expert_id, expert in self.experts.items() if expert.pinned]

    def summaries(self, labels: Mapping[int, str]) -> tuple[ExpertSummary, ...]:
        return tuple(
            ExpertSummary(
                expert_id,
                e.name,
                e.images,
                e.steps,
                e.first_gap,
                e.gap,
                e.course.settled,
                e.course.rollbacks,
                e.pinned,
                e.merged,
                e.standing.fault is not None,
                e.standing.alarm(labels),
            )
            for expert_id, e in self.experts.items()
        )

    def get(self, expert_id: int) -> Expert:
        if not isinstance(expert_id, int) or isinstance(expert_id, bool):
            raise TypeError(f"An expert's id is an int, got {expert_id!r}.")
        if expert_id in self.experts:
            return self.experts[expert_id]
        for heir, expert in self.experts.items():
            if expert_id in expert.merged:
                raise ValueError(f"Expert {expert_id} was merged into expert {heir}.")
        raise ValueError(f"There is no expert {expert_id}. The bank holds {list(self.experts) or 'none'}.")

    def with_expert(self, expert_id: int, expert: Expert) -> Bank:
        return Bank(self.domains, {**self.experts, expert_id: expert})

    def without(self, expert_id: int) -> Bank:
        self.get(expert_id)
        return Bank(self.domains.without(expert_id), {i: e for i, e in self.experts.items() if i != expert_id})

    def serving(self, routing: Routing, learner: Learner) -> dict[int, Expert]:
        """The experts that serve a batch: the bank's, and those that the batch founded."""
        experts = dict(self.experts)
        for spawn in routing.spawns:
            parent = experts.get(spawn.parent)
            parent = None if parent and parent.standing.fault else parent
            experts[spawn.id] = replace(learner.new_expert(parent), offset=parent.offset if parent else None)
        return experts

    @classmethod
    def after(cls, domains: Domains, merges: Sequence[Merge], experts: Mapping[int, Expert], learner: Learner) -> Bank:
        """The bank that a change leaves: its experts as they now are, with its merges made."""
        experts = dict(experts)
        for merge in merges:
            kept, gone = experts[merge.into], experts.pop(merge.id)
            share = 0 if gone.standing.fault else 1 if kept.standing.fault else merge.share
            merged = (*kept.merged, *gone.merged, merge.id)[-MERGES_KEPT:]
            experts[merge.into] = replace(kept.joined(gone, share, learner), merged=merged)
        return cls(domains, experts)

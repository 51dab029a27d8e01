"""The router: which expert serves an image, and when a new one is due.

Images are taken one by one, so the result does not depend on how a stream is cut into batches.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .config import Settings
from .grouping import Criterion
from .statistics import SourceSpace, running_mean

SOURCE = 0
MEMORY = 192  # recent images among which new domains are sought
SPLIT_EVERY = 8  # an expert is checked for holding two domains after this many images
REPEAT, REPEAT_MEMORY = 1e-3, 16  # an image this near to one of the last few is the same image
MERGE_WEIGHT = 50  # in a merge, no expert weighs more than this many images


@dataclass(frozen=True)
class Domains:
    """What the router knows. Row 0 is the source, at the origin."""

    ids: tuple[int, ...]
    counts: tuple[int, ...]
    centroids: Tensor  # (1 + experts, D)
    recent: Tensor  # (up to MEMORY, D), oldest first
    recent_distances: Tensor  # (up to MEMORY,): to the nearest centroid
    next_id: int

    @classmethod
    def empty(cls, width: int, next_id: int = 1) -> Domains:
        return cls((SOURCE,), (0,), torch.zeros(1, width), torch.zeros(0, width), torch.zeros(0), next_id)

    def without(self, expert_id: int) -> Domains:
        draft = Draft(self, MEMORY)
        draft.remove(self.ids.index(expert_id))
        return draft.finish()


class Spawn(NamedTuple):
    id: int
    parent: int  # the expert to start from, or SOURCE


class Merge(NamedTuple):
    id: int
    into: int
    share: float  # of `id` in the result


@dataclass(frozen=True)
class Routing:
    """A batch's routes, and the changes that follow from it. None has been made yet."""

    ids: list[int]
    novel: list[bool]
    fresh: list[bool]  # not blank, and no repeat of a recent image
    domains: Domains
    spawns: list[Spawn] = field(default_factory=list)
    merges: list[Merge] = field(default_factory=list)


class Draft:
    """A private, changeable copy of `Domains`, for the length of one batch."""

    def __init__(self, domains: Domains, capacity: int, pinned: Collection[int] = ()) -> None:
        self.ids, self.counts = list(domains.ids), list(domains.counts)
        self.centroids = domains.centroids.clone()
        self.recent, self.recent_distances = domains.recent, domains.recent_distances
        self.next_id = domains.next_id
        self.capacity, self.fixed = capacity, {SOURCE, *pinned}
        self.spawns: list[Spawn] = []
        self.merges: list[Merge] = []

    def finish(self) -> Domains:
        return Domains(
            tuple(self.ids), tuple(self.counts), self.centroids, self.recent, self.recent_distances, self.next_id
        )

    def distances(self, point: Tensor) -> Tensor:
        """Eq. 2 from a point, (D,), to the source and every expert."""
        return (self.centroids - point).square().sum(1)

    def recent_to_centroids(self) -> Tensor:
        return torch.cdist(self.recent, self.centroids).square()

    def remember(self, point: Tensor, distance: Tensor) -> None:
        self.recent = torch.cat([self.recent[1 - MEMORY :], point[None]])
        self.recent_distances = torch.cat([self.recent_distances[1 - MEMORY :], distance[None]])

    def follow(self, row: int, point: Tensor, momentum: float) -> bool:
        """Move a centroid towards a point, unless it is fixed."""
        if self.ids[row] in self.fixed:
            return False
        self.counts[row] += 1
        self.centroids[row] = running_mean(self.centroids[row], point, self.counts[row], momentum)
        return True

    def spawn(self, centroid: Tensor, count: int, parent: int) -> int | None:
        """Add an expert and return its id, or None if pinned experts leave no room."""
        if len(self.ids) > self.capacity and not self._merge_closest():
            return None
        self.spawns.append(Spawn(self.next_id, parent))
        self.ids.append(self.next_id)
        self.counts.append(count)
        self.centroids = torch.cat([self.centroids, centroid[None]])
        self.recent_distances = self.recent_to_centroids().amin(1)
        self.next_id += 1
        return self.ids[-1]

    def remove(self, row: int) -> None:
        del self.ids[row], self.counts[row]
        self.centroids = torch.cat([self.centroids[:row], self.centroids[row + 1 :]])
        self.recent_distances = self.recent_to_centroids().amin(1)

    def _merge_closest(self) -> bool:
        """Merge the pair that costs least by Ward's rule, which gives up little-used experts first."""
        rows = [row for row, expert_id in enumerate(self.ids) if expert_id not in self.fixed]
        if len(rows) < 2:
            return False
        weights = torch.tensor([float(min(self.counts[row], MERGE_WEIGHT)) for row in rows])
        free = self.centroids[rows]
        cost = torch.cdist(free, free).square() / (1 / weights[:, None] + 1 / weights)
        pair = divmod(int(cost.fill_diagonal_(torch.inf).argmin()), len(rows))
        kept, gone = sorted((rows[index] for index in pair), key=lambda row: (-self.counts[row], row))
        share = self.counts[gone] / (self.counts[kept] + self.counts[gone])
        self.centroids[kept] = torch.lerp(self.centroids[kept], self.centroids[gone], share)
        self.counts[kept] += self.counts[gone]
        self.merges.append(Merge(self.ids[gone], self.ids[kept], share))
        self.remove(gone)
        return True


class Router(ABC):
    needs_spread = False  # whether it must know how clean images vary, and not only their mean
    glances = True  # whether part of an image will do

    def __init__(self, space: SourceSpace, settings: Settings) -> None:
        self.space, self.settings = space, settings

    def route(
        self, domains: Domains, descriptors: Tensor, blank: list[bool], *, learn: bool, pinned: Collection[int] = ()
    ) -> Routing:
        """Route descriptors, (images, D). A blank image stays on the source and leaves no trace."""
        draft = Draft(domains, self.settings.max_experts, pinned)
        routes = []
        for descriptor, skip in zip(descriptors, blank, strict=True):
            fresh = not (skip or (learn and self._repeats(draft, descriptor)))
            routes.append((SOURCE, True, fresh) if skip else (*self._route(draft, descriptor, learn and fresh), fresh))
        ids, novel, unseen = zip(*routes, strict=True)
        return Routing(list(ids), list(novel), list(unseen), draft.finish(), draft.spawns, draft.merges)

    def _repeats(self, draft: Draft, descriptor: Tensor) -> bool:
        return False

    @abstractmethod
    def _route(self, draft: Draft, descriptor: Tensor, learn: bool) -> tuple[int, bool]:
        """One image's expert, and whether the image is novel."""


class PaperRouter(Router):
    """Eq. 1: the nearest expert, or a new one if the source is nearer."""

    glances = False

    def _route(self, draft: Draft, descriptor: Tensor, learn: bool) -> tuple[int, bool]:
        point = descriptor - self.space.mean
        distances = draft.distances(point)
        if len(distances) > 1 and distances[1:].min() <= distances[SOURCE]:
            row = 1 + int(distances[1:].argmin())
            if learn:
                draft.follow(row, point, self.settings.router_momentum)
            return draft.ids[row], False
        return (draft.spawn(point, 1, SOURCE) if learn else None) or SOURCE, True


class SingleRouter(Router):
    """One expert for everything."""

    def _route(self, draft: Draft, descriptor: Tensor, learn: bool) -> tuple[int, bool]:
        if learn and len(draft.ids) == 1:
            draft.spawn(self.space(descriptor), 1, SOURCE)
        elif learn:
            draft.follow(1, self.space(descriptor), self.settings.router_momentum)
        return draft.ids[-1], False


class GroupRouter(Router):
    """The nearest of the source and the experts. Only a group of images that agree can found an expert.

    One image cannot show a mild shift: most corrupted photos lie no further from the source than an
    unusual clean one. The mean of several can, and a stray never finds a group.
    """

    needs_spread = True

    def __init__(self, space: SourceSpace, settings: Settings) -> None:
        super().__init__(space, settings)
        self.criterion = Criterion(settings.separation, float(space.radius))

    def _repeats(self, draft: Draft, descriptor: Tensor) -> bool:
        """A frozen camera says nothing new, and an expert that learnt from it would learn to erase its scene."""
        return bool(((draft.recent[-REPEAT_MEMORY:] - self.space(descriptor)).square().sum(1) < REPEAT).any())

    def _route(self, draft: Draft, descriptor: Tensor, learn: bool) -> tuple[int, bool]:
        point = self.space(descriptor)
        distances = draft.distances(point)
        row = int(distances.argmin())
        novel = float(distances[row]) > self.criterion.reach(draft.centroids[row])
        expert_id = SOURCE if novel else draft.ids[row]
        if learn:
            draft.remember(point, distances[row])
            if not self._found(draft) and not novel:
                self._follow(draft, row, point)
        return expert_id, novel

    def _found(self, draft: Draft) -> bool:
        group = self.criterion.new_domain(draft.recent, draft.recent_distances, draft.centroids)
        if group is None:
            return False
        centre = group.mean(0)
        return draft.spawn(centre, len(group), draft.ids[int(draft.distances(centre).argmin())]) is not None

    def _follow(self, draft: Draft, row: int, point: Tensor) -> None:
        before = draft.centroids[row].clone()
        if not draft.follow(row, point, self.settings.router_momentum):
            return
        # An expert that trailed a clearing sky all the way to the source would take over its clean images.
        if draft.centroids[row].square().sum() < min(self.settings.separation, float(before.square().sum())):
            draft.centroids[row] = before
        if draft.counts[row] % SPLIT_EVERY == 0:
            self._split(draft, row)

    def _split(self, draft: Draft, row: int) -> None:
        halves = self.criterion.two_domains(draft.recent[draft.recent_to_centroids().argmin(1) == row])
        # Splitting never forces a merge, which could undo it at once.
        if halves is not None and len(draft.ids) <= draft.capacity:
            larger, smaller = halves
            draft.centroids[row], draft.counts[row] = larger.mean(0), len(larger)
            draft.spawn(smaller.mean(0), len(smaller), draft.ids[row])


ROUTERS: dict[str, type[Router]] = {"groups": GroupRouter, "paper": PaperRouter, "single": SingleRouter}

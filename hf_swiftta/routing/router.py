"""The router: which expert serves an image, and when a new one is due.

Images are taken one by one, so the result does not depend on how a stream is cut into batches.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import Settings
from ..statistics import SourceSpace, running_mean
from .grouping import FAINT_GROUP, Criterion, reach
from .scenes import News, Scenes

SOURCE = 0
SEARCHED = 192  # recent scenes among which new domains are sought
# More are remembered, as far as they fit: among a dozen domains, it takes MOST_SCENES to hold an expert's SPLIT_SAMPLE.
MOST_SCENES, MOST_BYTES = 768, 1_000_000
SPLIT_EVERY, SPLIT_SAMPLE = 8, 64  # after so many scenes, so many of an expert's are checked for holding two domains
LIVE = 3  # changes that one scene must have shown to found an expert. A frozen picture or colour bars show none
LIFT = 3  # the distance, in radii, between a frame that the exposure corrected and its like that needed none
# A model is troubled if its doubt, 1 less its mean top score, passes so many times that on clean images by the margin.
TROUBLED, TROUBLE_MARGIN = 2, 0.05
VIDEO = 0.15  # a stream is one if more than this share of its open scenes have changed
MILD = 1.0  # the distance of the median clean image
MERGE_WEIGHT = 50  # in a merge, no expert weighs more than this many scenes


def memory(width: int) -> int:
    """How many scenes are remembered, if a point has so many values."""
    return max(SEARCHED, min(MOST_SCENES, MOST_BYTES // (4 * width)))


@dataclass(frozen=True)
class Domains:
    """What the router knows. Row 0 is the source, at the origin."""

    ids: tuple[int, ...]
    counts: tuple[int, ...]
    centroids: Tensor  # (1 + experts, D + 1)
    recent: Tensor  # (up to `memory`, D + 1): one point a scene, the one seen last at the end
    recent_distances: Tensor  # (as many,): to the nearest centroid
    next_id: int
    scenes: Scenes = field(default_factory=Scenes.none)  # the last of `recent`, which frames may yet continue
    scores: tuple[float, ...] = ()  # the base model's top scores on the last scenes that it served as clean

    @classmethod
    def empty(cls, width: int, next_id: int = 1) -> Domains:
        return cls((SOURCE,), (0,), torch.zeros(1, width), torch.zeros(0, width), torch.zeros(0), next_id)

    def shift(self, expert_id: int) -> float:
        """How far from the source an expert's frames lie once their exposure is corrected."""
        return float(self.centroids[self.ids.index(expert_id), :-1].square().sum())

    def lifted(self, expert_id: int) -> bool:
        """Whether an expert's frames are ones that the exposure corrects."""
        return bool(self.centroids[self.ids.index(expert_id), -1] > 0)

    def without(self, expert_id: int) -> Domains:
        draft = Draft(self, len(self.ids))
        draft.remove(self.ids.index(expert_id))
        return draft.finish()


class Spawn(NamedTuple):
    id: int
    parent: int  # the expert to start from, or SOURCE


class Merge(NamedTuple):
    id: int
    into: int
    share: float  # of `id` in the result


class Views(NamedTuple):
    """What the router is shown of a batch."""

    descriptors: Tensor  # (images, D)
    outlines: Tensor
    empty: list[bool]  # such an image stays on the source, and leaves no trace
    cut_short: list[bool]  # such an image is served, and leaves no trace
    lifted: list[bool]


@dataclass(frozen=True)
class Routing:
    """A batch's routes, and the changes that follow from it. None has been made yet."""

    ids: list[int]
    novel: list[bool]
    news: list[News]
    domains: Domains
    spawns: list[Spawn] = field(default_factory=list)
    merges: list[Merge] = field(default_factory=list)

    def scored(self, scores: list[float]) -> Routing:
        """With the images' top scores, of which those of scenes that passed for clean are kept."""
        routes = zip(scores, self.ids, self.novel, self.news, strict=True)
        clean = [score for score, i, novel, news in routes if i == SOURCE and not novel and news == News.SCENE]
        return replace(self, domains=replace(self.domains, scores=(*self.domains.scores, *clean)[-FAINT_GROUP:]))


class Draft:
    """A private, changeable copy of `Domains`, for the length of one batch."""

    def __init__(self, domains: Domains, capacity: int, pinned: Collection[int] = ()) -> None:
        self.ids, self.counts = list(domains.ids), list(domains.counts)
        self.centroids = domains.centroids.clone()
        self.recent, self.recent_distances = domains.recent, domains.recent_distances
        self.next_id, self.scenes, self.scores = domains.next_id, domains.scenes, domains.scores
        self.capacity, self.fixed = capacity, {SOURCE, *pinned}
        self.spawns: list[Spawn] = []
        self.merges: list[Merge] = []

    def finish(self) -> Domains:
        known = (tuple(self.ids), tuple(self.counts), self.centroids)
        return Domains(*known, self.recent, self.recent_distances, self.next_id, self.scenes, self.scores)

    def distances(self, point: Tensor) -> Tensor:
        return distances(point, self.centroids)

    def remeasure(self) -> None:
        """Each recent scene's distance to its nearest centroid, once the centroids have changed."""
        self.recent_distances = torch.cdist(self.recent, self.centroids).square().amin(1)

    def nearest_to(self, row: int, points: Tensor) -> Tensor:
        """Those of the points, (N, D), whose nearest centroid is this one."""
        return points[torch.cdist(points, self.centroids).argmin(1) == row]

    def remember(self, point: Tensor, distance: Tensor, outline: Tensor, criterion: Criterion) -> News:
        """Note a frame. Its scene is then the last of `recent`, which holds each scene's first point.

        It continues a scene if it looks the same, and its domain has not changed.
        """
        closed = len(self.recent) - len(self.scenes.changes)
        scene = self.scenes.find(outline, criterion.within_content(self.recent[closed:], point))
        self.scenes, news = self.scenes.after(outline, scene)
        if scene is None or news == News.SCENE:
            kept = slice(1 - memory(len(point)), None)
            self.recent = torch.cat([self.recent[kept], point[None]])
            self.recent_distances = torch.cat([self.recent_distances[kept], distance[None]])
        elif (row := closed + scene) < len(self.recent) - 1:
            order = [*range(row), *range(row + 1, len(self.recent)), row]
            self.recent, self.recent_distances = self.recent[order], self.recent_distances[order]
        return news

    def follow(self, row: int, point: Tensor, momentum: float) -> bool:
        """Move a centroid towards a point, unless it is fixed."""
        if self.ids[row] in self.fixed:
            return False
        self.counts[row] += 1
        self.centroids[row] = running_mean(self.centroids[row], point, self.counts[row], momentum)
        return True

    def spawn(self, centroid: Tensor, count: int, parent: int) -> int | None:
        """Add an expert and return its id, or None if pinned experts leave no room."""
        if len(self.ids) > self.capacity and not self.merge_closest():
            return None
        self.spawns.append(Spawn(self.next_id, parent))
        return self.add(centroid, count)

    def add(self, centroid: Tensor, count: int) -> int:
        self.ids.append(self.next_id)
        self.counts.append(count)
        self.centroids = torch.cat([self.centroids, centroid[None]])
        self.remeasure()
        self.next_id += 1
        return self.ids[-1]

    def remove(self, row: int) -> None:
        del self.ids[row], self.counts[row]
        self.centroids = torch.cat([self.centroids[:row], self.centroids[row + 1 :]])
        self.remeasure()

    def merge_closest(self) -> bool:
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


def place(space: SourceSpace, descriptors: Tensor, lifted: Tensor) -> Tensor:
    """Images' points, (..., D + 1). Exposure hides most of what marks the night, so a last coordinate tells of it."""
    return torch.cat([space(descriptors), (lifted.float() * (LIFT * space.radius).sqrt())[..., None]], dim=-1)


def distances(points: Tensor, centroids: Tensor) -> Tensor:
    """Eq. 2 from points, (..., D), to each of the centroids."""
    return (centroids - points[..., None, :]).square().sum(-1)


class Router(ABC):
    needs_spread = False  # whether it must know how clean images vary, and not only their mean
    counts_scenes = False  # or takes every frame for a sample
    glances = True  # whether part of an image will do

    def __init__(self, space: SourceSpace, settings: Settings, clean_score: float | None = None) -> None:
        self.space, self.settings, self.clean_score = space, settings, clean_score
        self.criterion = Criterion(settings.separation, float(space.radius))

    @staticmethod
    @abstractmethod
    def choose(points: Tensor, centroids: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """For points, (images, D + 1): each one's likeliest row of the centroids, and whether it is novel even so."""

    def _choice(self, draft: Draft, point: Tensor) -> tuple[int, bool]:
        row, novel = self.choose(point[None], draft.centroids, self.space.radius)
        return int(row), bool(novel)

    def route(self, domains: Domains, views: Views, *, learn: bool, pinned: Collection[int] = ()) -> Routing:
        draft = Draft(domains, self.settings.max_experts, pinned)
        routes = []
        for descriptor, outline, empty, cut_short, lifted in zip(*views, strict=True):
            whole, point = not (cut_short and self.counts_scenes), place(self.space, descriptor, torch.tensor(lifted))
            routes.append((SOURCE, True, News.NONE) if empty else self._route(draft, point, outline, learn and whole))
        ids, novel, news = zip(*routes, strict=True)
        return Routing(list(ids), list(novel), list(news), draft.finish(), draft.spawns, draft.merges)

    @abstractmethod
    def _route(self, draft: Draft, point: Tensor, outline: Tensor, learn: bool) -> tuple[int, bool, News]:
        """One image's expert, whether the image is novel, and what it adds."""

    @abstractmethod
    def same_domain(self, first: Tensor, second: Tensor, first_scenes: int, second_scenes: int) -> bool:
        """Whether it would have founded one expert, where two banks have these centroids."""


class PaperRouter(Router):
    """Eq. 1: the nearest expert, or a new one if the source is nearer."""

    glances = False

    @staticmethod
    def choose(points: Tensor, centroids: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        apart = distances(points, centroids)
        nearest, rows = torch.cat([torch.full_like(apart[:, :1], torch.inf), apart[:, 1:]], dim=1).min(1)
        return rows, (nearest > apart[:, SOURCE]) | (rows == SOURCE)

    def _route(self, draft: Draft, point: Tensor, outline: Tensor, learn: bool) -> tuple[int, bool, News]:
        row, novel = self._choice(draft, point)
        if not novel:
            if learn:
                draft.follow(row, point, self.settings.router_momentum)
            return draft.ids[row], False, News.SCENE
        return (draft.spawn(point, 1, SOURCE) if learn else None) or SOURCE, True, News.SCENE

    def same_domain(self, first: Tensor, second: Tensor, first_scenes: int, second_scenes: int) -> bool:
        return bool((first - second).norm() <= torch.minimum(first.norm(), second.norm()))


class SingleRouter(Router):
    """One expert for everything."""

    @staticmethod
    def choose(points: Tensor, centroids: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.full_like(points[:, 0], centroids.shape[0] - 1, dtype=torch.long)
        return rows, rows < 0

    def _route(self, draft: Draft, point: Tensor, outline: Tensor, learn: bool) -> tuple[int, bool, News]:
        if learn and len(draft.ids) == 1:
            draft.spawn(point, 1, SOURCE)
        elif learn:
            draft.follow(1, point, self.settings.router_momentum)
        return draft.ids[-1], False, News.SCENE

    def same_domain(self, first: Tensor, second: Tensor, first_scenes: int, second_scenes: int) -> bool:
        return True


class GroupRouter(Router):
    """The nearest of the source and the experts. Only a group of scenes that agree can found an expert.

    One image cannot show a mild shift: most corrupted photos lie no further from the source than an
    unusual clean one. The mean of several can, and a stray never finds a group.
    """

    needs_spread = counts_scenes = True

    @staticmethod
    def choose(points: Tensor, centroids: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        nearest, rows = distances(points, centroids).min(1)
        return rows, nearest > reach(radius, centroids.index_select(0, rows))

    def _route(self, draft: Draft, point: Tensor, outline: Tensor, learn: bool) -> tuple[int, bool, News]:
        row, novel = self._choice(draft, point)
        expert_id = SOURCE if novel else draft.ids[row]
        if not learn:
            return expert_id, novel, News.NONE
        news = draft.remember(point, (draft.centroids[row] - point).square().sum(), outline, self.criterion)
        found = self._group(draft) if news == News.SCENE else self._one_scene(draft, point) if news else None
        if found is not None:
            draft.spawn(*found, draft.ids[int(draft.distances(found[0]).argmin())])
        elif news == News.SCENE and not novel:
            self._follow(draft, row, point)
            if row == SOURCE and len(draft.ids) > 1 and self._troubled(draft):
                self._widen(draft, point)
        return expert_id, novel, news

    def same_domain(self, first: Tensor, second: Tensor, first_scenes: int, second_scenes: int) -> bool:
        return self.criterion.one_domain(first, second, min(first_scenes, second_scenes, MERGE_WEIGHT))

    def _group(self, draft: Draft) -> tuple[Tensor, int] | None:
        """The centre of some scenes that are a domain of their own, and their number."""
        searched = draft.recent[-SEARCHED:]
        group = self.criterion.new_domain(searched, draft.recent_distances[-SEARCHED:], draft.centroids)
        if group is not None:
            mild = self.clean_score is not None and group.mean(0).square().sum() < MILD
            return None if mild and not self._troubled(draft) else (group.mean(0), len(group))
        if len(draft.scores) < FAINT_GROUP or not self._troubled(draft):
            return None
        centre = self.criterion.faint_domain(draft.nearest_to(SOURCE, searched), draft.centroids)
        return None if centre is None else (centre, FAINT_GROUP)

    def _troubled(self, draft: Draft) -> bool:
        """Whether the model does badly on many unrelated scenes that pass for clean.

        If not, a mild shift may as well be a kind of content, and there is little to win. The scenes of a video
        are too closely related to tell.
        """
        if self.clean_score is None or not draft.scores or (draft.scenes.changes > 0).float().mean() > VIDEO:
            return False
        return 1 - sum(draft.scores) / len(draft.scores) > TROUBLED * (1 - self.clean_score) + TROUBLE_MARGIN

    def _one_scene(self, draft: Draft, point: Tensor) -> tuple[Tensor, int] | None:
        ends = torch.stack([draft.recent[-1], point])
        explained = any(self.criterion.within_content(draft.centroids, end).any() for end in ends)
        return (ends.mean(0), 1) if draft.scenes.changes[-1] >= LIVE and not explained else None

    def _follow(self, draft: Draft, row: int, point: Tensor) -> None:
        before = draft.centroids[row].clone()
        if not draft.follow(row, point, self.settings.router_momentum):
            return
        # An expert that trailed a clearing sky all the way to the source would take over its clean images.
        if draft.centroids[row].square().sum() < min(self.settings.separation, float(before.square().sum())):
            draft.centroids[row] = before
        if draft.counts[row] % SPLIT_EVERY == 0:
            self._split(draft, row)

    def _widen(self, draft: Draft, point: Tensor) -> None:
        """A faint domain overlaps the source. Were it to follow only the scenes that it won, it would back away."""
        row = 1 + int(draft.centroids[1:].square().sum(1).argmin())
        if draft.centroids[row].square().sum() < 2 * self.settings.separation:
            draft.follow(row, point, self.settings.router_momentum)

    def _split(self, draft: Draft, row: int) -> None:
        halves = self.criterion.two_domains(draft.nearest_to(row, draft.recent)[-SPLIT_SAMPLE:])
        # Splitting never forces a merge, which could undo it at once.
        if halves is not None and len(draft.ids) <= draft.capacity:
            larger, smaller = halves
            draft.centroids[row], draft.counts[row] = larger.mean(0), len(larger)
            draft.spawn(smaller.mean(0), len(smaller), draft.ids[row])


ROUTERS: dict[str, type[Router]] = {"groups": GroupRouter, "paper": PaperRouter, "single": SingleRouter}

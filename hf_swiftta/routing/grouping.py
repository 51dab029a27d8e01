"""Whether a group of images is a domain of its own. All distances are squared, in `SourceSpace`."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

GROUP_SIZES = (16, 8, 4)  # a strong shift is plain from 4 images; a faint one needs 16
SMALLEST_HALF = 6
SMALL_GROUP_PENALTY = 5  # groups are picked for being alike, which flatters the small ones most
ODDITY = 8  # and most of all where clean images have a long tail, in which a few odd ones are always alike
SAME_DIRECTION = 0.35  # far from the source, this share of that distance is still the same domain
FAR = 2  # one scene shows a domain only from this many times a centroid's reach: further than content ever takes it
FAINT_GROUP, FAINT = 32, 0.25  # so many scenes that trouble the model need only this share of the separation
STILL = 0.4  # a group tighter than this may be one scene, seen several times


def reach(radius: Tensor, centroids: Tensor) -> Tensor:
    """How far from each centroid, (..., D), an image still belongs to it."""
    return radius + SAME_DIRECTION * centroids.square().sum(-1)


@dataclass(frozen=True)
class Criterion:
    separation: float  # the least distance between two domains
    radius: float  # how far one image may lie from the centre of its domain

    def new_domain(self, points: Tensor, distances: Tensor, centroids: Tensor) -> Tensor | None:
        """The largest group around the last point that no centroid explains, if there is one.

        points: (N, D); distances: (N,), from each to its nearest centroid; centroids: (K, D).
        """
        # Subtracting `distances` ranks by what a point would gain; plain nearness favours bland images.
        gain = (points - points[-1]).square().sum(1) - distances
        neighbours = points[gain.argsort(stable=True)[: GROUP_SIZES[0]]]
        for size in GROUP_SIZES:
            if size > len(neighbours):
                continue
            group = neighbours[:size]
            centre = group.mean(0)
            scatter = (group - centre).square().sum(1)
            spread = float(scatter.sum()) / (size - 1)
            if self._apart(centre, centroids, spread, 1 / size, size):
                to_the_rest = scatter * (size / (size - 1)) ** 2
                if (to_the_rest < torch.cdist(group, centroids).amin(1).square()).all():
                    return group
        return None

    def within_content(self, others: Tensor, point: Tensor) -> Tensor:
        """Which of `others`, (N, D), are near enough to a point, (D,), for content to explain the difference."""
        from_source = torch.minimum(others.square().sum(1), point.square().sum())
        return (others - point).square().sum(1) < FAR * (self.radius + SAME_DIRECTION * from_source)

    def faint_domain(self, points: Tensor, centroids: Tensor) -> Tensor | None:
        """The centre of the last scenes that the base model served, (N, D), if they share a shift, however faint."""
        if len(points) < FAINT_GROUP:
            return None
        group = points[-FAINT_GROUP:]
        centre, chance = group.mean(0), float(group.var(0).sum()) / FAINT_GROUP
        apart = (centroids - centre).square().sum(1) - chance
        if apart[0] < FAINT * self.separation or (apart[1:] < self.separation).any():
            return None
        return centre * apart[0] / (apart[0] + chance)

    def two_domains(self, points: Tensor) -> tuple[Tensor, Tensor] | None:
        """One expert's points, (N, D), as a larger and a smaller domain, if they are two.

        A centroid midway between two domains is close to both, so `new_domain` cannot free either.
        """
        if len(points) < GROUP_SIZES[0]:
            return None
        directions = torch.nn.functional.normalize(points - points.mean(0), dim=1)
        leading = torch.linalg.eigh(directions @ directions.T).eigenvectors[:, -1]
        side = (leading > 0) == (leading[0] > 0)
        larger, smaller = sorted((points[side], points[~side]), key=len, reverse=True)
        if len(smaller) < SMALLEST_HALF:
            return None
        spread = sum(float((half - half.mean(0)).square().sum()) for half in (larger, smaller)) / (len(points) - 2)
        uncertainty = 1 / len(larger) + 1 / len(smaller)
        apart = self._apart(smaller.mean(0), larger.mean(0)[None], spread, uncertainty, len(smaller))
        return (larger, smaller) if apart else None

    def one_domain(self, first: Tensor, second: Tensor, scenes: int) -> bool:
        """Whether two centroids, (D,), of at least so many scenes each, differ by no more than chance and content."""
        return not self._apart(first, second[None], 1.0, 2 / scenes, max(scenes, GROUP_SIZES[-1]))

    def _apart(self, centre: Tensor, others: Tensor, spread: float, uncertainty: float, size: int) -> bool:
        """Is the centre of `size` points further from all `others` than chance and content explain?"""
        from_source = torch.minimum(centre.square().sum(), others.square().sum(1))
        distance = float(((others - centre).square().sum(1) - SAME_DIRECTION * from_source).min())
        chance = spread * uncertainty
        one_scene = self.radius * max(0.0, 1 - spread / STILL)
        required = self.separation * (1 + SMALL_GROUP_PENALTY / size) * max(1.0, spread)
        oddity = ODDITY * max(0.0, self.radius - 1) / size**2
        return distance - chance - one_scene - oddity > required

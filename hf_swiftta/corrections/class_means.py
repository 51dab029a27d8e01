"""What clean features would be like under other class shares. Alignment and re-centring both aim at that."""

from __future__ import annotations

import torch
from torch import Tensor

from .base import Shapes, Tensors

FEWEST_IMAGES = 3  # of a class, for its own mean to be measured. For the others, the head's weights stand in


def fit(features: Tensor, probabilities: Tensor, directions: Tensor) -> dict[str, Tensor]:
    """From clean images' features, (images, F), their predictions, and each class's direction, (classes, F).

    A class's mean, less a part that all classes share, is `scale` times its direction, plus a residual if it has one.
    """
    predicted = probabilities @ directions
    centred = predicted - predicted.mean(0)
    scale = (features * centred).sum() / centred.square().sum().clamp_min(1e-8)
    rest, counts = features - scale * predicted, probabilities.sum(0)
    classes = (counts >= FEWEST_IMAGES).nonzero().flatten()
    residuals = probabilities[:, classes].T @ (rest - rest.mean(0)) / (counts[classes, None] + 1)
    return {"scale": scale, "classes": classes.float(), "residuals": residuals}


def shapes(features: int) -> Shapes:
    return {"scale": (), "classes": (None,), "residuals": (None, features)}


def accepts(source: Tensors, classes: int) -> bool:
    listed = source["classes"]
    return len(listed) == len(source["residuals"]) and bool(((listed >= 0) & (listed < classes)).all())


def class_means(source: Tensors, directions: Tensor) -> Tensor:
    """(classes, F)."""
    return (source["scale"] * directions).index_add_(0, source["classes"].long(), source["residuals"])


def mixture(means: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of class means, (classes, F), under these shares; and their variance."""
    mean = shares @ means
    return mean, (shares @ means.square() - mean.square()).clamp_min(0)


def given_shares(listed: list[float] | None, like: Tensor) -> Tensor | None:
    """The config's `class_shares`, summing to 1."""
    if listed is None:
        return None
    return (torch.tensor(listed, dtype=torch.float64) / sum(listed)).float().to(like.device, non_blocking=True)

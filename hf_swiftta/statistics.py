"""Feature statistics: what describes an image's domain, and the space in which domains are compared."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_RANK = 200
SHRINKAGE = 0.03
FOLDS = 10
RADIUS_CENTILE = 0.97


def describe(tokens: Tensor) -> Tensor:
    """Each image's mean and deviation over its normalised tokens: (images, tokens, C) to (images, 2C).

    The squared Euclidean distance between two descriptors is the paper's Eq. 2.
    """
    normalised = torch.nn.functional.layer_norm(tokens.detach().float(), tokens.shape[-1:])
    mean = normalised.mean(1)
    variance = normalised.sub_(mean[:, None]).square_().mean(1)
    return torch.cat([mean, variance.sqrt()], dim=1)


def raw_moments(hidden: Tensor, images: int) -> Tensor:
    """Each channel's mean and mean square over an image: (images x entries, C, ...) to (images, 2, C)."""
    hidden = hidden.detach()
    if hidden.ndim != 4 or hidden.shape[0] != images:
        hidden = hidden.reshape(images, hidden.shape[0] // images, hidden.shape[1], -1).transpose(1, 2)
    if hidden.is_contiguous():  # then this spares a copy; for channels-last it is five times slower on a CPU
        wide = torch.promote_types(hidden.dtype, torch.float32)
        square = torch.linalg.vector_norm(hidden, dim=(2, 3), dtype=wide).square() / hidden[0, 0].numel()
    else:
        square = hidden.float().square().mean((2, 3))
    return torch.stack([hidden.mean((2, 3), dtype=torch.float32), square.float()], dim=1)


def standardised(raw: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The moments, (images, 2, C), of features once a mean and a variance, each (C,), have normalised them."""
    first, second = raw.unbind(1)
    return torch.stack([(first - mean) / variance.sqrt(), (second - mean * (2 * first - mean)) / variance], dim=1)


def mean_and_deviation(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Of a mean and a mean square, (2, ...)."""
    mean, square = moments
    return mean, (square - mean.square()).clamp_min(1e-8).sqrt()


def running_mean(mean: Tensor, value: Tensor, count: int, momentum: float) -> Tensor:
    """Take in the `count`-th value: a plain mean at first, then the moving average of Eq. 7."""
    return torch.lerp(mean, value, max(1 - momentum, 1 / count))


def track(running: Tensor, count: int, values: Tensor, momentum: float) -> Tensor:
    """Eq. 7: the running mean of `count` images after further ones, (images, ...). The first replaces `running`."""
    for seen, value in enumerate(values.detach(), start=count + 1):
        running = running_mean(running, value, seen, momentum)
    return running


def running_mean_variance(count: int, momentum: float) -> float:
    """The variance of `running_mean` after `count` independent values of variance 1."""
    plain = min(count, max(1, int(1 / (1 - momentum) + 1e-9)))
    settled = (1 - momentum) / (1 + momentum)
    return settled + (1 / plain - settled) * momentum ** (2 * (count - plain))


@dataclass(frozen=True, eq=False)  # torch.compile 2.10 cannot call one that compares by its fields
class SourceSpace:
    """Descriptors, centred on the source and whitened by its shrunk covariance.

    Whitening quietens the directions in which clean images differ anyway, which is mostly content.
    The unit is the median squared distance of a held-out clean image from the origin.
    """

    mean: Tensor  # (D,)
    basis: Tensor  # (rank, D): the covariance's leading directions
    gain: Tensor  # (rank,): each direction's factor, less 1
    scale: Tensor  # ()
    radius: Tensor  # (): the squared distance that nearly all clean images stay within

    def __call__(self, descriptors: Tensor) -> Tensor:
        """(..., D) to (..., D)."""
        centred = descriptors - self.mean
        return (centred + ((centred @ self.basis.T) * self.gain) @ self.basis) * self.scale

    @classmethod
    def around(cls, mean: Tensor) -> SourceSpace:
        """With nothing known of the spread."""
        return cls(mean, torch.zeros(0, len(mean)), torch.zeros(0), torch.ones(()), torch.ones(()))

    @classmethod
    def fit(cls, descriptors: Tensor, rank: int = MAX_RANK, shrinkage: float = SHRINKAGE) -> SourceSpace:
        """Fit to clean descriptors, (images, D)."""
        descriptors = descriptors.double()
        if descriptors.var(0).sum() < 1e-10:
            raise ValueError(f"The {len(descriptors)} calibration images are all alike. Use a variety of scenes.")
        # One floor for all folds: it also keeps a fold of identical images from dividing by zero.
        floor = shrinkage * descriptors.var(0).mean()
        # Folds are contiguous, so that a video frame is not scored against its own neighbours.
        index = torch.arange(len(descriptors))
        held_out = torch.cat(
            [
                cls._whitening(descriptors[~torch.isin(index, fold)], floor, rank)(descriptors[fold]).square().sum(1)
                for fold in index.tensor_split(min(FOLDS, len(index)))
            ]
        )
        unit = held_out.median()
        space = cls._whitening(descriptors, floor, rank)
        parts = (space.mean, space.basis, space.gain, unit.rsqrt(), held_out.quantile(RADIUS_CENTILE) / unit)
        return cls(*(part.float().contiguous() for part in parts))

    @classmethod
    def _whitening(cls, descriptors: Tensor, floor: Tensor, rank: int) -> SourceSpace:
        mean = descriptors.mean(0)
        _, singular, basis = torch.linalg.svd(descriptors - mean, full_matrices=False)
        variance = singular[:rank].square() / (len(descriptors) - 1)
        one = mean.new_ones(())
        return cls(mean, basis[:rank], (floor / (variance + floor)).sqrt() - 1, one, one)

"""Paired 95% intervals for streams, whose images are not independent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np

from .scores import score

_Z = 1.959964
_FEW = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # Student's t, where the series below is too low


class Pairs(NamedTuple):
    """Two methods on one stream, in the order seen."""

    before: np.ndarray  # marks, (images, 3, K)
    after: np.ndarray
    scenes: np.ndarray  # (images,): equal for the frames of a clip, and for a picture that is shown again
    labels: np.ndarray  # (images,): equal neighbours are a run


class Interval(NamedTuple):
    points: float
    low: float
    high: float


def paired_interval(streams: Sequence[Pairs], swing: float = 100.0) -> Interval:
    """The score `after` less the score `before`, averaged over streams that show the same images.

    A stream's margin is the widest of three. Two are jackknives, which leave out whole scenes, and whole stretches of
    time. The third allows for a scene that was not drawn and would have differed by `swing` points (Agresti and Min,
    2005), so equal answers never give a margin of 0. More streams bring no new images, and so do not shrink it.
    """
    gains = [float(score(pairs.after.sum(0)) - score(pairs.before.sum(0))) for pairs in streams]
    margin = math.sqrt(fmean(_margin(pairs, swing) ** 2 for pairs in streams))
    if len(gains) > 1:
        margin = max(margin, _Z * stdev(gains) / math.sqrt(len(gains)))
    gain = fmean(gains)
    return Interval(gain, max(gain - margin, -100.0), min(gain + margin, 100.0))


def _margin(pairs: Pairs, swing: float) -> float:
    scenes = np.unique(pairs.scenes, return_inverse=True)[1]
    if (count := scenes.max(initial=0) + 1) < 2:
        return math.inf
    return max(_jackknife(pairs, scenes), _jackknife(pairs, _stretches(pairs)), _Z * swing / (count + 2))


def _stretches(pairs: Pairs) -> np.ndarray:
    """Numbers for stretches of about the root of the stream's length, which cut no clip and no run."""
    cuts, new_run = (values[1:] != values[:-1] for values in (pairs.scenes, pairs.labels))
    places = 1 + np.flatnonzero(cuts & new_run if (cuts & new_run).any() else cuts)  # one class alone is not a run
    first_in_span = np.unique(places // math.isqrt(len(pairs.scenes)), return_index=True)[1]
    return np.searchsorted(places[first_in_span], np.arange(len(pairs.scenes)), side="right")


def _jackknife(pairs: Pairs, groups: np.ndarray) -> float:
    count, left_out = int(groups.max()) + 1, []
    for marks in (pairs.before, pairs.after):
        sums = np.zeros((count, *marks.shape[1:]), np.int64)
        np.add.at(sums, groups, marks)
        left_out.append(score(sums.sum(0) - sums))
    return _student(count - 1) * math.sqrt((count - 1) * (left_out[1] - left_out[0]).var())


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t, by Fisher's series."""
    terms = ((_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96, (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3) / 384)
    return _FEW.get(freedom) or _Z + sum(term / freedom**power for power, term in enumerate(terms, start=1))

"""A detector's AP on a stream and on its parts, and its mistakes against daylight."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hf_swiftta.evaluation.boxes import SURE
from hf_swiftta.evaluation.matches import HIT, matched
from hf_swiftta.tasks.detection import THRESHOLD, Boxes

from ..datasets.detection import Stream


@dataclass(frozen=True)
class Outcome:
    """One method's, with an entry a frame."""

    found: Sequence[Boxes]
    routes: Sequence[int] | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)


def above(boxes: Boxes, score: float) -> Boxes:
    return Boxes(*(values[boxes.scores > score] for values in boxes))


def record(stream: Stream, outcomes: Mapping[str, Outcome], daylight: Sequence[Boxes] | None) -> dict[str, Any]:
    """`daylight` has the unadapted model's boxes for the frames' twins, if those are the truth."""
    truths: list[Any] = [above(own, SURE) for own in daylight] if daylight else [shot.truth for shot in stream.shots]
    matches = {title: matched(truths, own.found) for title, own in outcomes.items()}
    routes = {title: np.array(own.routes) for title, own in outcomes.items() if own.routes}
    rows = [
        {
            "part": name,
            "images": len(frames := np.concatenate(groups)),
            "ap": {title: float(np.mean([own.part(g).score() for g in groups])) for title, own in matches.items()},
            "share_served_by_experts": {title: float(np.mean(own[frames] != 0)) for title, own in routes.items()},
        }
        for name, groups in _parts(stream)
    ]
    return {
        "stream": stream.name,
        "true_boxes": len(matches["source"].true_in),
        "rows": rows,
        "mistakes": {title: mistakes(daylight, own.found) for title, own in outcomes.items()} if daylight else {},
        "learning": {title: own.facts for title, own in outcomes.items() if own.facts},
    }


def mistakes(daylight: Sequence[Boxes], found: Sequence[Boxes]) -> dict[str, int]:
    """Of the boxes that a user would see. A daylight box that is shown but not sure may be found or not."""
    shown = [above(own, THRESHOLD) for own in found]
    sure, allowed = (matched([above(own, least) for own in daylight], shown) for least in (SURE, THRESHOLD))
    return {
        "missed": len(sure.true_in) - int((sure.at_half().fates == HIT).sum()),
        "false": int((allowed.at_half().fates != HIT).sum()),
    }


def _parts(stream: Stream) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Each row's name, and the groups of frames whose APs it is the mean of."""
    corruptions = np.array([shot.corruption for shot in stream.shots])
    groups = {name: np.flatnonzero(corruptions == name) for name in sorted(set(corruptions))}
    if "" in groups:
        yield "", [groups[""]]
        return
    for suffix, start in (("", 0), (", second half", len(corruptions) // 2)):
        later = {name: own[own >= start] for name, own in groups.items() if own[-1] >= start}
        yield suffix, list(later.values())
        yield from ((f"/{name}{suffix}", [own]) for name, own in later.items())

"""The real streams' errors, in percent, and their table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...evaluation.alarms import alarms
from ...evaluation.intervals import Pairs, paired_interval
from ...evaluation.results import MASK_SWING
from ...evaluation.samples import numbered
from ...evaluation.scores import score
from ...hub.card import literal, table
from ..datasets.real import Stream
from ..datasets.reels import Reel

COLUMNS = {
    "unadapted": "Unadapted",
    "autocontrast": "Auto-contrast",
    "recentre": "Re-centring",
    "before_cfa": "Ours before CFA",
    "ours": "Ours",
}


def rows(
    stream: Stream, order: np.ndarray, kept: Mapping[str, Tensor], twins: Tensor | None
) -> Iterator[dict[str, Any]]:
    """`kept` has each method's logits or masks in the order shown, and `twins` the unadapted model's for the twins."""
    answers = {name: _answers(own) for name, own in kept.items()}
    if twins is not None:
        right = {name: own == _answers(twins) for name, own in answers.items()}
        labels = np.zeros(len(order), np.int64)
    else:
        assert not isinstance(stream.truth, Reel)
        accepted = [stream.truth[index] for index in order]
        right = {
            name: np.array([[a in ids] for a, ids in zip(own[:, 0], accepted, strict=True)])
            for name, own in answers.items()
        }
        labels = numbered(map(tuple, accepted))
    size = right["ours"].shape[1]
    marks = {
        name: np.stack(np.broadcast_arrays(own.sum(1), size, size), axis=1)[..., None] for name, own in right.items()
    }
    scenes = order if stream.scenes is None else stream.scenes[order]
    parts = {stream.name: slice(None)}
    if stream.second_half:
        parts[f"{stream.name}, second half"] = slice(len(order) // 2, None)
    for name, part in parts.items():
        pairs = Pairs(marks["unadapted"][part], marks["ours"][part], scenes[part], labels[part])
        yield {
            "stream": name,
            "images": len(order[part]),
            "errors": {method: 100 - float(score(own[part].sum(0))) for method, own in marks.items()},
            "gain": paired_interval([pairs], 100.0 if size == 1 else MASK_SWING)._asdict(),
        }


def _answers(kept: Tensor) -> np.ndarray:
    """(images, 1) classes, or (images, pixels)."""
    return (kept.argmax(1, keepdim=True) if kept.ndim == 2 else kept.flatten(1)).numpy()


def report(records: Sequence[Mapping[str, Any]]) -> str:
    header = ["Model", "Stream", "Images", *COLUMNS.values(), "Gain", "Founded", "Withdrawn", "Cost"]
    lines = [
        [
            *(record["model"], record["stream"], record["images"]),
            *(f"{record['errors'][name]:.1f}" if name in record["errors"] else "-" for name in COLUMNS),
            "{points:+.1f} ({low:+.1f} to {high:+.1f})".format(**record["gain"]),
            *(record["experts_founded"], record["experts_withdrawn"], f"{record['cost']:.2f}"),
        ]
        for record in records
    ]
    notes = dict.fromkeys(
        literal(f"{r['model']}, {r['stream'].removesuffix(', second half')}. {line}")
        for r in records
        for line in alarms(r["experts"])
    )
    legend = (
        "Errors in percent; in low light and on cameras, disagreement with the unadapted model in good light. "
        "The gain is over unadapted, with its paired 95% interval. Founded and withdrawn count experts, and the cost "
        "is in plain forward passes, all over the whole stream."
    )
    return "\n\n".join([table(header, lines), legend, *notes])

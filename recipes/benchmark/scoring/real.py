"""The real streams' errors, in percent."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_swiftta.evaluation.intervals import Pairs, paired_interval
from hf_swiftta.evaluation.results import MASK_SWING
from hf_swiftta.evaluation.samples import numbered
from hf_swiftta.evaluation.scores import score
from hf_swiftta.tasks.segmentation import mask_at

from ..datasets.real import Stream
from ..datasets.reels import Reel

SURE = 0.9


def kept_of(logits: Tensor, pixels: Tensor) -> Tensor:
    """A classifier's logits, (images, classes), or a segmenter's masks at its input's size, (images, H, W)."""
    if logits.ndim == 2:
        return logits.float().cpu()
    return torch.stack([mask_at(own, (pixels.shape[2], pixels.shape[3])) for own in logits])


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
            "sure": {m: sure_answers(own[part], right[m][part, 0]) for m, own in kept.items() if own.ndim == 2},
        }


def sure_answers(logits: Tensor, right: np.ndarray) -> dict[str, int]:
    """How many answers have a score above `SURE`: right ones, and wrong ones."""
    sure = (logits.softmax(1).amax(1) > SURE).numpy()
    return {"right": int((sure & right).sum()), "wrong": int((sure & ~right).sum())}


def _answers(kept: Tensor) -> np.ndarray:
    """(images, 1) classes, or (images, pixels)."""
    return (kept.argmax(1, keepdim=True) if kept.ndim == 2 else kept.flatten(1)).numpy()

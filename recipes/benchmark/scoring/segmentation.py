"""What a segmenter's pass over a stream of labelled frames leaves."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from hf_swiftta.tasks.segmentation import mask_at

from ..costs import Yardstick, timed
from ..datasets.acdc import CLASSES, CONDITIONS, Frame, Route
from ..runner import Batch
from .metrics import confusion

SPANS_A_ROUND = 16  # of the timeline


def showcase(frames: Sequence[Frame]) -> list[int]:
    """The middle frame of each condition, whose masks are kept for the overlays."""
    members = [[i for i, frame in enumerate(frames) if frame.condition == c] for c in range(len(CONDITIONS))]
    return [indices[len(indices) // 2] for indices in members]


class Tally:
    """What a stream has scored so far. Pixels are kept only as counts, summed by round, condition and span."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    @classmethod
    def start(cls, route: Route, by_frame: bool = False) -> Tally:
        """With `by_frame`, each position is a span of its own, so that `replayed` can put them in any order."""
        spans = len(route.frames) if by_frame else min(len(route.frames), SPANS_A_ROUND * route.rounds)
        square = (len(CLASSES), len(CLASSES))
        return cls(
            {
                "cells": torch.zeros(route.rounds, len(CONDITIONS), *square, dtype=torch.long),
                "spans": torch.zeros(spans, *square, dtype=torch.long),
                "experts": torch.zeros(len(route.frames), dtype=torch.long),
                "position": torch.tensor(0),
                "seconds": torch.tensor(0.0, dtype=torch.float64),
                "calls": torch.full((2, len(route.frames)), torch.nan),  # the method's seconds, and a plain pass's
            }
        )

    @property
    def position(self) -> int:
        return int(self.tensors["position"])

    def add(self, route: Route, frame: Frame, counts: Tensor, expert_id: int) -> None:
        position, spans = self.position, self.tensors["spans"]
        self.tensors["cells"][route.round_of(position), frame.condition] += counts
        spans[position * len(spans) // len(route.frames)] += counts
        self.tensors["experts"][position] = expert_id
        self.tensors["position"] += 1

    def time(self, batch: Batch, plain: Yardstick | None) -> None:
        """Before the batch is scored. With no `plain`, the method is the plain pass."""
        own = batch.seconds / len(batch)
        if "calls" in self.tensors:  # a run that is resumed may have begun without
            times = torch.tensor([[own], [own if plain is None else plain.each[-1]]])
            self.tensors["calls"][:, self.position : self.position + len(batch)] = times

    def score(self, batch: Batch, route: Route, frames: Sequence[Frame], truth: Callable[[int], Tensor]) -> None:
        """The route's next batch. `truth` gives a frame's mask by its index. Upsampling to it counts in the time."""
        self.tensors["seconds"] += batch.seconds
        for logits, expert_id in zip(batch.logits, batch.expert_ids.tolist(), strict=True):
            index = route.frames[self.position]
            right = truth(index)
            mask, seconds = timed(logits.device, mask_at, logits, tuple(right.shape))
            self.tensors["seconds"] += seconds
            self.add(route, frames[index], confusion(right, mask, len(CLASSES)), expert_id)
            if index in showcase(frames):
                self.tensors[f"mask.{index}"] = mask

    def replayed(self, route: Route, frames: Sequence[Frame]) -> Tally:
        """The unadapted model's one pass over all frames, as it would score on any route."""
        tally = Tally.start(route)
        for index in route.frames:
            tally.add(route, frames[index], self.tensors["spans"][index], 0)
        tally.tensors["seconds"] += self.tensors["seconds"] * len(route.frames) / len(frames)
        tally.tensors["calls"].fill_(1)
        return Tally(self.tensors | tally.tensors)

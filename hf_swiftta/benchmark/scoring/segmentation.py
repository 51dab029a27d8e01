"""Running a method over a stream of labelled frames, in a way that survives being killed."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ...hub.disk import write_atomically
from ...media.images import load_image
from ...outputs import mask_at
from ..datasets.acdc import CLASSES, CONDITIONS, Frame, Route
from ..methods.autocontrast import shown_to
from ..methods.base import Method, as_output
from .metrics import confusion

SPANS_A_ROUND = 16  # of the timeline
_TALLY = "tally.safetensors"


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

    def replayed(self, route: Route, frames: Sequence[Frame]) -> Tally:
        """The unadapted model's one pass over all frames, as it would score on any route."""
        tally = Tally.start(route)
        for index in route.frames:
            tally.add(route, frames[index], self.tensors["spans"][index], 0)
        tally.tensors["seconds"] += self.tensors["seconds"] * len(route.frames) / len(frames)
        return Tally(self.tensors | tally.tensors)


@dataclass(frozen=True)
class Job:
    """One method on one route. Its folder holds the tally, and the method's state at that position."""

    method: str
    route: Route
    seed: int
    folder: Path

    def tally(self) -> Tally:
        if (self.folder / _TALLY).exists():
            return Tally({k: t.clone() for k, t in safetensors.torch.load((self.folder / _TALLY).read_bytes()).items()})
        return Tally.start(self.route, by_frame=self.method == "source")

    def state_folder(self, tally: Tally) -> Path:
        return self.folder / f"state-{tally.position}"

    def checkpoint(self, method: Method, tally: Tally) -> None:
        """The tally is renamed last, and names the state that goes with it."""
        state = self.state_folder(tally)
        state.mkdir(parents=True, exist_ok=True)
        method.save(state)
        for path in filter(Path.is_file, state.iterdir()):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        write_atomically(self.folder / _TALLY, safetensors.torch.save(tally.tensors))
        for path in set(self.folder.glob("state-*")) - {state}:
            shutil.rmtree(path)

    def run(
        self,
        method: Method,
        frames: Sequence[Frame],
        data: datasets.Dataset,
        convert: Callable[[Image.Image], Tensor],
        progress: tqdm,
        save_every: float,
    ) -> None:
        tally, shown, saved = self.tally(), showcase(frames), time.monotonic()
        if tally.position:
            method.load(self.state_folder(tally))
        for index in self.route.frames[tally.position :]:
            row = data[index]
            pixels = convert(shown_to(method, load_image(row["image"])))[None]
            truth = torch.from_numpy(np.array(row["label"])).long()
            start = time.perf_counter()
            out = as_output(method(pixels))
            mask = mask_at(out.logits[0], (truth.shape[0], truth.shape[1]))
            tally.tensors["seconds"] += time.perf_counter() - start
            tally.add(self.route, frames[index], confusion(truth, mask, len(CLASSES)), int(out.expert_ids))
            if index in shown:
                tally.tensors[f"mask.{index}"] = mask
            progress.update()
            if tally.position == len(self.route.frames) or time.monotonic() - saved >= save_every:
                self.checkpoint(method, tally)
                saved = time.monotonic()

"""Running a method over a stream of labelled frames, in a way that survives being killed."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from tqdm import tqdm

from hf_swiftta.hub.disk import write_atomically
from hf_swiftta.media.images import load_image

from ..costs import Yardstick
from ..datasets.acdc import Frame, Route, shrunk
from ..methods.base import Method
from ..runner import Runner
from ..scoring.segmentation import Tally

_TALLY = "tally.safetensors"


@dataclass(frozen=True)
class Job:
    """One method on one route. Its folder holds the tally, and the method's state at that position."""

    method: str
    route: Route
    seed: int
    size: Sequence[int]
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
        runner: Runner,
        progress: tqdm,
        save_every: float,
        plain: Yardstick | None,
    ) -> None:
        tally, saved = self.tally(), time.monotonic()
        if tally.position:
            method.load(self.state_folder(tally))
        pictures, masks = data.select_columns("image"), data.select_columns("label")

        def truth(index: int) -> Tensor:
            return torch.from_numpy(np.array(masks[index]["label"])).long()

        images = (load_image(pictures[index]["image"]) for index in self.route.frames[tally.position :])
        for batch in runner.run(method, (shrunk(image, self.size) for image in images), progress, plain):
            tally.time(batch, plain)
            tally.score(batch, self.route, frames, truth)
            if tally.position == len(self.route.frames) or time.monotonic() - saved >= save_every:
                self.checkpoint(method, tally)
                saved = time.monotonic()

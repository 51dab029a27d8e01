"""Frames that can be read again and again, and simulated night."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from hf_swiftta.media.images import list_images, load_image
from hf_swiftta.media.picture import RGB
from hf_swiftta.media.playhead import Playhead


@dataclass(frozen=True)
class Reel:
    """Frames in their own order. None is read until it is asked for."""

    frames: Sequence[Callable[[], Image.Image]]
    about: str  # changes with the frames, but not with where they lie

    def __len__(self) -> int:
        return len(self.frames)

    @classmethod
    def of_pictures(cls, paths: Sequence[Path]) -> Reel:
        return cls([partial(load_image, path) for path in paths], _about(paths))

    @classmethod
    def of_footage(cls, path: Path) -> Reel:
        """A video, or a folder of its frames."""
        if path.is_dir():
            return cls.of_pictures(list_images(path))
        loads = Playhead().frames(path).values()
        return cls([partial(lambda load: load(RGB).image, load) for load in loads], _about([path]))

    @classmethod
    def joined(cls, reels: Sequence[Reel]) -> Reel:
        return cls([frame for reel in reels for frame in reel.frames], " + ".join(reel.about for reel in reels))

    def part(self, which: slice) -> Reel:
        return Reel(self.frames[which], f"({self.about})[{which}]")

    def singles(self) -> list[Reel]:
        return [self.part(slice(index, index + 1)) for index in range(len(self))]

    def changed(self, change: Callable[[Image.Image], Image.Image]) -> Reel:
        frames = [partial(lambda frame: change(frame()), frame) for frame in self.frames]
        return Reel(frames, f"{change.__name__}({self.about})")

    def at_night(self, seed: int) -> Reel:
        """Each frame has noise of its own, and the same whenever it is read."""

        def frame(index: int) -> Image.Image:
            return night(self.frames[index](), np.random.default_rng([seed, index]))

        return Reel([partial(frame, index) for index in range(len(self))], f"night({self.about}, {seed})")


def night(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """As a sensor would see it with 0.4% of the light: shot noise, read noise, and the display's gamma."""
    photons = (16 * np.linspace(0, 1, 256) ** 2.2)[np.asarray(image)]
    signal = rng.poisson(photons) / 4000 + rng.normal(0, 2e-4, photons.shape)
    return Image.fromarray((255 * signal.clip(0, 1) ** (1 / 2.2)).round().astype(np.uint8))


def _about(paths: Sequence[Path]) -> str:
    return hashlib.sha256(repr([(path.name, zlib.crc32(path.read_bytes())) for path in paths]).encode()).hexdigest()

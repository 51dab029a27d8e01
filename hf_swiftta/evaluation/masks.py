"""Masks as people have them, turned into a model's class ids."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..media.picture import MAX_PIXELS

UNSCORED = -1
_VOID = 255


@dataclass(frozen=True)
class MaskReader:
    classes: int
    reduce_labels: bool = False  # the processor's `do_reduce_labels`: 0 is unlabelled, and the classes count from 1

    def __call__(self, source: Path | Callable[[], Image.Image], name: str) -> np.ndarray:
        try:
            with Image.open(source) if isinstance(source, Path) else source().copy() as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
                mode, values = image.mode, np.asarray(ImageOps.exif_transpose(image)).astype(np.int32)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"Cannot read the mask {name}: {error}") from error
        if values.ndim == 3:
            colours = values[..., : 1 if mode in ("LA", "PA") else 3]
            if (colours != colours[..., :1]).any():
                raise ValueError(f"The mask {name} is in colour. Save one class id a pixel, in a grey or palette PNG.")
            values = values[..., 0]
        first = int(self.reduce_labels)
        ids = values - first
        void = ((values == _VOID) & (ids >= self.classes)) | ((values == 0) & self.reduce_labels)
        if len(strays := np.unique(values[~void & ((ids < 0) | (ids >= self.classes))])):
            raise ValueError(
                f"The mask {name} holds the values {strays[:8].tolist()}, but the model's classes are {first} to "
                f"{self.classes - 1 + first}, and {_VOID} is not scored. Save the model's own class ids, as a PNG."
            )
        return np.where(void, UNSCORED, ids)

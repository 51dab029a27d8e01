"""Plain RGB images: listing, loading and showing them, and putting their pixels in batches."""

from __future__ import annotations

import base64
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from PIL import Image, ImageOps
from torch import Tensor

from .files import is_image, list_files
from .footage import ImageLike, read_frames
from .names import is_label_name
from .picture import RGB, Needs, Picture
from .reader import warn

T = TypeVar("T")


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The images below a folder, in natural order, less hidden files and Cityscapes' or ACDC's labels."""
    if not (paths := list_files(folder, lambda path: not is_label_name(path.name) and is_image(path))):
        raise ValueError(f"{folder} holds no images.")
    return paths


def load_picture(source: ImageLike, needs: Needs = RGB) -> Picture:
    """For where one image is expected."""
    first, *more = itertools.islice(read_frames([source], needs), 2)
    if more:
        warn(f"{first.source or 'An image'} has several frames, and only the first is used here.")
    return first.picture


def load_image(source: ImageLike) -> Image.Image:
    """An upright 8-bit RGB image. Transparent parts are white."""
    return load_picture(source).image


def thumbnail(image: Image.Image, size: tuple[int, int] = (200, 150)) -> str:
    """A small JPEG in base 64, for a page that needs no other file."""
    buffer = io.BytesIO()
    small = ImageOps.pad(image.reduce(max(1, min(image.size) // (2 * size[1]))), size, color="white")
    small.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def spread(items: Sequence[T], most: int) -> Iterator[T]:
    """At most `most` items, evenly spaced."""
    count = min(most, len(items))
    return (items[index * len(items) // count] for index in range(count))


def batched(images: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Stack neighbouring images of one shape, `size` at most."""
    return (batch[""] for batch in batched_inputs(({"": image} for image in images), size))


def batched_inputs(images: Iterable[Mapping[str, Tensor]], size: int) -> Iterator[dict[str, Tensor]]:
    """The same, for images that each have several tensors."""
    for _, alike in itertools.groupby(images, key=lambda image: {name: own.shape for name, own in image.items()}):
        while batch := list(itertools.islice(alike, size)):
            yield {name: torch.stack([image[name] for image in batch]) for name in batch[0]}

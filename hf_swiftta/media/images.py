"""Images as people have them, turned into what a model takes."""

from __future__ import annotations

import base64
import glob
import io
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

ImageLike = Image.Image | str | os.PathLike[str]
T = TypeVar("T")

SUFFIXES = frozenset(
    {
        ".avif",
        ".bmp",
        ".gif",
        ".heic",
        ".jfif",
        ".jp2",
        ".jpeg",
        ".jpg",
        ".pgm",
        ".png",
        ".ppm",
        ".tif",
        ".tiff",
        ".webp",
    }
)
MAX_PIXELS = 80_000_000
_LABEL_FILE = re.compile(r"_gt(Fine|Coarse)?_(color|instanceIds|inv|label)")  # Cityscapes and ACDC


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in SUFFIXES


def is_label_name(name: str) -> bool:
    return bool(_LABEL_FILE.search(name))


def list_files(folder: str | os.PathLike[str], wanted: Callable[[str], bool]) -> list[Path]:
    """The files below a folder whose names are `wanted`, in natural order, less hidden ones."""
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder.")
    names = [
        name
        for name in glob.iglob("**", root_dir=root, recursive=True)
        if wanted(os.path.basename(name)) and not (root / name).is_dir()
    ]
    return [root / name for name in sorted(names, key=natural_order)]


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    """The images below a folder, in natural order, less hidden files and Cityscapes' or ACDC's labels."""
    if not (paths := list_files(folder, lambda name: is_image_name(name) and not is_label_name(name))):
        raise ValueError(f"{folder} holds no images. These are looked for: {' '.join(sorted(SUFFIXES))}.")
    return paths


def load_image(source: ImageLike) -> Image.Image:
    """An upright 8-bit RGB image. Transparent parts are white."""
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "the image"
    elif isinstance(source, (str, os.PathLike)):
        name = os.fspath(source)
    else:
        raise TypeError(f"Expected a PIL image or a path, got {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _as_rgb(source)
        with Image.open(Path(source).expanduser()) as image:
            return _as_rgb(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read {name}: {error}") from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it is {image.width} x {image.height}, and 1 to {MAX_PIXELS:,} pixels are accepted")
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its 32-bit values have no known range; convert it to 8 or 16 bits")
        image = Image.fromarray((values >> 8).astype(np.uint8))  # Pillow's own conversion clips at 255
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def thumbnail(image: Image.Image) -> str:
    """A small JPEG in base 64, for a page that needs no other file."""
    buffer = io.BytesIO()
    small = ImageOps.pad(image.reduce(max(1, min(image.size) // 300)), (200, 150), color="white")
    small.save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()


def spread(items: Sequence[T], most: int) -> Iterator[T]:
    """At most `most` items, evenly spaced."""
    count = min(most, len(items))
    return (items[index * len(items) // count] for index in range(count))


def batched(images: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Stack neighbouring images of one shape, `size` at most."""
    for _, alike in itertools.groupby(images, key=lambda image: image.shape):
        while batch := list(itertools.islice(alike, size)):
            yield torch.stack(batch)


def calibration_pixels(clean: Any, convert: Callable[[Image.Image], Tensor], most: int) -> Iterator[Tensor]:
    """Single images, (channels, height, width), from anything that `calibrate` takes."""
    if isinstance(clean, (str, os.PathLike)):
        clean = list_images(clean)
    elif isinstance(clean, Mapping) and "pixel_values" in clean:
        clean = [clean]
    elif isinstance(clean, Mapping):
        raise TypeError(f"Calibration takes one data set, got a mapping of {list(clean)}. Pass one of them.")
    if hasattr(clean, "__getitem__") and hasattr(clean, "__len__"):
        clean = spread(clean, most)
    elif not isinstance(clean, Iterable):
        raise TypeError(f"Calibration takes a folder, images, a Dataset or pixel batches, got {type(clean).__name__}.")
    return itertools.islice((image for item in clean for image in _pixels(item, convert)), most)


def _pixels(item: Any, convert: Callable[[Image.Image], Tensor]) -> Iterable[Tensor]:
    if isinstance(item, Mapping):  # a Dataset's row, or a processor's output
        key = next((key for key in ("pixel_values", "image", "img") if key in item), None)
        if key is None:
            raise ValueError(f"A row needs an 'image', 'img' or 'pixel_values' column, but has {list(item)}.")
        item = item[key]
        if key == "pixel_values" and isinstance(item, (list, np.ndarray)):
            item = torch.from_numpy(np.array(item))
    elif isinstance(item, (tuple, list)) and item:  # (image, label), or a batch of PIL images
        if all(isinstance(image, Image.Image) for image in item):
            return [convert(load_image(image)) for image in item]
        item = item[0]
    if isinstance(item, Tensor):
        return item if item.ndim == 4 else [item]
    return [convert(load_image(item))]

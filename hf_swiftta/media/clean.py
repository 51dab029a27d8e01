"""Clean data in any form, as the pixels to calibrate on."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .files import list_media, reader_for
from .footage import is_single, pictures_in, read_frames
from .images import spread
from .picture import Needs, Picture
from .urls import local_path

Inputs = Mapping[str, Tensor]  # one image's `pixel_values`, and any `pixel_mask`


def calibration_pixels(clean: Any, convert: Callable[[Picture], Inputs], needs: Needs, most: int) -> Iterator[Inputs]:
    """Single images, from anything that `calibrate` takes."""
    if isinstance(clean, (str, os.PathLike)):
        path = local_path(clean)
        if not path.exists():
            raise ValueError(f"{path} is not a folder or a file.")
        clean = list_media(path) if path.is_dir() else [path]
    elif isinstance(clean, Mapping) and "pixel_values" not in clean:
        raise TypeError(f"Calibration takes one data set, got a mapping of {list(clean)}. Pass one of them.")
    elif isinstance(clean, Mapping) or (is_single(clean) and getattr(clean, "ndim", 0) != 4):
        clean = [clean]
    share = most  # of one file, so that a long video leaves room for the others
    if hasattr(clean, "__getitem__") and hasattr(clean, "__len__"):
        clean, share = spread(clean, most), max(1, most // max(1, len(clean)))
    elif not isinstance(clean, Iterable):
        raise TypeError(
            f"Calibration takes a folder, a video, images, a Dataset or pixel batches, got {type(clean).__name__}."
        )
    images = (image for item in clean for image in _images(item, needs, share))
    return (convert(image) if isinstance(image, Picture) else image for image in itertools.islice(images, most))


def _images(item: Any, needs: Needs, share: int) -> Iterable[Inputs | Picture]:
    masks = item.get("pixel_mask") if isinstance(item, Mapping) else None
    if isinstance(item, Mapping):  # a Dataset's row, or a processor's output
        key = next((key for key in ("pixel_values", "image", "img") if key in item), None)
        if key is None:
            raise ValueError(f"A row needs an 'image', 'img' or 'pixel_values' column, but has {list(item)}.")
        item = item[key]
        if key == "pixel_values" and isinstance(item, (list, np.ndarray)):
            item = torch.from_numpy(np.array(item))
    elif isinstance(item, (tuple, list)) and item and not _is_batch(item):  # (image, label), or with a mask
        item, *rest = item
        if isinstance(item, Tensor):
            shape = (*item.shape[:-3], *item.shape[-2:])
            masks = next((other for other in rest if getattr(other, "shape", None) == shape), None)
    if isinstance(item, Tensor):
        inputs = {"pixel_values": item, **({} if masks is None else {"pixel_mask": torch.as_tensor(masks)})}
        if item.ndim != 4:
            return [inputs]
        if masks is not None and len(masks) != len(item):
            raise ValueError(f"pixel_mask has {len(masks)} rows for {len(item)} images.")
        return ({name: tensor[row] for name, tensor in inputs.items()} for row in range(len(item)))
    content = local_path(item) if isinstance(item, (str, os.PathLike)) else item
    if isinstance(content, bytes) or (isinstance(content, Path) and not content.is_dir()):
        reader = reader_for(content)
        chosen = set(spread(range(max(1, reader.count())), share))
        return (picture for _, picture in pictures_in(reader, needs, wanted=chosen.__contains__))
    return (frame.picture for frame in read_frames(item, needs))


def _is_batch(items: tuple[Any, ...] | list[Any]) -> bool:
    """An image and its mask are a pair of arrays too, but have another number of axes."""
    return all(isinstance(item, Image.Image) for item in items) or all(
        isinstance(item, np.ndarray) and item.ndim == items[0].ndim for item in items
    )

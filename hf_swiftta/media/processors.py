"""transformers' image processors: running one, and what it does to an image's size."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor


def preprocess(processor: Any, image: Image.Image, channels: int = 3) -> Tensor:
    """An RGB image as the processor's pixels, (channels, height, width)."""
    # The layout is stated, since the processor would take an image 1 or 3 pixels high for channels-first.
    values = np.atleast_3d(np.array(image.convert("L") if channels == 1 else image))
    return processor(values, input_data_format="channels_last", return_tensors="pt")["pixel_values"][0]


def black_and_white(processor: Any, channels: int) -> Tensor | None:
    """What a processor makes of them: (2, channels)."""
    if processor is None:
        return None
    made = [preprocess(processor, Image.new("RGB", (64, 64), colour), channels) for colour in ("black", "white")]
    return torch.stack([pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2] for pixels in made]).float()


def settings_of(processor: Any) -> dict[str, Any] | None:
    return None if processor is None else json.loads(processor.to_json_string())


def size_in(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    """The (height, width) that a processor with these settings gives every image, if it does."""
    size = settings.get("crop_size" if settings.get("do_center_crop") else "size")
    if size is None:
        return None
    if settings.get("crop_pct") and size.get("shortest_edge"):  # ConvNeXt's, which ResNet uses
        return size["shortest_edge"], size["shortest_edge"]
    return (size["height"], size["width"]) if size.get("height") else None


def output_size(processor: Any) -> tuple[int, int] | None:
    return size_in(
        {name: getattr(processor, name, None) for name in ("size", "crop_size", "do_center_crop", "crop_pct")}
    )


def plain(**settings: Any) -> Any:
    """A processor that only resizes, crops and normalises."""
    from transformers import ViTImageProcessorPil

    return ViTImageProcessorPil(**settings)


def resized(processor: Any, height: int, width: int) -> Any:
    """A processor like this one that gives this size, with no crop."""
    size = {"height": height, "width": width}
    if getattr(processor, "crop_pct", None):  # such a one takes no height and width
        kept = ("resample", "do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
        return plain(size=size, **{name: getattr(processor, name) for name in kept})
    processor = copy.deepcopy(processor)
    processor.do_resize, processor.size = True, type(processor.size)(**size)
    if getattr(processor, "do_center_crop", False):
        processor.do_center_crop = False
    return processor


def from_timm(data_config: Mapping[str, Any]) -> Any:
    """timm's own processor cannot be saved, so its steps are restated as one that can."""
    _, height, width = data_config["input_size"]
    outer = [int(side / (data_config.get("crop_pct") or 0.875)) for side in (height, width)]
    squashed = height != width or data_config.get("crop_mode") == "squash"
    return plain(
        size={"height": outer[0], "width": outer[1]} if squashed else {"shortest_edge": outer[0]},
        do_center_crop=True,
        crop_size={"height": height, "width": width},
        resample=Image.Resampling[data_config.get("interpolation", "bicubic").upper()],
        image_mean=list(data_config["mean"]),
        image_std=list(data_config["std"]),
    )

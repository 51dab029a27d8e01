"""timm's evaluation transform, as an image processor that can be saved and that needs no timm."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .picture import changed
from .scale import BYTE

_DEFAULTS = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
}


class TimmImageProcessor(transformers.ViTImageProcessorPil):
    """ViT's processor with timm's rounding. It is saved as ViT's with a `crop_mode`, so transformers loads it too."""

    crop_mode: str
    resizes_any_depth = True

    @classmethod
    def of(cls, data_config: Mapping[str, Any]) -> TimmImageProcessor:
        """From a model's `pretrained_cfg`, or what timm resolved of it."""
        config = {name: data_config.get(name) or default for name, default in _DEFAULTS.items()}
        _, height, width = config["input_size"]
        rows, columns = (int(side / config["crop_pct"]) for side in (height, width))
        if (resample := Image.Resampling.__members__.get(config["interpolation"].upper())) is None:
            names = ", ".join(Image.Resampling.__members__).lower()
            raise ValueError(f"This timm model's interpolation is {config['interpolation']!r}. Set one of {names}.")
        size = {"height": rows, "width": columns}
        if config["crop_mode"] == "border":
            size = {"max_height": rows, "max_width": columns}
        elif config["crop_mode"] != "squash" and rows == columns:
            size = {"shortest_edge": rows}
        return cls(
            size=size,
            do_center_crop=True,
            crop_size={"height": height, "width": width},
            crop_mode=config["crop_mode"],
            resample=resample,
            image_mean=list(config["mean"]),
            image_std=list(config["std"]),
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"image_processor_type": "ViTImageProcessor"}

    def resize(self, image: np.ndarray, size: Any, resample: Any = None, **_: Any) -> np.ndarray:
        own = np.array(image.shape[1:])
        if size.shortest_edge:
            sides = size.shortest_edge * own // own.min()
        elif size.max_height:
            sides = np.round(own / (own / (size.max_height, size.max_width)).max())
        elif self.do_center_crop and self.crop_mode != "squash":
            sides = np.round(own / (own / (size.height, size.width)).min())
        else:
            sides = np.array([size.height, size.width])
        height, width = map(int, sides)
        return np.moveaxis(changed(np.moveaxis(image, 0, 2), lambda own: own.resize((width, height), resample)), 2, 0)

    def center_crop(self, image: np.ndarray, size: Any, **_: Any) -> np.ndarray:
        """timm rounds half a pixel to the even offset, where transformers rounds it down."""
        fill = np.round(BYTE * np.array(self.image_mean)) if self.crop_mode == "border" else np.zeros(1)
        canvas = np.full((len(image), size.height, size.width), fill.reshape(-1, 1, 1), image.dtype)
        taken, put = [slice(None)], [slice(None)]
        for own, wanted in zip(image.shape[1:], canvas.shape[1:], strict=True):
            taken.append(slice(start := max(0, round((own - wanted) / 2)), start + wanted))
            put.append(slice(start := max(0, (wanted - own) // 2), start + own))
        canvas[tuple(put)] = image[tuple(taken)]
        return canvas

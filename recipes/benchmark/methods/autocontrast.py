"""Pillow's auto-contrast on each frame, then the unadapted model."""

from __future__ import annotations

from PIL import Image, ImageOps

from .ours import Source


class AutoContrast(Source):
    """It works on the image before the processor does, so the runner passes each through `shown_to`."""


def autocontrast(image: Image.Image) -> Image.Image:
    return ImageOps.autocontrast(image, cutoff=0.5, preserve_tone=True)


def shown_to(method: object, image: Image.Image) -> Image.Image:
    return autocontrast(image) if isinstance(method, AutoContrast) else image

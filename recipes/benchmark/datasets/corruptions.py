"""ImageNet-C's corruptions, made on the fly. The results are close to the published files, not equal."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageOps

STANDARD = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
UNITTA_ORDER = (
    *("motion_blur", "snow", "fog", "shot_noise", "defocus_blur", "contrast", "zoom_blur", "brightness", "frost"),
    *("elastic_transform", "glass_blur", "gaussian_noise", "pixelate", "jpeg_compression", "impulse_noise"),
)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")  # for tuning
CLEAN = "clean"
SIDE = 224


def centre_crop(image: Image.Image) -> Image.Image:
    """Resize to 256 and crop 224, as ImageNet-C's clean images were. An image of 224 x 224 is left alone."""
    if image.size == (SIDE, SIDE):
        return image
    return ImageOps.crop(ImageOps.fit(image, (256, 256), Image.Resampling.BILINEAR), (256 - SIDE) // 2)


def corrupt(image: Image.Image, name: str, severity: int, seed: int) -> Image.Image:
    if name == CLEAN:
        return image
    import imagecorruptions  # takes seconds

    # Most corruptions draw from NumPy's global generator; two take a seed of their own.
    outer = np.random.get_state()
    np.random.seed(seed)
    try:
        own_seed = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
        return Image.fromarray(imagecorruptions.corrupt(np.array(image), severity, name, **own_seed))
    finally:
        np.random.set_state(outer)

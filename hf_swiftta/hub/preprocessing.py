"""Loading an image processor: a model's, or the one whose settings a bank holds."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from typing import Any

import transformers
from pydantic import FiniteFloat

from ..config import MAX_SIDE
from . import configs
from .card import MODEL_CONFIG
from .manifest import damaged

NAME = "preprocessor_config.json"
NESTED = "processor_config.json"  # holds the same under "image_processor", and goes first
_SWITCHES = (
    "resize",
    "center_crop",
    "rescale",
    "normalize",
    "pad",
    "convert_rgb",
    "flip_channel_order",
    "reduce_labels",
)
_TYPES = {
    **dict.fromkeys([*(f"do_{name}" for name in _SWITCHES), "reduce_labels", "keep_aspect_ratio"], bool | None),
    **dict.fromkeys(["include_top", "rescale_offset", "default_to_square"], bool | None),
    **dict.fromkeys(["size", "crop_size", "pad_size"], int | list[int] | dict[str, int | None] | None),
    **dict.fromkeys(["image_mean", "image_std"], FiniteFloat | list[FiniteFloat] | None),
    **dict.fromkeys(["rescale_factor", "crop_pct"], FiniteFloat | None),
    **dict.fromkeys(["resample", "max_size", "size_divisor", "ensure_multiple_of"], int | None),
}


class _NeedsTorchvision(ValueError):
    """The processor is sound, and this installation cannot build it."""


def from_settings(settings: dict[str, Any] | None, where: str) -> Any:
    if settings is None:
        return None
    for key in ("size", "crop_size", "pad_size"):
        size = settings.get(key)
        for side in size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]:
            if side is not None and not (type(side) is int and 0 < side <= MAX_SIDE):
                raise damaged(where, f"image_processor.{key} must be 1 to {MAX_SIDE}, got {size!r:.80}")
    try:
        return load(settings, {}, f"the bank at {where}")
    except _NeedsTorchvision:
        raise
    except ValueError as error:
        kind, reason = settings.get("image_processor_type"), str(error).partition(": ")[2]
        cause = f"image_processor, a {kind!r:.80}, does not describe one of transformers' own ({reason:.200})"
        raise damaged(where, cause) from error


def load(settings: Mapping[str, Any], model_config: Mapping[str, Any], owner: str) -> Any:
    """With Pillow's backend where there is one, which gives the same numbers with or without torchvision.

    Settings that name no type of processor get that of `model_config`'s family.
    """
    # Before transformers 5.18, the name at the package's top level demands torchvision for any processor.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    def relevant(record: logging.LogRecord) -> bool:  # transformers advises torchvision even so
        return "requires torchvision" not in str(record.msg)

    files = {NAME: configs.typed(settings, _TYPES, f"The {NAME} of {owner}")}
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    log = logging.getLogger("transformers.utils.import_utils")
    log.addFilter(relevant)
    try:
        with configs.copied(files | {MODEL_CONFIG: model_config}) as scratch:
            return AutoImageProcessor.from_pretrained(scratch, backend="pil", trust_remote_code=False)
    except (ValueError, ImportError, TypeError, OSError, AttributeError) as error:
        cause = str(error).replace(str(scratch), "it")
        if "torchvision" in cause.lower() or ("Unrecognized image processor" in cause and _is_stub(str(kind))):
            raise _NeedsTorchvision(
                f"The image processor of {owner} needs torchvision, which cannot be imported. Install the release of "
                "torchvision that goes with your torch."
            ) from error
        raise ValueError(f"Cannot build the image processor of {owner}. Check its {NAME}: {cause:.300}") from error
    finally:
        log.removeFilter(relevant)


def _is_stub(kind: str) -> bool:
    """Whether transformers knows this processor, and passed it over for want of a library."""
    family = re.split("ImageProcessor|FeatureExtractor", kind)[0]
    return getattr(getattr(transformers, f"{family}ImageProcessorPil", None), "is_dummy", False)

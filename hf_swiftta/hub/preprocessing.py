"""Loading an image processor: a model's, or the one whose settings a bank holds."""

from __future__ import annotations

import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers

from ..config import MAX_SIDE
from .manifest import damaged

FILES = ("preprocessor_config.json", "processor_config.json")  # the second holds it under "image_processor"


class _NeedsTorchvision(ValueError):
    """The processor is sound, and this installation cannot build it."""


def described_in(path: Path | None) -> bool:
    """Whether one of `FILES` describes an image processor."""
    return path is not None and (path.name == FILES[0] or b'"image_processor"' in path.read_bytes())


def from_settings(settings: dict[str, Any] | None, where: str) -> Any:
    if settings is None:
        return None
    for key in ("size", "crop_size", "pad_size"):
        size = settings.get(key)
        for side in size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]:
            if side is not None and not (type(side) is int and 0 < side <= MAX_SIDE):
                raise damaged(where, f"image_processor.{key} must be 1 to {MAX_SIDE}, got {size!r:.80}")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, FILES[0]).write_text(json.dumps(settings))
        try:
            return load(scratch, f"the bank at {where}")
        except _NeedsTorchvision:
            raise
        except (ValueError, TypeError, OSError, AttributeError) as error:
            kind = settings.get("image_processor_type")
            reason = str(error).replace(scratch, "it")
            cause = f"image_processor, a {kind!r:.80}, does not describe one of transformers' own ({reason:.200})"
            raise damaged(where, cause) from error


def load(name: str, owner: str, **arguments: Any) -> Any:
    """With Pillow's backend where there is one, which gives the same numbers with or without torchvision."""
    # Before transformers 5.18, the name at the package's top level demands torchvision for any processor.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    def relevant(record: logging.LogRecord) -> bool:  # transformers advises torchvision even so
        return "requires torchvision" not in str(record.msg)

    log = logging.getLogger("transformers.utils.import_utils")
    log.addFilter(relevant)
    try:
        return AutoImageProcessor.from_pretrained(name, backend="pil", trust_remote_code=False, **arguments)
    except (ValueError, ImportError) as error:
        cause = str(error).replace(name, "").lower()
        if not ("torchvision" in cause or ("unrecognized image processor" in cause and _is_stub(name, arguments))):
            raise
        raise _NeedsTorchvision(
            f"The image processor of {owner} needs torchvision, which cannot be imported. Install the release of "
            "torchvision that goes with your torch."
        ) from error
    finally:
        log.removeFilter(relevant)


def _is_stub(name: str, arguments: dict[str, Any]) -> bool:
    """Whether transformers knows this processor, and passed it over for want of a library."""
    settings = transformers.ImageProcessingMixin.get_image_processor_dict(name, **arguments)[0]
    kind = str(settings.get("image_processor_type") or settings.get("feature_extractor_type"))
    family = re.split("ImageProcessor|FeatureExtractor", kind)[0]
    return getattr(getattr(transformers, f"{family}ImageProcessorPil", None), "is_dummy", False)

"""What files' names say: their order, and what they claim to be."""

from __future__ import annotations

import os
import re
from decimal import Decimal
from pathlib import PurePath
from typing import Any

IMAGE_SUFFIXES = frozenset(
    ".apng .avif .bmp .gif .heic .heif .hif .jfif .jp2 .jpeg .jpg .mpo .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"})
_LABEL_FILE = re.compile(r"_gt(Fine|Coarse|_ref)?_(color|instance|inv|label|panoptic)")  # Cityscapes and ACDC
_NUMBER = re.compile(r"((?:(?<![^_=])-)?\d+(?:\.\d+)*)")  # a hyphen is a minus only at the start, or after _ or =
_SUFFIX = re.compile(r"\.\d?[a-z][a-z\d]*$")


def natural_order(name: str) -> tuple[list[Any], str]:
    """A sort key for a path that puts `frame2` before `frame10`, `t0.25` before `t0.5`, and `1.2.9` before `1.2.10`."""

    def number(text: str) -> list[Decimal]:
        return [Decimal(part) for part in (text.split(".") if text.count(".") > 1 else [text])]

    parts = PurePath(_SUFFIX.sub("", name.casefold())).parts
    return [[number(text) if index % 2 else text for index, text in enumerate(_NUMBER.split(p))] for p in parts], name


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES


def is_video_name(name: str) -> bool:
    return not name.startswith(".") and os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES


def is_label_name(name: str) -> bool:
    return bool(_LABEL_FILE.search(name))

"""Calibrations that come with the package. Each is a bank with no experts, under `hf_swiftta/sources`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..engine import Engine
from ..media.processors import size_in
from ..source import Calibration
from . import folder, manifest
from .fingerprint import Fingerprint
from .format import decode

SOURCES = Path(__file__).parent.parent / "sources"
_SHAPES_THE_PIXELS = ("do_normalize", "image_mean", "image_std")


def calibration_for(engine: Engine, fingerprint: Fingerprint, processor: dict[str, Any] | None) -> Calibration | None:
    """Models are recognised by their weights, so a local copy is too. Other preprocessing needs its own statistics."""
    for path in sorted(SOURCES.glob(f"*/{manifest.NAME}")):
        listed = manifest.read(path)
        expected = listed.image_processor or {}
        same_pixels = processor is None or _pixels(processor) == _pixels(expected)
        if (
            listed.base.fingerprint == fingerprint.signs
            and same_pixels
            and [key for key, _ in listed.layout] == list(engine.targets.norms)
        ):
            package = folder.read(path.parent)
            if package.fingerprint().matches(fingerprint):
                return decode(package, engine).calibration
    return None


def _pixels(processor: dict[str, Any]) -> list[Any]:
    return [size_in(processor), *map(processor.get, _SHAPES_THE_PIXELS)]

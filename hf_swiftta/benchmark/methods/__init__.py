"""The methods that a recipe can run, by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ...config import SwiTTAConfig
from ...wrapper import SwiTTAWrapper
from .base import Method
from .cotta import CoTTA
from .ours import Source, SwiTTA
from .tent import Tent

BASELINES: dict[str, type[Method]] = {"source": Source, "tent": Tent, "cotta": CoTTA}
OURS: dict[str, Callable[..., SwiTTAConfig]] = {"swiftta": SwiTTAConfig, "swiftta-paper": SwiTTAConfig.paper}


def is_random(name: str) -> bool:
    return name in BASELINES and BASELINES[name].random


def build(name: str, fields: Mapping[str, Any], seed: int, load: Callable[[SwiTTAConfig], SwiTTAWrapper]) -> Method:
    """A method on a model of its own, which `load` brings. Ours come uncalibrated, unless a calibration ships."""
    if name in OURS:
        return SwiTTA(load(OURS[name](**fields)))
    parameters = inspect.signature(BASELINES[name]).parameters.values()
    known = [parameter.name for parameter in parameters if isinstance(parameter.default, float)]
    for field, value in fields.items():
        if field not in known or not isinstance(value, (int, float)):
            raise ValueError(f"Cannot set {name}.{field} to {value!r}. Its settings are numbers: {known}.")
    arguments = {"model": load(SwiTTAConfig()).model, **fields, **({"seed": seed} if is_random(name) else {})}
    return BASELINES[name](**arguments)

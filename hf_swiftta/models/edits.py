"""A plain copy of a model, with an expert written into it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import hooks
from ..padding import pasted, windows
from .calling import unwrapped
from .points import Point, on_first, on_values


class Value(NamedTuple):
    """One of the model's tensors, and what it becomes."""

    tensor: Tensor
    new: Tensor


class Shift(NamedTuple):
    """What is added to each channel at a point, where the model has no bias to hold it."""

    point: Point
    values: Tensor


Edit = Value | Shift


def edited_copy(model: nn.Module, edits: Iterable[Edit]) -> Any:
    copies: dict[int, Any] = {}
    edited = copy.deepcopy(model, copies)
    hooks.uninstall(edited)
    for edit in edits:
        if isinstance(edit, Value):
            copies[id(edit.tensor)].copy_(edit.new.view_as(edit.tensor))
        else:
            point = copy.deepcopy(edit.point, copies)
            add = point.module.register_forward_hook if point.after else point.module.register_forward_pre_hook
            add(partial(_shifted, point, edit.values))
    return edited


def change_pixels(model: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Make the model pass its images through `change` first, without their padding."""
    model.register_forward_pre_hook(partial(_changed, change), with_kwargs=True)


def _changed(
    change: Callable[[Tensor], Tensor], model: nn.Module, arguments: hooks.Arguments, keywords: dict[str, Any]
) -> tuple[Any, Any]:
    given = dict(zip(inspect.signature(unwrapped(model).forward).parameters, arguments, strict=False)) | keywords
    pixels = arguments[0] if arguments else keywords["pixel_values"]
    pixels = pasted(pixels, [(window, change(pixels[window])) for window in windows(given)])
    return ((pixels, *arguments[1:]), keywords) if arguments else ((), keywords | {"pixel_values": pixels})


def _shifted(point: Point, values: Tensor, _: nn.Module, arguments: hooks.Arguments, output: Any = None) -> Any:
    def add(hidden: Tensor) -> Tensor:
        return hidden + point.spread(values[None].to(hidden), hidden)

    return on_values(add, output) if point.after else on_first(add, arguments)

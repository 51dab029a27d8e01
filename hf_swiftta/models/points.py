"""A place in a model where a tensor passes, and how that tensor is laid out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from ..hooks import Arguments, Taps

Change = Callable[[Tensor], Tensor | None]


@dataclass(frozen=True)
class Point:
    """A module's first argument, or its output.

    Along `image_axis` the images follow one another, each with one entry or, as in windowed attention, with several.
    """

    module: nn.Module
    after: bool
    channels: int
    channel_axis: int
    image_axis: int = 0

    def tap(self, taps: Taps, change: Change) -> None:
        """Show the tensor to `change`, which returns a replacement or None."""
        if self.after:
            taps.after[self.module].append(change)
        else:
            taps.before[self.module].append(partial(on_first, change))

    def tokens(self, hidden: Tensor, images: int) -> Tensor:
        """The tensor as (images, positions, channels)."""
        return hidden.movedim((self.image_axis, self.channel_axis), (0, -1)).reshape(images, -1, self.channels)

    def spread(self, values: Tensor, hidden: Tensor) -> Tensor:
        """A value for each image and channel, (images, channels), in a shape that broadcasts over the tensor."""
        if len(values) not in (1, entries := hidden.shape[self.image_axis]):
            values = values.repeat_interleave(entries // len(values), dim=0)
        shape = [1] * hidden.ndim
        shape[self.image_axis], shape[self.channel_axis] = values.shape
        return (values if self.image_axis < self.channel_axis % hidden.ndim else values.T).reshape(shape)


def on_first(change: Change, arguments: Arguments) -> Arguments | None:
    changed = change(arguments[0])
    return None if changed is None else (changed, *arguments[1:])

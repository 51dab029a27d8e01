"""Where the images lie in a padded batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

#: Indexes a batch, (images, channels, height, width), and keeps its four axes.
Window = tuple[slice, slice, slice, slice]
_ALL = slice(None)


def checked_mask(mask: object, pixels: Tensor) -> Tensor | None:
    """A `pixel_mask` as whole numbers on the pixels' device, or None if it marks no padding."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"pixel_mask must be a torch.Tensor, got {type(mask).__name__}.")
    if mask.shape != (expected := (len(pixels), *pixels.shape[2:])):
        raise ValueError(f"pixel_mask must have the shape {expected} to go with pixel_values, got {tuple(mask.shape)}.")
    if (image := mask == 1).all():
        return None
    rows, columns = image.any(2), image.any(1)
    starts = [(seen[:, 1:] > seen[:, :-1]).sum(1) + seen[:, 0] for seen in (rows, columns)]
    whole = (mask == (rows[:, :, None] & columns[:, None])).flatten(1).all(1) & (starts[0] == 1) & (starts[1] == 1)
    if not whole.all():
        raise ValueError(
            "pixel_mask must be 1 on one rectangle, the image, and 0 on its padding. "
            f"It is not so for images {(~whole).nonzero().flatten().tolist()}."
        )
    return image.to(pixels.device, torch.long)


def windows(inputs: Mapping[str, Tensor]) -> list[Window]:
    """One for each image; or with no `pixel_mask`, one for the whole batch."""
    if (mask := inputs.get("pixel_mask")) is None:
        return [(_ALL, _ALL, _ALL, _ALL)]
    spans = ([_span(seen) for seen in mask.any(axis).tolist()] for axis in (2, 1))
    return [(slice(row, row + 1), _ALL, down, across) for row, (down, across) in enumerate(zip(*spans, strict=True))]


def _span(seen: list[bool]) -> slice:
    return slice(start := seen.index(True), start + sum(seen))


def pasted(pixels: Tensor, parts: Sequence[tuple[Window | slice, Tensor]]) -> Tensor:
    """The batch with other contents in some windows."""
    if len(parts) == 1 and parts[0][1].shape == pixels.shape:
        return parts[0][1]
    pixels = pixels.clone() if parts else pixels
    for window, part in parts:
        pixels[window] = part
    return pixels


def mirrored(pixels: Tensor, height: int, width: int) -> Tensor:
    """Images that are reflected downwards and to the right, as often as it takes to fill this size."""
    for axis, size in ((2, height), (3, width)):
        places = torch.arange(size, device=pixels.device) % (period := 2 * pixels.shape[axis])
        pixels = pixels.index_select(axis, torch.minimum(places, period - 1 - places))
    return pixels

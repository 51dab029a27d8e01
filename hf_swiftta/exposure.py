"""Exposure: a dark or faint frame is cleaned and brought back to the range of clean ones, before anything else.

It is decided for each frame alone, and has nothing to learn.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from .numerics import full_precision
from .routing.scenes import blank
from .spectrum import dct_matrix

CUTOFF = 0.005  # of a frame's pixels, at either end, lie outside its range
SAMPLED_SIDE = 64  # a range is read from about this many pixels each way
RAREST, FAINTEST = 0.02, 0.6  # clean frames have at least the range of this centile, or this share of the median's
FAINTEST_FOG = 0.35  # that share, for a model that does better on fog as it is than with the veil taken away
BEGINS, COMPLETE = 0.9, 0.7  # the correction fades in between these shares of that range
WIDEST, MOST_GAIN, LEAST_GAMMA = 0.92, 64, 0.4
WHITE_BALANCE = 0.3  # of the way to the clean frames' mean colour. The rest of a cast is likelier to be content
BLOCK = 8  # of the denoiser. Four grids of such blocks overlap
THRESHOLD = 2.25  # of the denoiser, in deviations of the noise


@dataclass(frozen=True)
class Exposure:
    """What clean frames are like, on a scale from black, 0, to white, 1."""

    black: Tensor  # (C,): as pixel values
    white: Tensor  # (C,)
    colour: Tensor  # (C,): the mean
    usual: Tensor  # (): the median range of brightness
    least: Tensor  # (): the range that nearly all reach
    peak: Tensor | None = None  # (): the brightness that nearly all reach, if `least` is too low to tell the dark

    @staticmethod
    def shapes(channels: int) -> dict[str, tuple[int, ...]]:
        return {"black": (channels,), "white": (channels,), "colour": (channels,), "usual": (), "least": ()}

    @classmethod
    def fit(cls, samples: Tensor, ends: Tensor | None, bears_fog: bool = False) -> Exposure:
        """From `sample` of clean frames. `ends`, (2, C), is black and white; by default, the extremes seen."""
        black, white = (samples.amin((0, 2)), samples.amax((0, 2))) if ends is None else ends
        white = torch.where(white == black, black + 1, white)
        values = (samples - black[:, None]) / (white - black)[:, None]
        low, high = _ends(values)
        usual = (high - low).median()
        least = torch.minimum((high - low).quantile(RAREST), (FAINTEST_FOG if bears_fog else FAINTEST) * usual)
        peak = torch.minimum(high.quantile(RAREST), torch.maximum(values.mean(), FAINTEST * usual))
        return cls(black.contiguous(), white, values.mean((0, 2)), usual, least, peak if bears_fog else None)

    def __call__(self, pixels: Tensor, empty: Tensor) -> tuple[Tensor, Tensor]:
        """The frames, (images, C, H, W), and how fully each was corrected, from 0 to 1. At 0, no bit changes.

        `empty`, (images,), marks those that hold nothing to bring out.
        """
        black, span = self.black[:, None], (self.white - self.black)[:, None]
        low, high = _ends((sample(pixels) - black) / span)
        reached = (high - low) / self.least
        reached = reached if self.peak is None or self.peak <= 0 else torch.minimum(reached, high / self.peak)
        strength = ((BEGINS - reached) / (BEGINS - COMPLETE)).nan_to_num(0).clamp(0, 1)
        strength = strength * ~empty
        rows = strength.nonzero().flatten().tolist()
        black, span = (term[..., None].to(pixels.device) for term in (black, span)) if rows else (black, span)
        pixels = pixels.clone() if rows else pixels
        for row in rows:
            frame = (pixels[row].float() - black) / span
            pixels[row] = black + span * frame.lerp(self._lift(denoise(frame)), float(strength[row]))
        return pixels, strength

    def correct(self, pixels: Tensor) -> Tensor:
        """The frames alone, for an exported expert."""
        with full_precision(pixels):
            return self(pixels, blank(pixels))[0]

    def _lift(self, frame: Tensor) -> Tensor:
        """The gain that restores the range or the brightness, whichever is more; then a gamma for what is missing."""
        colour, own = self.colour.clamp_min(0.01), sample(frame[None])
        cast = (colour / colour.mean()) / _shares(own.mean(2)[0].clamp_min(0) + 0.005)
        balance, level = cast**WHITE_BALANCE, colour.mean().clamp(max=0.99)
        own = own * balance[:, None]
        (low,), (high,) = _ends(own)
        mean, extent = own.mean(), (high - low).clamp_min(1e-6)
        gain = torch.maximum(self.usual / extent, level / mean.clamp_min(1e-6))
        gain = torch.minimum(gain, WIDEST / extent).clamp(max=MOST_GAIN)
        margin = (1 - WIDEST) / 2
        shift = (level - gain * mean).clamp(margin - gain * low, 1 - margin - gain * high)
        gamma = (level.log() / (gain * own + shift).clamp(0.001, 0.999).mean().log()).clamp(LEAST_GAMMA, 1)
        # The veil that is taken away has the frame's own colour. A grey one would leave that to be amplified.
        shifts = shift + gain * low * (1 - _shares(own.mean(2)[0].clamp_min(1e-6)))
        gains, shifts = (term[:, None, None].to(frame.device) for term in (gain * balance, shifts))
        return (gains * frame + shifts).clamp(0, 1) ** float(gamma)


def sample(pixels: Tensor) -> Tensor:
    """Evenly spaced pixels, on the host: (images, C, H, W) to (images, C, SAMPLED_SIDE ** 2)."""
    return torch.nn.functional.interpolate(pixels, SAMPLED_SIDE, mode="nearest-exact").flatten(2).float().cpu()


def _ends(samples: Tensor) -> Tensor:
    """Each frame's darkest and brightest, bar the cut-off: (images, C, pixels) to (2, images)."""
    brightness, outside = samples.mean(1), 1 + int(CUTOFF * samples.shape[2])
    return torch.stack([brightness.topk(outside, largest=largest).values[:, -1] for largest in (False, True)])


def _shares(colour: Tensor) -> Tensor:
    return colour / colour.mean()


def denoise(frame: Tensor) -> Tensor:
    """Shrink the small DCT coefficients of overlapping blocks: (C, H, W) to the same.

    Gain amplifies a sensor's noise with the picture. Its level is read from the middle frequencies of the
    flattest quarter of the blocks, since resizing and compression have taken some of the highest away.
    """
    channels, height, width = frame.shape
    colours, waves = dct_matrix(channels).to(frame.device), dct_matrix(BLOCK).to(frame.device)
    waves, order = torch.kron(waves, waves), (torch.arange(BLOCK)[:, None] + torch.arange(BLOCK)).flatten()
    half, middle = BLOCK // 2, (order >= 5) & (order <= 8)
    padded = pad(frame, (half, half + -width % BLOCK, half, half + -height % BLOCK), mode="replicate")
    planes = torch.einsum("dc,chw->dhw", colours, padded)

    def blocks(of: Tensor, top: int, left: int) -> Tensor:
        return of[:, top:, left:].unfold(1, BLOCK, BLOCK).unfold(2, BLOCK, BLOCK)

    noise = (blocks(planes, half, half).flatten(3) @ waves[middle].T).square().mean(3).flatten(1).quantile(0.25, dim=1)
    limit, summed = (THRESHOLD**2 * noise[:, None, None, None]).square() + 1e-30, torch.zeros_like(planes)
    for top, left in itertools.product((0, half), repeat=2):
        coefficients = blocks(planes, top, left).flatten(3) @ waves.T
        power = coefficients.square().square_()
        kept = power.div_(power + limit)
        kept[..., 0] = 1
        blocks(summed, top, left).add_((kept.mul_(coefficients) @ waves).unflatten(3, (BLOCK, BLOCK)))
    return torch.einsum("dc,dhw->chw", colours, summed[:, half : half + height, half : half + width] / 4)

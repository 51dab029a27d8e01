"""Tone mapping of HDR video (ITU-R BT.2100) to the SDR that models are trained on.

FFmpeg's filters do not serve: PyAV's wheels lack `zscale`, and `scale` takes seconds to set up for each file.
"""

from __future__ import annotations

from functools import cache

import av
import numpy as np
from PIL import Image, ImageFilter

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
WHITE = 203  # nits of diffuse white (ITU-R BT.2408)
KNEE = 0.5  # the share of white's light up to which SDR shows the same. Brighter parts are compressed
_EXACT = 0x42002  # swscale's BILINEAR | FULL_CHR_H_INT | ACCURATE_RND. Its default is two levels too low
_GRID = 65  # points on each axis of the look-up table
_BT2020 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))  # to BT.709
_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983))
_OTHER_PRIMARIES = {1: np.eye(3), 12: np.array(_P3)}


def tone_mapped(frame: av.VideoFrame) -> np.ndarray:
    """A PQ or HLG frame as 8-bit RGB."""
    signal = Image.fromarray(frame.to_ndarray(format="rgb24", interpolation=_EXACT))
    return np.array(signal.filter(_table(frame.color_trc, frame.color_primaries)))


@cache
def _table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    signal = np.indices((_GRID,) * 3)[::-1].reshape(3, -1).T / (_GRID - 1)  # red changes fastest
    nits = _pq_nits(signal) if transfer == PQ else _hlg_nits(signal)
    light = (nits / WHITE @ np.transpose(_OTHER_PRIMARIES.get(primaries, _BT2020))).clip(0)
    peak = light.max(1, keepdims=True).clip(KNEE)  # one gain for all three keeps the hue
    light *= (1 - (1 - KNEE) ** 2 / (peak + 1 - 2 * KNEE)) / peak
    return ImageFilter.Color3DLUT(_GRID, (light ** (1 / 2.4)).astype(np.float32))


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    power = signal ** (1 / 78.84375)
    return 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """On the reference display, whose peak is 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return 1000 * scene * (scene @ (0.2627, 0.6780, 0.0593))[:, None] ** 0.2

"""Which images an expert has learnt from, so that a merge can tell what two experts both inherited.

Each image gets a hash that looks uniform in [0, 1), and an expert keeps its lowest: a bottom-k MinHash sketch.
The lowest hashes of two experts together are a fair sample of all their images. Hashes come from the images and not
from chance or the machine, so a resumed run makes the same ones.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

KEPT = 2048  # counts are exact up to so many images, and good to about 1% of their sum beyond


def empty() -> Tensor:
    return torch.zeros(0, dtype=torch.float64)


def after(hashes: Tensor, learnt: int, thumbnails: Tensor) -> Tensor:
    """The hashes of an expert that had `learnt` from so many images, and now from those with these thumbnails."""
    new = [
        _hashed(b"%d:" % n + thumbnail.tobytes()) / 2**53
        for n, thumbnail in enumerate(thumbnails.contiguous().numpy(), learnt)
    ]
    if len(hashes) == KEPT and min(new) > hashes[-1]:
        return hashes
    return union(hashes, torch.tensor(new, dtype=torch.float64))


def made_up(images: int, seed: bytes) -> Tensor:
    """Hashes for images of which only the number is known. The same seed gives the same ones."""
    generator = torch.Generator().manual_seed(_hashed(seed))
    hashes = torch.rand(min(images, KEPT), generator=generator, dtype=torch.float64)
    return union(hashes * KEPT / max(images, KEPT), empty())


def union(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([first, second]).unique()[:KEPT].clone()


def shared(first: Tensor, first_images: int, second: Tensor, second_images: int) -> int:
    """How many images two experts have in common, given each one's hashes and its number of images."""
    sample = union(first, second)
    in_first, in_second = torch.isin(sample, first), torch.isin(sample, second)
    both, fewer = int((in_first & in_second).sum()), min(first_images, second_images)
    if not both:
        return 0
    if (in_second if first_images <= second_images else in_first).all():
        return fewer
    return min(fewer, round(both * (first_images + second_images) / (len(sample) + both)))


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 11

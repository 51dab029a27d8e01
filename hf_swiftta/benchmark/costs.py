"""Peak memory of a piece of work."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """In bytes, once the block has ended: what CUDA allocated if it is in use, or else the process's resident size."""
    peak, done, process = [0], threading.Event(), psutil.Process()

    def sample() -> None:
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    if on_gpu := torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()
        peak[0] = torch.cuda.max_memory_allocated() if on_gpu else max(peak[0], process.memory_info().rss)

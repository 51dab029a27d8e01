"""One pass over a stream of photos: a method, and whatever reworks its outputs."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from ...backbones import backbone_for
from ...hooks import Arguments
from ...media.images import batched
from ..costs import peak_memory
from ..datasets.photo_stream import Stream
from ..methods.autocontrast import shown_to
from ..methods.base import as_output
from ..methods.ours import Source

Trace = dict[str, Tensor]
MOST_DESCRIPTORS = 8000  # evenly spaced, for the distance matrix and the routing accuracy


def run(
    method: Any,
    refiners: Mapping[str, Callable[[Tensor, Tensor], Tensor]],
    stream: Stream,
    convert: Callable[[Image.Image], Tensor],
    batch_size: int,
    progress: tqdm,
) -> tuple[Trace, dict[str, Trace]]:
    """The traces of a method and of its refiners: each image's class and route, and the cost."""
    rows: list[Tensor] = []
    refined: dict[str, list[Tensor]] = defaultdict(list)
    seconds, extra = 0.0, dict.fromkeys(refiners, 0.0)
    stride = -(-(stream.length + stream.clean_after) // MOST_DESCRIPTORS)
    unadapted = backbone_for(method.model) if type(method) is Source else None
    descriptors: list[Tensor] = []
    batch_start = 0
    with peak_memory() as peak, _head_input(unadapted.model if unadapted else None) as features:
        for pixels in batched((convert(shown_to(method, image)) for image in stream.images()), batch_size):
            start = time.perf_counter()
            out = as_output(method(pixels))
            answers = (out.logits.argmax(1), out.expert_ids)
            rows.append(torch.stack([answer.cpu() for answer in answers]))
            seconds += time.perf_counter() - start
            for name, refine in refiners.items():
                start = time.perf_counter()
                with torch.autocast(pixels.device.type, enabled=False):
                    refined[name].append(refine(out.logits, features[0] if features else out.logits).argmax(1).cpu())
                extra[name] += time.perf_counter() - start
            if unadapted and len(described := pixels[-batch_start % stride :: stride]):
                with torch.no_grad(), torch.autocast(pixels.device.type, enabled=False):
                    descriptors.extend(unadapted.describe_glance(described, unadapted.glance(described)).cpu())
            batch_start += len(pixels)
            progress.update(len(pixels))

    def trace(predicted: Tensor, routes: Tensor, seconds: float) -> Trace:
        costs = {"seconds": torch.tensor(seconds), "peak_bytes": torch.tensor(peak[0])}
        return {"predicted": predicted.clone(), "routes": routes.clone(), **costs}

    predicted, routes = torch.cat(rows, dim=1)
    own = trace(predicted, routes, seconds)
    if descriptors:
        own |= {"descriptors": torch.stack(descriptors), "described": torch.arange(0, len(routes), stride)}
    results = {name: torch.cat(parts) for name, parts in refined.items()}
    return own, {name: trace(result, routes, seconds + extra[name]) for name, result in results.items()}


@contextmanager
def _head_input(model: nn.Module | None) -> Iterator[list[Tensor]]:
    """The latest input of the model's last linear layer, if it has one."""
    features: list[Tensor] = []

    def keep(_: nn.Module, arguments: Arguments) -> None:
        features[:] = [arguments[0].flatten(1)]

    heads = [module for module in (model.modules() if model else ()) if isinstance(module, nn.Linear)][-1:]
    handles = [head.register_forward_pre_hook(keep) for head in heads]
    try:
        yield features
    finally:
        for handle in handles:
            handle.remove()

"""The suite's streams through one backbone. The wrapper is used through its public API alone."""

from __future__ import annotations

import itertools
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper

from ..methods.autocontrast import autocontrast
from ..methods.recentre import Recentre
from .backbone import BATCH, Backbone
from .streams import Stream, picture


def rows(
    backbone: Backbone, streams: Iterable[Stream], fields: Mapping[str, Any], given_shares: bool
) -> Iterator[dict[str, Any]]:
    """A row a stream. With `given_shares`, the wrapper is told each stream's true class shares."""
    fields = {"input_size": [backbone.side] * 2, **fields}  # A model's own size can be far slower to trace at.
    for source, group in itertools.groupby(streams, lambda stream: stream.source):
        head = backbone.head(source)
        model = backbone.with_head(head)
        calibrated = SwiTTAWrapper(model, SwiTTAConfig(**fields), image_processor=backbone.processor)
        with warnings.catch_warnings(action="ignore"):  # of few images
            calibrated.calibrate([picture(frame) for frame in source.calibration])
        for stream in group:
            labels = torch.tensor([frame.label for frame in stream.frames])
            shares = {label: float(count) for label, count in Counter(labels.tolist()).items()}
            config = SwiTTAConfig(**{**fields, "class_shares": shares} if given_shares else fields)
            wrapper = SwiTTAWrapper(model, config, image_processor=backbone.processor)
            wrapper.merge(calibrated)
            recentre = Recentre()
            recentre.calibrate(head(backbone.features(source.calibration)))
            ours, cost = _adapted(wrapper, backbone, stream)
            logits = {
                "unadapted": head(backbone.features(stream.frames)),
                "autocontrast": head(backbone.features(stream.frames, autocontrast)),
                "recentre": recentre(head(backbone.features(stream.frames))),
                "ours": ours,
            }
            wrong = {name: (own.argmax(1) != labels)[len(labels) // 2 :].float() for name, own in logits.items()}
            gains = wrong["unadapted"] - wrong["ours"]
            yield {
                "model": backbone.spec,
                "stream": stream.name,
                "mix": stream.mix,
                "clean": stream.clean,
                "errors": {name: round(100 * float(own.mean()), 2) for name, own in wrong.items()},
                "noise": round(100 * 1.96 * float(gains.std()) / len(gains) ** 0.5, 2),
                "experts": sum(1 + len(expert.merged) for expert in wrapper.experts),
                "cost": round(cost, 2),
            }
    backbone.save_features()


def _adapted(wrapper: SwiTTAWrapper, backbone: Backbone, stream: Stream) -> tuple[Tensor, float]:
    """The wrapper's logits, and its processor time in plain passes. The plain pass is timed on one batch."""
    batches = backbone.pixels([picture(frame) for frame in stream.frames]).split(BATCH)
    start = time.process_time()
    logits = torch.cat([wrapper(pixels).logits.float() for pixels in batches])
    middle = time.process_time()
    with torch.no_grad():
        wrapper.model(batches[0])
    plain = (time.process_time() - middle) / len(batches[0])
    return logits, (middle - start) / len(logits) / plain

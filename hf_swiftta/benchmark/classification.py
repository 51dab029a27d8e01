"""Running a method over a stream of photos, and scoring it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..hub.card import table
from ..images import batched
from .corruptions import CLEAN, EXTRA, STANDARD
from .imagenet import Stream
from .methods import Method
from .metrics import purity

Trace = dict[str, Tensor]


def run(method: Method, stream: Stream, convert: Callable[[Image.Image], Tensor], batch_size: int, title: str) -> Trace:
    """Each image's predicted class, before and after CFA, and its route; and the seconds spent in the method."""
    rows, seconds = [], 0.0
    with tqdm(total=len(stream.samples), desc=title, unit="image") as progress:
        for pixels in batched(map(convert, stream.images()), batch_size):
            start = time.perf_counter()
            out = method(pixels)
            rows.append(
                torch.stack([t.cpu() for t in (out.logits.argmax(1), out.frame_logits.argmax(1), out.expert_ids)])
            )
            seconds += time.perf_counter() - start
            progress.update(len(pixels))
    predicted, alone, routes = (row.clone() for row in torch.cat(rows, dim=1))
    return {"predicted": predicted, "alone": alone, "routes": routes, "seconds": torch.tensor(seconds)}


def score(stream: Stream, traces: Mapping[str, Trace]) -> dict[str, dict[str, Any]]:
    """Errors in percent. A method whose CFA changed any answer gets a second row, without it."""
    labels = torch.tensor([sample.label for sample in stream.samples])
    domains = [sample.domain for sample in stream.samples]
    late = torch.arange(len(labels)) >= len(labels) // 2
    parts = {
        name: torch.tensor([domain == name for domain in domains])
        for name in (*STANDARD, *EXTRA, CLEAN)
        if name in domains
    }
    rows = {}
    for name, trace in traces.items():
        answers = {name: trace["predicted"]}
        if not torch.equal(trace["predicted"], trace["alone"]):
            answers[f"{name}, CFA off"] = trace["alone"]
        for title, predicted in answers.items():
            wrong = 100 * (predicted != labels).double()
            rows[title] = {
                "error": float(wrong.mean()),
                "second_half_error": float(wrong[late].mean()),
                "errors": {domain: float(wrong[part].mean()) for domain, part in parts.items()},
                "second_half_errors": {
                    domain: float(wrong[part & late].mean()) for domain, part in parts.items() if (part & late).any()
                },
                "experts_used": len(set(trace["routes"].tolist()) - {0}),
                "purity": purity(trace["routes"].tolist(), domains),
                "seconds_per_image": float(trace["seconds"]) / len(labels),
            }
    return rows


def report(rows: Mapping[str, Mapping[str, Any]]) -> str:
    parts = []
    for title, key in (("Error (%), whole stream", "error"), ("Error (%), second half", "second_half_error")):
        header = ["Method", *rows["source"][f"{key}s"], "All"]
        body = [[name, *(f"{e:.1f}" for e in (*row[f"{key}s"].values(), row[key]))] for name, row in rows.items()]
        parts += [title, table(header, body)]
    costs = [
        [name, row["experts_used"], f"{row['purity']:.2f}", f"{row['seconds_per_image']:.3f}"]
        for name, row in rows.items()
        if "," not in name
    ]
    return "\n\n".join([*parts, table(["Method", "Experts used", "Purity", "Seconds an image"], costs)])

"""Three checks of ViT-B's defaults that a benchmark's error does not show.

python recipes/studies.py router CLASS_FOLDERS    how well the router alone sorts 15 corruptions and clean photos
python recipes/studies.py clean CLASS_FOLDERS     error on clean photos, before and after a corrupted spell
python recipes/studies.py rare CLASS_FOLDERS      whether CFA hides one-frame events; needs many photos a class
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from hf_swiftta import SwiTTAConfig, SwiTTAWrapper, cfa
from hf_swiftta.backbones import backbone_for
from hf_swiftta.backbones.hooks import Arguments, Taps
from hf_swiftta.benchmark import classification, imagenet, launch, methods
from hf_swiftta.benchmark.corruptions import CLEAN, STANDARD
from hf_swiftta.benchmark.metrics import purity
from hf_swiftta.config import resolve
from hf_swiftta.hub import shipped
from hf_swiftta.hub.card import table
from hf_swiftta.hub.fingerprint import Fingerprint
from hf_swiftta.images import batched, preprocess
from hf_swiftta.router import ROUTERS, Domains

MODEL = "google/vit-base-patch16-224"
FOUR = ("gaussian_noise", "defocus_blur", "snow", "contrast")


class _Routed(Exception):
    """Ends a pass once the router has what it needs."""


def router(model: SwiTTAWrapper, photos: list[imagenet.Photo], seed: int) -> str:
    backbone, names = backbone_for(model.model), (*STANDARD, CLEAN)
    calibration = shipped.calibration_for(backbone, Fingerprint.of(model.model), None)
    assert calibration is not None
    samples = imagenet.order(dict.fromkeys(names, photos), 1600, continual=True, class_stay=None, seed=seed)
    taps, rows = Taps(), []

    def describe(arguments: Arguments) -> None:
        rows.append(backbone.describe(arguments[0]))
        raise _Routed

    taps.before[backbone.router_module].append(describe)
    images = tqdm(imagenet.Stream(samples, 5).images(), total=len(samples))
    for pixels in batched((preprocess(model.image_processor, image) for image in images), 8):
        with taps.active(), contextlib.suppress(_Routed):
            backbone.logits(pixels)

    descriptors, domains, rng = torch.cat(rows), np.array([s.domain for s in samples]), np.random.default_rng(seed)
    orders = {"continual": np.arange(len(samples)), **{f"mixed {n}": rng.permutation(len(samples)) for n in (1, 2, 3)}}
    lines = []
    for config in (SwiTTAConfig(), SwiTTAConfig.paper()):
        settings = resolve(config, backbone.presets)
        for name, order in orders.items():
            routing = ROUTERS[settings.router](calibration.space, settings).route(
                Domains.empty(backbone.descriptor_width), descriptors[order], [False] * len(order), learn=True
            )
            untouched = (np.array(routing.ids)[domains[order] == CLEAN] == 0).mean()
            counts = (len(routing.domains.ids) - 1, len(routing.spawns))
            lines.append(
                [config.preset, name, f"{purity(routing.ids, domains[order]):.2f}", *counts, f"{untouched:.0%}"]
            )
    return table(["Preset", "Order", "Purity", "Experts", "Ever founded", "Clean left unadapted"], lines)


def clean(model: SwiTTAWrapper, photos: list[imagenet.Photo], seed: int) -> str:
    def stream(names: tuple[str, ...], length: int, seed: int) -> imagenet.Stream:
        samples = imagenet.order(dict.fromkeys(names, photos), length, continual=False, class_stay=None, seed=seed)
        return imagenet.Stream(samples, 5)

    def run(method: methods.Method, stream: imagenet.Stream, title: str) -> tuple[str, str]:
        trace = classification.run(method, stream, lambda image: preprocess(model.image_processor, image), 16, title)
        error = classification.score(stream, {title: trace})[title]["error"]
        return f"{error:.1f}", f"{(trace['routes'] == 0).float().mean():.1%}"

    spotless, ours = stream((CLEAN,), 300, seed), methods.SwiTTA(model)
    phases = [
        ("base model", methods.Source(model.model), spotless),
        ("before", ours, spotless),
        ("the spell", ours, stream(FOUR, 240, seed + 1)),
        ("after", ours, spotless),
    ]
    return table(["Phase", "Error (%)", "Left unadapted"], [[t, *run(method, s, t)] for t, method, s in phases])


def rare(model: SwiTTAWrapper, photos: list[imagenet.Photo], seed: int) -> str:
    """Each class in turn fills 98% of a stream; every 50th frame is of another class."""
    samples = [imagenet.Sample(path, label, CLEAN, 0) for path, label in photos]
    images = tqdm(imagenet.Stream(samples, 5).images(), total=len(samples))
    pixels = (preprocess(model.image_processor, image) for image in images)
    outputs = [model(pixel_values=batch) for batch in batched(pixels, 16)]
    logits, labels = torch.cat([out.frame_logits for out in outputs]), torch.tensor([label for _, label in photos])
    right, sure = logits.argmax(1) == labels, logits.softmax(1).amax(1) > 0.9
    rng, streams = np.random.default_rng(seed), []
    for label in labels.unique():
        order = rng.choice(np.flatnonzero(labels == label), 2500)
        order[49::50] = rng.choice(np.flatnonzero(labels != label), 50)
        streams.append(torch.from_numpy(order))
    events = torch.cat([order[49::50] for order in streams])

    default, lines = resolve(SwiTTAConfig(), backbone_for(model.model).presets), []
    for kind, protect in (("filter", 0.9), ("filter", 0.5), ("filter", 1.0), ("window", 1.0)):
        aggregate = cfa.aggregator(dataclasses.replace(default, cfa=kind, cfa_protect=protect))
        assert aggregate is not None
        smoothed: list[Tensor] = [torch.stack(aggregate({}, logits[o].unbind(), ["a"] * len(o))[0]) for o in streams]
        kept = torch.cat([rows[49::50] for rows in smoothed]).argmax(1) == labels[events]
        groups = (right[events] & sure[events], right[events] & ~sure[events])
        lines.append([kind, protect, *(f"{int(kept[group].sum())} of {int(group.sum())}" for group in groups)])
    adapted = torch.cat([out.expert_ids for out in outputs]).bool().float().mean()
    note = f"Photos that an expert served, in one pass sorted by class: {adapted:.1%}"
    return table(["CFA", "cfa_protect", "Still right: score over 0.9", "Still right: lower score"], lines) + f"\n{note}"


def main() -> None:
    studies = {"router": router, "clean": clean, "rare": rare}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("photos", type=Path, help="clean photos in <wnid>/ folders")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    photos = imagenet.class_folders(args.photos)
    print(studies[args.study](SwiTTAWrapper.from_pretrained(MODEL), photos, args.seed))


if __name__ == "__main__":
    launch.run(main)

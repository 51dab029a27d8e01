"""Labelled streams of corrupted photos: from an ImageNet-C tree, or from clean class folders."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..images import is_image_name, load_image
from .corruptions import centre_crop, corrupt
from .streams import Chain, deal

WNIDS = {wnid: label for label, wnid in enumerate((Path(__file__).parent / "imagenet_wnids.txt").read_text().split())}

Photo = tuple[str, int]  # a path and its label


@dataclass(frozen=True)
class Sample:
    path: str
    label: int
    domain: str
    seed: int  # of its corruption


@dataclass(frozen=True)
class Stream:
    samples: list[Sample]
    severity: int | None  # None if the files are corrupted already

    def images(self) -> Iterator[Image.Image]:
        for sample in self.samples:
            image = load_image(sample.path)
            if self.severity is not None:
                image = corrupt(centre_crop(image), sample.domain, self.severity, sample.seed)
            yield image


def class_folders(root: Path) -> list[Photo]:
    """The photos in `<root>/<wnid>/`. A label is the wnid's place among all 1,000, however few are there."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder.")
    folders = sorted(path for path in root.iterdir() if path.is_dir() and not path.name.startswith((".", "__")))
    if unknown := [folder for folder in folders if folder.name not in WNIDS]:
        raise ValueError(f"{unknown[0]} is not named by one of ImageNet's 1,000 wnids, such as n01440764.")
    photos = [
        (os.path.join(folder, name), WNIDS[folder.name])
        for folder in folders
        for name in sorted(os.listdir(folder))
        if is_image_name(name)
    ]
    if not photos:
        raise ValueError(f"{root} holds no photos. Expected <wnid>/<name>.JPEG below it.")
    return photos


def corrupted_folders(root: Path, corruptions: Sequence[str], severity: int) -> dict[str, list[Photo]]:
    """The photos of each corruption in an ImageNet-C tree, with or without the archives' folder level."""
    found = {}
    for name in corruptions:
        places = [*root.glob(f"{name}/{severity}"), *root.glob(f"*/{name}/{severity}")]
        if not places:
            raise ValueError(
                f"{root} has no {name}/{severity} folder. Expected <corruption>/<severity>/<wnid>/*.JPEG. "
                "Unpack the archive that holds it, or leave it out of --corruptions."
            )
        found[name] = class_folders(places[0])
    return found


def order(
    photos: Mapping[str, Sequence[Photo]], length: int, *, continual: bool, class_stay: float | None, seed: int
) -> list[Sample]:
    """A stream over each domain's photos. With `class_stay`, classes come in runs; without, they are independent."""
    rng, names = np.random.default_rng(seed), list(photos)
    domains = [names[index] for index in Chain(1.0 if continual else None).sample(len(names), length, rng)]
    if class_stay is None:
        # Domains with equally many photos draw from one deck, so no photo comes back before all have been shown.
        sizes = [len(photos[domain]) for domain in domains]
        chosen = [photos[domain][index] for domain, index in zip(domains, deal(sizes, sizes, rng), strict=True)]
    else:
        cells: dict[tuple[str, int], list[Photo]] = {}
        for domain in names:
            for photo in photos[domain]:
                cells.setdefault((domain, photo[1]), []).append(photo)
        labels = sorted({label for _, label in cells if all((domain, label) in cells for domain in names)})
        if not labels:
            raise ValueError("No class has photos under every corruption, so classes cannot come in runs.")
        runs = Chain(class_stay).sample(len(labels), length, rng)
        keys = [(domain, labels[index]) for domain, index in zip(domains, runs, strict=True)]
        picks = deal(keys, [len(cells[key]) for key in keys], rng)
        chosen = [cells[key][index] for key, index in zip(keys, picks, strict=True)]
    seeds = rng.integers(2**31, size=length).tolist()
    return [Sample(*photo, domain, seed) for photo, domain, seed in zip(chosen, domains, seeds, strict=True)]

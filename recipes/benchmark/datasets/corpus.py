"""Labelled photos by domain: class folders, an ImageNet-C tree, a `datasets` set, or CIFAR-C's arrays."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hf_swiftta.evaluation.names import WNIDS
from hf_swiftta.evaluation.samples import Sample, members, numbered, scenes
from hf_swiftta.hub.disk import write_atomically
from hf_swiftta.media.images import load_image
from hf_swiftta.media.names import is_image_name
from hf_swiftta.media.picture import RGB

from .corruptions import CLEAN, centre_crop, corrupt

SEVERITIES = 5
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "hf-swiftta" / "corrupted"


@dataclass(frozen=True, eq=False)
class Photos:
    """One domain's photos. None is read until it is asked for."""

    labels: np.ndarray
    image: Callable[[int], Image.Image]
    about: str  # changes with the photos, but not with where they lie
    scenes: np.ndarray | None = None  # by default a photo's place, which its corrupted versions share

    @cached_property
    def identity(self) -> str:
        return hashlib.sha256(self.about.encode(errors="replace") + self.labels.tobytes()).hexdigest()

    def cropped(self) -> Photos:
        """As ImageNet-C's clean images were."""
        return replace(self, image=lambda index: centre_crop(self.image(index)))

    def corrupted(self, name: str, severity: int, cache: Path) -> Photos:
        """As in ImageNet-C, a photo has one corrupted version, however often it is shown."""
        if name == CLEAN:
            return self
        return Photos(self.labels, partial(self._corrupt, name, severity, cache), f"{self.identity} {name} {severity}")

    def _corrupt(self, name: str, severity: int, cache: Path, index: int) -> Image.Image:
        image = self.image(index)
        key = hashlib.sha256(f"{name} {severity} {image.size}".encode() + image.tobytes()).hexdigest()
        path = cache / key[:2] / f"{key[2:32]}.png"
        if not path.exists():
            encoded = io.BytesIO()
            corrupt(image, name, severity, int(key[:8], 16)).save(encoded, "PNG", compress_level=1)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, encoded.getvalue())
        return load_image(path)


def class_folders(root: Path) -> Photos:
    """The photos in `<root>/<wnid>/`. A label is the wnid's place among all 1,000, however few are there."""
    if not root.is_dir():
        raise ValueError(f"{root} is not a folder.")
    folders = sorted(entry.name for entry in os.scandir(root) if entry.is_dir() and entry.name[0] not in "._")
    if unknown := [name for name in folders if name not in WNIDS]:
        raise ValueError(f"{root / unknown[0]} is not named by one of ImageNet's 1,000 wnids, such as n01440764.")
    names = [f"{wnid}/{name}" for wnid in folders for name in sorted(os.listdir(root / wnid)) if is_image_name(name)]
    if not names:
        raise ValueError(f"{root} holds no photos. Expected <wnid>/<name>.JPEG below it.")
    labels = np.array([WNIDS[name[:9]] for name in names])
    about = f"{(root / names[0]).stat().st_size} {' '.join(names)}"
    return Photos(labels, lambda index: load_image(root / names[index]), about)


def by_domain(samples: Sequence[Sample]) -> dict[str, Photos]:
    """What `swiftta evaluate` reads, by domain. Data that names none is one domain."""
    if video := next((sample for sample in samples if sample.frame is not None), None):
        raise ValueError(f"The benchmark draws frames at random, and {video.name} is a video. Save its frames apart.")
    numbers = scenes(samples)

    def photos(places: np.ndarray) -> Photos:
        own = [samples[place] for place in places]
        ends = [hashlib.sha256(sample.load(RGB).image.tobytes()).hexdigest() for sample in (own[0], own[-1])]
        about = " ".join([*ends, *(sample.name for sample in own)])
        return Photos(
            np.array([sample.label for sample in own]), lambda i: own[i].load(RGB).image, about, numbers[places]
        )

    return {
        samples[own[0]].domain or "all": photos(own) for own in members(numbered(s.domain for s in samples)).values()
    }


def imagenet_c(data: str, corruptions: Sequence[str], severity: int) -> dict[str, Photos]:
    """From a tree, with or without the archives' folder level, or else from `datasets`."""
    root = Path(data).expanduser()
    if not root.is_dir() or any(root.glob("*.parquet")) or any(root.glob("*/*.parquet")):
        return _from_datasets(data, corruptions, severity)
    found = {}
    for name in corruptions:
        places = [*root.glob(f"{name}/{severity}"), *root.glob(f"*/{name}/{severity}")]
        if not places:
            raise ValueError(
                f"{root} has no {name}/{severity} folder. Expected <corruption>/<severity>/<wnid>/*.JPEG. "
                "Unpack the archive that holds it, or leave it out of --corruptions."
            )
        photos = class_folders(places[0])
        found[name] = replace(photos, about=f"{name} {severity} {photos.about}")
    return found


def _from_datasets(data: str, corruptions: Sequence[str], severity: int) -> dict[str, Photos]:
    """A config a corruption with a split a severity, or one table with `corruption` and `severity` columns."""
    import datasets  # takes seconds

    try:
        configs = datasets.get_dataset_config_names(data)
    except (OSError, ValueError) as error:
        raise ValueError(f"{data} is neither an ImageNet-C folder nor a data set that can be had: {error}") from error
    if set(corruptions) <= set(configs):
        return {name: _rows(datasets.load_dataset(data, name, split=f"severity_{severity}")) for name in corruptions}
    table = datasets.concatenate_datasets(list(datasets.load_dataset(data).values()))
    if not {"corruption", "severity"} <= set(table.column_names):
        raise ValueError(
            f"{data} needs a config for each corruption, or `corruption` and `severity` columns. "
            f"It has the configs {configs} and the columns {table.column_names}."
        )
    kinds, levels = (_column(table, name) for name in ("corruption", "severity"))
    found = {}
    for name in corruptions:
        rows = np.flatnonzero((kinds == name) & (levels.astype(int) == severity))
        if not len(rows):
            raise ValueError(f"{data} has no rows of {name} at severity {severity}. Leave it out of --corruptions.")
        found[name] = _rows(table.select(rows))
    return found


def _column(table: Any, name: str) -> np.ndarray:
    """A column's values, or their names if it has some."""
    values, names = table.with_format("numpy")[name][:], getattr(table.features[name], "names", None)
    return np.array(names)[values] if names else values


def _rows(table: Any) -> Photos:
    if not {"image", "label"} <= set(table.column_names):
        raise ValueError(f"The data set needs `image` and `label` columns, but has {table.column_names}.")
    named = _column(table, "label").tolist()
    if all(name in WNIDS for name in named):
        labels = np.array([WNIDS[name] for name in named])
    else:
        labels = table.with_format("numpy")["label"][:]
        renumbered = getattr(table.features["label"], "num_classes", len(WNIDS)) != len(WNIDS)
        if renumbered or labels.dtype.kind not in "iu" or not 0 <= labels.min() <= labels.max() < len(WNIDS):
            raise ValueError(f"Labels must be wnids or places among all 1,000 classes, got such as {named[:3]}.")
    return Photos(labels.astype(np.int64), lambda index: load_image(table[int(index)]["image"]), table._fingerprint)


def cifar_c(root: Path, corruptions: Sequence[str], severity: int) -> dict[str, Photos]:
    """Memory-mapped. Each file holds the five severities one after another, in equal parts."""
    root = next((path.parent for pattern in ("labels.npy", "*/labels.npy") for path in root.glob(pattern)), root)

    def mapped(name: str) -> np.ndarray:
        try:
            return np.load(root / f"{name}.npy", mmap_mode="r", allow_pickle=False)
        except (OSError, ValueError, EOFError) as error:
            raise ValueError(f"Cannot read {root / name}.npy: {error}. Unpack CIFAR-10-C or CIFAR-100-C.") from error

    labels = mapped("labels")
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or len(labels) % SEVERITIES:
        raise ValueError(f"labels.npy must hold a label a row for 5 severities, got {labels.dtype} {labels.shape}.")
    part = len(labels) // SEVERITIES
    rows = slice((severity - 1) * part, severity * part)

    def photos(name: str) -> Photos:
        images = mapped(name)
        if images.dtype != np.uint8 or images.shape != (len(labels), 32, 32, 3):
            raise ValueError(
                f"{root / name}.npy is {images.dtype} {images.shape}, expected uint8 {(len(labels), 32, 32, 3)}."
            )
        own = images[rows]
        about = f"{name} {severity} {own[0].sum()}"
        return Photos(labels[rows].astype(np.int64), lambda index: Image.fromarray(np.array(own[index])), about)

    return {name: photos(name) for name in corruptions}

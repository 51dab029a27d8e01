"""From whatever a user has to samples that can be scored."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from . import folders
from .masks import UNSCORED, MaskReader
from .samples import Sample, check_count
from .sets import read_set
from .subject import Subject
from .table import read_table

Folder = str | os.PathLike[str]


def read(data: Any, subject: Subject, masks: Folder | None = None, twins: Folder | None = None) -> list[Sample]:
    """Samples in their given order, each with a label or a mask. Names, pairs and masks are all checked here."""
    reader = MaskReader(len(subject.names.labels), subject.reduces_labels)
    truth = subject.names if subject.classifies else reader
    path = Path(data).expanduser() if isinstance(data, (str, os.PathLike)) else None
    if path is not None and not path.exists():
        raise FileNotFoundError(f"There is no folder or file {path}.")
    if masks is not None and (twins is not None or subject.classifies):
        raise ValueError("Masks are for a segmenter, and take the place of twins. Leave out the masks.")
    if (masks is not None or twins is not None) and not (path and path.is_dir()):
        raise ValueError("Masks and twins go with a folder of images. A table or a data set names its own truth.")

    if path is None:
        samples = read_set(_checked_set(data), truth)
    elif twins is not None:
        samples, clean = folders.with_twins(path, Path(twins).expanduser())
        check_count(len(samples), path)
        return _answered(samples, clean, subject)
    elif not path.is_dir():
        samples = read_table(path, truth)
    elif subject.classifies:
        samples = folders.class_folders(path, subject.names)
    else:
        pair = folders.images_and_masks(path) if masks is None else (path, Path(masks).expanduser())
        samples = folders.with_masks(*pair, reader)
    check_count(len(samples), path)
    if not subject.classifies:
        _check_masks(samples)
    return samples


def _checked_set(data: Any) -> Any:
    if isinstance(data, Mapping):
        raise TypeError(f"Expected one data set, got a mapping of {list(data)}. Pass one of them.")
    if not (hasattr(data, "column_names") and hasattr(data, "with_format") and hasattr(data, "__len__")):
        raise TypeError(f"data must be a folder, a CSV file or a datasets.Dataset, got {type(data).__name__}.")
    return data


def _answered(samples: Sequence[Sample], twins: Sequence[Sample], subject: Subject) -> list[Sample]:
    """The unadapted answer for each clean twin stands for the truth."""
    if subject.classifies:
        batches = subject.batches(twin.load(subject.needs) for twin in twins)
        labels = [int(row.argmax()) for pixels in batches for row in subject.task.scores(subject.unadapted(pixels))]
        return [replace(sample, label=label) for sample, label in zip(samples, labels, strict=True)]

    def mask(sample: Sample, twin: Sample) -> np.ndarray:
        (pixels,) = subject.batches([twin.load(subject.needs)])
        return subject.answer(subject.unadapted(pixels)[0], sample.load(subject.needs))

    return [replace(sample, mask=partial(mask, sample, twin)) for sample, twin in zip(samples, twins, strict=True)]


def _check_masks(samples: Sequence[Sample]) -> None:
    """Read every mask now, so that none can end a long run."""
    seen = {value for sample in samples if sample.mask for value in np.unique(sample.mask()).tolist()}
    if UNSCORED in seen and seen <= {UNSCORED, 0}:
        raise ValueError(
            "The masks hold nothing but the first class and pixels that are not scored, which 255 stands for. "
            "If they are black and white, save the white as its class id, such as 1."
        )

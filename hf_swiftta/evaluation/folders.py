"""Data in folders: class folders, images with masks, and twins."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ..media.files import is_image, list_files, list_media
from ..media.images import list_images
from ..media.playhead import Playhead
from .masks import MaskReader
from .names import ClassNames
from .samples import Sample, check_count, samples_in
from .text import composed

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "leftimg8bit", "rgb_anon", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "labels", "annotations", "gt", "gtfine", "segmentationclass")
#: What sets a mask's name apart from its image's: by custom, in Cityscapes and in ACDC.
_ROLE = re.compile(
    r"[_-](mask|label|gt|seg|leftImg8bit|rgb(_ref)?_anon|gt(?:Fine|Coarse|(_ref))?_labelTrainIds)$", re.IGNORECASE
)


def _media(root: Path, aliases: bool = False) -> list[Path]:
    """Pictures and videos, relative to `root`."""
    paths = list_media(root, aliases)
    check_count(len(paths), root)
    return [path.relative_to(root) for path in paths]


def class_folders(root: Path, names: ClassNames) -> list[Sample]:
    """The classes are the level of folders that has the model's names, and the folders above them are the domains."""
    paths = _media(root)

    def fit(level: int) -> tuple[int, int, int]:
        files = Counter(path.parts[level] for path in paths if len(path.parts) > level + 1)
        known = {name: count for name, count in files.items() if names.matches(name)}
        # Any number passes for a class id, be it a severity or a camera's, so words are the better evidence.
        return sum(count for name, count in known.items() if not name.isdecimal()), sum(known.values()), files.total()

    level = max(reversed(range(max(1, *(len(path.parts) - 1 for path in paths)))), key=fit)
    if loose := next((path for path in paths if len(path.parts) <= level + 1), None):
        raise ValueError(
            f"{root / loose} lies in no class folder. Expected <class>/<image> or <domain>/<class>/<image>. "
            "Images with no labels can be scored against their clean twins."
        )
    folders = dict.fromkeys(path.parts[: level + 1] for path in paths)
    labels = {folder: names.find(folder[-1], str(root.joinpath(*folder))) for folder in folders}
    playhead, samples = Playhead(), list[Sample]()
    for path in paths:
        label, domain = labels[path.parts[: level + 1]], "/".join(path.parts[:level]) or None
        samples += samples_in(root / path, path.as_posix(), playhead, label, domain)
    return samples


def unlabelled(root: Path, paths: Sequence[Path] | None = None) -> list[Sample]:
    """A folder's pictures and frames. Its own folders are the domains."""
    paths, playhead = _media(root) if paths is None else paths, Playhead()
    nested = all(len(path.parts) > 1 for path in paths)
    return [
        sample
        for path in paths
        for sample in samples_in(root / path, path.as_posix(), playhead, domain=path.parts[0] if nested else None)
    ]


def images_and_masks(root: Path) -> tuple[Path, Path]:
    """The two folders of a segmenter's data, by their customary names."""
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    images, masks = ([folders[name] for name in names if name in folders] for names in (IMAGE_FOLDERS, MASK_FOLDERS))
    if len(images) != 1 or len(masks) != 1:
        raise ValueError(
            f"A segmenter is scored on masks, so {root} must hold one images/ and one masks/ folder. Or give the "
            "folder of images, and name that of the masks or the twins apart (--masks, --twins; masks=, twins=)."
        )
    return images[0], masks[0]


def with_masks(images: Path, masks: Path, read: MaskReader) -> list[Sample]:
    """Each image has the mask at the same path below `masks`, whatever the suffix."""
    if images.resolve() == masks.resolve():
        raise ValueError(f"The images and the masks need a folder each, but both are {images}.")
    inside = masks.resolve().is_relative_to(images.resolve())
    paths = [p for p in list_images(images) if not (inside and p.resolve().is_relative_to(masks.resolve()))]
    check_count(len(paths), images)
    partner = partners(masks, [path.relative_to(masks) for path in list_files(masks, is_image, aliases=True)], "mask")
    samples = unlabelled(images, [path.relative_to(images) for path in paths])
    if video := next((sample for sample in samples if sample.frame is not None), None):
        raise ValueError(f"{images / video.name} has several frames, which cannot share one mask. Save each apart.")
    found = [masks / partner(Path(sample.name)) for sample in samples]
    near = [images, *masks.resolve().parents[:2]]
    return [
        replace(sample, mask=read.of_file(path, [*path.parents[: len(path.relative_to(masks).parts)], *near]))
        for sample, path in zip(samples, found, strict=True)
    ]


def with_twins(root: Path, clean: Path) -> tuple[list[Sample], list[Sample]]:
    """A folder's samples, and the twin of each. Several domains' folders may share one folder of twins."""
    if clean.resolve().is_relative_to(root.resolve()):
        raise ValueError(f"The twins in {clean} would be among the images of {root}. Give two folders side by side.")
    samples, partner = unlabelled(root), partners(clean, _media(clean, aliases=True), "twin")
    names = {sample.name: partner(Path(sample.name)) for sample in samples}
    twins = {(twin.name, twin.frame): twin for twin in unlabelled(clean, list(dict.fromkeys(names.values())))}
    keys = [(names[sample.name].as_posix(), sample.frame) for sample in samples]
    for sample, key in zip(samples, keys, strict=True):
        if key not in twins:
            raise ValueError(f"{root / sample.title} has no twin: {clean / key[0]} has no such frame.")
    return samples, [twins[key] for key in keys]


def partners(root: Path, paths: Sequence[Path], role: str) -> Callable[[Path], Path]:
    """What finds an image's partner among `paths`: by its path, or by its path below its domain's folder."""

    def key(path: Path) -> tuple[str, ...]:
        return *map(composed, path.parent.parts), composed(_ROLE.sub(r"\2\3", path.stem))

    index: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for path in paths:
        index[key(path)].append(path)

    def partner(image: Path) -> Path:
        found = index.get(key(image)) or index.get(key(image)[1:])
        if not found:
            raise ValueError(f"{image} has no {role}: there is no {root / image.with_suffix('.*')}.")
        if len(found) > 1 and image not in found:
            raise ValueError(f"The {role} of {image} could be {root / found[0]} or {root / found[1]}. Remove one.")
        return found[0] if len(found) == 1 else image

    return partner

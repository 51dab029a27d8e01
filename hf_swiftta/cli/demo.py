"""The demo: a few real photos under changing corruptions, before and after adaptation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import cast

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageOps
from tqdm import tqdm

from ..hub.card import table
from ..media.images import list_images, load_image, spread
from ..outputs import Classification
from ..wrapper import SwiTTAWrapper

MODEL = "google/vit-base-patch16-224"
# Those of scikit-image's photos that show something close to an ImageNet class.
PHOTOS = ("chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "camera.png")
MOST_PHOTOS, SIDE, CLEAN = 24, 224, "clean"
RUN = 8  # frames in a row that show one photo, each in a crop of its own, as a moving camera would
ACCEPTED = 3  # of the base model's answers for a clean photo, since a cat is of several classes
SHOWN = 4  # before and after: the last frame of each of the last noisy runs, whatever its answers
SPELLS = ((CLEAN, 8), ("gaussian_noise", 80), ("contrast", 80), (CLEAN, 8), ("gaussian_noise", 40), ("contrast", 40))


@dataclass(frozen=True)
class Shot:
    spell: int
    image: Image.Image
    reference: Classification  # the base model, on the clean photo
    before: Classification
    after: Classification

    def agrees(self, answer: Classification) -> bool:
        return answer.label_id in {entry.label_id for entry in self.reference.top_k[:ACCEPTED]}


def _photos(folder: Path | None) -> list[Image.Image]:
    """Squares a third larger than the model's input, which leaves room to crop."""
    shipped = [Path(str(resources.files("skimage") / "data" / name)) for name in PHOTOS]
    paths = spread(list_images(folder) if folder else shipped, MOST_PHOTOS)
    return [ImageOps.fit(load_image(path), (4 * SIDE // 3,) * 2) for path in paths]


def _crop(photo: Image.Image, rng: np.random.Generator) -> Image.Image:
    side = rng.uniform(SIDE, photo.width)
    left, top = rng.uniform(0, photo.width - side, 2)
    return photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side))


def _corrupted(image: Image.Image, corruption: str, rng: np.random.Generator) -> Image.Image:
    """Two of ImageNet-C's corruptions, at severity 5."""
    values = np.asarray(image) / 255
    if corruption == "gaussian_noise":
        values = values + rng.normal(0, 0.38, values.shape)
    elif corruption == "contrast":
        values = 0.05 * values + 0.95 * values.mean((0, 1))
    return Image.fromarray((255 * values.clip(0, 1)).round().astype(np.uint8))


def run(folder: Path | None, output: Path, name: str = MODEL) -> None:
    rng, photos = np.random.default_rng(0), _photos(folder)
    output.mkdir(parents=True, exist_ok=True)
    model = SwiTTAWrapper.from_pretrained(name)

    def unadapted(images: list[Image.Image]) -> list[Classification]:
        with model.disabled():
            return cast(list[Classification], model.predict(images))

    scenes, shots = itertools.cycle(zip(photos, unadapted(photos), strict=True)), []
    with tqdm(total=sum(length for _, length in SPELLS), unit="frame") as progress:
        for spell, (corruption, length) in enumerate(SPELLS):
            progress.set_description(corruption)
            for photo, reference in itertools.islice(scenes, length // RUN):
                images = [_corrupted(_crop(photo, rng), corruption, rng) for _ in range(RUN)]
                answers = zip(unadapted(images), cast(list[Classification], model.predict(images)), strict=True)
                shots += [Shot(spell, image, reference, *pair) for image, pair in zip(images, answers, strict=True)]
                progress.update(len(images))

    model.save_pretrained(output / "bank")
    _draw(shots, output / "demo.png")
    noisy = [shot for shot in shots if SPELLS[shot.spell][0] == "gaussian_noise"]
    _before_and_after(noisy[RUN - 1 :: RUN][-SHOWN:], output / "before-after.jpg")
    rows = []
    for spell, (corruption, length) in enumerate(SPELLS):
        own = [shot for shot in shots if shot.spell == spell]
        agreeing = (sum(shot.agrees(shot.before) for shot in own), sum(shot.agrees(shot.after) for shot in own))
        experts = " ".join(map(str, sorted({shot.after.expert_id for shot in own})))
        rows.append([corruption, length, experts, *(f"{count / length:.0%}" for count in agreeing)])
    print(f"\nFrames whose answer is in the base model's top {ACCEPTED} for the clean photo. This is agreement, not")
    print("accuracy: the photos have no labels, and they recur, so it is no benchmark. Expert 0 is the base model.\n")
    print(table(["Condition", "Frames", "Experts", "Unadapted", "Adapted"], rows))
    print(f"\nThe bank, demo.png and before-after.jpg are in {output}")


def _caption(role: str, answer: Classification) -> str:
    return f"{role}: {answer.label.split(',')[0][:18]}"


def _before_and_after(shots: Sequence[Shot], path: Path) -> None:
    figure = Figure(figsize=(2.3 * len(shots), 2.85), layout="constrained")
    for axes, shot in zip(figure.subplots(1, len(shots), squeeze=False).flat, shots, strict=True):
        axes.imshow(shot.image)
        axes.set_axis_off()
        for line, (role, answer) in enumerate((("Before", shot.before), ("After", shot.after))):
            text, colour = _caption(role, answer), "#1b7837" if shot.agrees(answer) else "#b2182b"
            axes.text(0, -0.1 - 0.11 * line, text, c=colour, size=11, transform=axes.transAxes, parse_math=False)
    figure.savefig(path, dpi=100, bbox_inches="tight")


def _draw(shots: Sequence[Shot], path: Path) -> None:
    figure = Figure(figsize=(13, 10.5), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=[2, 4.4]).flat
    routes, answers = above.subplots(2, sharex=True, height_ratios=[2, 1])
    experts = [shot.after.expert_id for shot in shots]
    routes.scatter(
        range(len(shots)), experts, c=[f"C{(e - 1) % 7}" if e else "0.5" for e in experts], marker="|", s=200
    )
    routes.set(ylabel="expert\n(0 is unadapted)", ylim=(-0.6, max(experts) + 0.6), xlim=(-1, len(shots)))
    routes.yaxis.set_major_locator(MaxNLocator(integer=True))
    for row, pick in enumerate(("after", "before")):
        colours = ["#1b7837" if shot.agrees(getattr(shot, pick)) else "#f0b8b0" for shot in shots]
        answers.scatter(range(len(shots)), [row] * len(shots), c=colours, marker="|", s=300, linewidths=3)
    answers.set_yticks([0, 1], ["adapted", "unadapted"])
    answers.set(ylim=(-0.6, 1.6), xlabel=f"frame (dark green: in the base model's top {ACCEPTED} for the clean photo)")
    start = 0
    for corruption, length in SPELLS:
        routes.text(start + length / 2, 1.03, corruption, ha="center", transform=routes.get_xaxis_transform())
        routes.axvline(start - 0.5, color="0.85", zorder=0)
        start += length

    below.suptitle("Twelve evenly spaced frames")
    for axes, index in zip(below.subplots(2, 6).flat, np.linspace(RUN - 1, len(shots) - 1, 12, dtype=int), strict=True):
        shot = shots[index]
        lines = zip(("clean", "unadapted", "adapted"), (shot.reference, shot.before, shot.after), strict=True)
        caption = "\n".join(itertools.starmap(_caption, lines))
        axes.imshow(shot.image)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"frame {index}, expert {shot.after.expert_id}", fontsize=9)
        axes.set_xlabel(caption, fontsize=9, loc="left", parse_math=False)
    figure.savefig(path, dpi=100)

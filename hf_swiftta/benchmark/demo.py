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
from PIL import Image
from tqdm import tqdm

from ..hub.card import table
from ..images import list_images, load_image, spread
from ..outputs import Classification
from ..wrapper import SwiTTAWrapper
from .corruptions import CLEAN, SIDE, corrupt

MODEL = "google/vit-base-patch16-224"
PHOTOS = (
    *("chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    *("astronaut.png", "camera.png", "coins.png", "motorcycle_right.png"),
)
MOST_PHOTOS = 24
VIEWS = 24  # crops of the photos, all told
RUN = 4  # frames in a row that show one view, as a camera would
SPELLS = ((CLEAN, 8), ("gaussian_noise", 64), ("contrast", 64), (CLEAN, 8), ("gaussian_noise", 32), ("contrast", 32))


@dataclass(frozen=True)
class Shot:
    spell: int
    image: Image.Image
    reference: Classification  # the base model, on the clean view
    before: Classification
    after: Classification

    def agrees(self, answer: Classification) -> bool:
        return answer.label_id == self.reference.label_id


def _views(folder: Path | None, rng: np.random.Generator) -> list[Image.Image]:
    shipped = [Path(str(resources.files("skimage") / "data" / name)) for name in PHOTOS]
    photos = [load_image(path) for path in spread(list_images(folder) if folder else shipped, MOST_PHOTOS)]
    views = []
    for photo in itertools.islice(itertools.cycle(photos), VIEWS):
        side = min(photo.size) * rng.uniform(0.75, 1)
        left, top = (rng.uniform(0, length - side) for length in photo.size)
        views.append(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))
    return views


def run(folder: Path | None, output: Path, name: str = MODEL) -> None:
    rng = np.random.default_rng(0)
    views = _views(folder, rng)
    output.mkdir(parents=True, exist_ok=True)
    model = SwiTTAWrapper.from_pretrained(name)

    def unadapted(images: list[Image.Image]) -> list[Classification]:
        with model.disabled():
            return cast(list[Classification], model.predict(images))

    references, turn, shots = unadapted(views), itertools.cycle(rng.permutation(VIEWS).tolist()), []
    with tqdm(total=sum(length for _, length in SPELLS), unit="frame") as progress:
        for spell, (corruption, length) in enumerate(SPELLS):
            progress.set_description(corruption)
            for _ in range(length // 8):
                shown = [view for view in itertools.islice(turn, 8 // RUN) for _ in range(RUN)]
                images = [corrupt(views[view], corruption, 5, int(rng.integers(2**31))) for view in shown]
                # A corruption with no randomness repeats its image, which the base model need see only once.
                distinct = {image.tobytes(): image for image in images}
                before = dict(zip(distinct, unadapted(list(distinct.values())), strict=True))
                after = cast(list[Classification], model.predict(images))
                for view, image, answer in zip(shown, images, after, strict=True):
                    shots.append(Shot(spell, image, references[view], before[image.tobytes()], answer))
                progress.update(len(images))

    model.save_pretrained(output / "bank")
    _draw(shots, output / "demo.png")
    rows = []
    for spell, (corruption, length) in enumerate(SPELLS):
        own = [shot for shot in shots if shot.spell == spell]
        agreeing = (sum(shot.agrees(shot.before) for shot in own), sum(shot.agrees(shot.after) for shot in own))
        experts = " ".join(map(str, sorted({shot.after.expert_id for shot in own})))
        rows.append([corruption, length, experts, *(f"{count / length:.0%}" for count in agreeing)])
    print("\nFrames whose answer is the one that the base model gives for the clean photo. This is agreement, not")
    print("accuracy: the photos have no labels, and they recur, so it is no benchmark. Expert 0 is the base model.\n")
    print(table(["Condition", "Frames", "Experts", "Unadapted", "Adapted"], rows))
    print(f"\nThe picture is {output / 'demo.png'}, and the bank is {output / 'bank'}")


def _draw(shots: Sequence[Shot], path: Path) -> None:
    figure = Figure(figsize=(13, 9), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=[2, 3.4]).flat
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
    answers.set(ylim=(-0.6, 1.6), xlabel="frame (dark green: the answer that the base model gives for the clean photo)")
    start = 0
    for corruption, length in SPELLS:
        routes.text(start + length / 2, 1.03, corruption, ha="center", transform=routes.get_xaxis_transform())
        routes.axvline(start - 0.5, color="0.85", zorder=0)
        start += length

    below.suptitle("Twelve evenly spaced frames")
    for axes, index in zip(below.subplots(2, 6).flat, np.linspace(RUN - 1, len(shots) - 1, 12, dtype=int), strict=True):
        shot = shots[index]
        lines = zip(("clean", "unadapted", "adapted"), (shot.reference, shot.before, shot.after), strict=True)
        caption = "\n".join(f"{role}: {answer.label.split(',')[0][:20]}" for role, answer in lines)
        axes.imshow(shot.image)
        axes.set(xticks=[], yticks=[])
        axes.set_title(f"frame {index}, expert {shot.after.expert_id}", fontsize=9)
        axes.set_xlabel(caption, fontsize=9, loc="left", parse_math=False)
    figure.savefig(path, dpi=100)

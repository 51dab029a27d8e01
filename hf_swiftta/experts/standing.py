"""Whether an expert has earned its place. With no labels, the base model is its witness.

The gap cannot do this job: it is what the expert minimises.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from ..routing.scenes import pooled

EVERY, EVERY_IN_DOUBT, EVERY_AT_REST = 16, 4, 48  # frames of an expert, of which the base also sees one
YOUNG, BRISK = 128, 0.25  # an expert is at rest after so many frames, unless it changes with this share of its scenes
FIRST_DOUBT, HEARD = 3, 16  # comparisons that raise a doubt, and those behind a verdict
REST = 2000  # frames after which a withdrawn expert starts again from nothing
SKETCH, CELLS = 64, 4  # logits are folded to this many values; a mask is read on a grid of this side
UNRELATED = 0.2  # the correlation of two models' logits, below which one has lost the picture
COLLAPSED, BORNE_OUT = 0.9, 0.7  # one answer's share of the expert's answers, and of the base's surer ones
WINDOW, ONE_ANSWER = 100, 0.97  # so many frames, and this share of them with one answer, raise an alarm
SCORE, ANSWER, DISTINCT = SKETCH, SKETCH + 1, SKETCH + 2  # columns that follow a sketch
SEVERAL = -1  # the answer of a mask that has more than one class

Fault = Literal["unrelated", "collapsed", "overflowed"]
FAULTS: dict[Fault, str] = {
    "unrelated": "Its answers had no relation to the base model's.",
    "collapsed": "It gave one answer to nearly everything, which the base model did not bear out.",
    "overflowed": "Its logits were NaN or infinite.",
}


def digest(logits: Tensor) -> Tensor:
    """What is kept of logits, (images, classes, ...): a sketch of them, the top score and the answer.

    Returns (images, SKETCH + 2), on the host.
    """
    logits = logits.detach().float()
    grid = pooled(logits, CELLS).flatten(2) if logits.ndim > 2 else logits[..., None]
    centred = (grid - grid.mean(1, keepdim=True)).flatten(1)
    sketch = torch.nn.functional.pad(centred, (0, -centred.shape[1] % SKETCH)).unflatten(1, (-1, SKETCH)).sum(1)
    scores, classes = grid.softmax(1).max(1)
    answers = torch.where((classes == classes[:, :1]).all(1), classes[:, 0], SEVERAL)
    return torch.cat([sketch, scores.mean(1, keepdim=True), answers[:, None]], dim=1).cpu()


def hearings_of(own: Tensor, base: Tensor, distinct: list[bool]) -> Tensor:
    """An expert's and the base's digests of some frames, and whether each was news: (frames, 2, SKETCH + 3)."""
    flags = torch.tensor(distinct, dtype=own.dtype)[:, None, None].expand(-1, 2, 1)
    return torch.cat([torch.stack([own, base], dim=1), flags], dim=2)


def fault_in(hearings: Tensor, usual: int | None) -> Fault | None:
    """What is wrong with an expert, by `hearings_of` it. Clean images nearly always get the answer `usual`."""
    sketches, (own, base), sure = hearings[..., :SKETCH], hearings[..., ANSWER].T, hearings[:, 1, SCORE]
    (favourite, share), varied = commonest(own), hearings[..., DISTINCT].mean() > 0.5
    borne_out = (base[sure >= sure.median()] == favourite).float().mean() >= BORNE_OUT
    if varied and favourite not in (SEVERAL, usual) and share >= COLLAPSED and not borne_out:
        return "collapsed"
    # An expert that takes a bias away agrees with the base only about how frames differ. On one scene they do not.
    related = _correlation(sketches - sketches.mean(0)) >= UNRELATED or (
        not varied and _correlation(sketches) >= UNRELATED
    )
    own_kinds, base_kinds = (len(said[said != SEVERAL].unique()) for said in (own, base))
    base_is_lost = hearings[:, 0, SCORE].mean() > sure.mean() and own_kinds >= max(2, base_kinds)
    return None if related or base_is_lost else "unrelated"


def _correlation(pairs: Tensor) -> float:
    own, base = pairs.transpose(0, 1).flatten(1)
    return 1.0 if torch.equal(own, base) else float(torch.cosine_similarity(own, base, dim=0))


def commonest(answers: Tensor) -> tuple[int, float]:
    answer = answers.mode().values
    return int(answer), float((answers == answer).float().mean())


@dataclass(frozen=True)
class Standing:
    hearings: Tensor = field(default_factory=lambda: torch.zeros(0, 2, SKETCH + 3))  # the last HEARD
    answers: Tensor = field(default_factory=lambda: torch.zeros(0))  # the last WINDOW that were served
    frames: int = 0  # of its domain, since it started or was last withdrawn
    fault: Fault | None = None  # for which it is withdrawn
    only_answer: int | None = None  # the class that its domain always gets

    def due(self, frames: int, usual: int | None, pace: float) -> list[int]:
        """Which of its next frames both it and the base should see."""
        doubted = not self.fault and len(self.hearings) >= FIRST_DOUBT and fault_in(self.hearings[-FIRST_DOUBT:], usual)
        every = (
            EVERY_IN_DOUBT
            if doubted
            else EVERY
            if self.frames < YOUNG or self.fault or pace >= BRISK
            else EVERY_AT_REST
        )
        return [frame for frame in range(frames) if (self.frames + 1 + frame) % every == 0]

    def after(self, answers: Tensor, hearings: Tensor, usual: int | None) -> Standing:
        """Once it has given `answers`, and some were compared."""
        now = replace(self, answers=torch.cat([self.answers, answers])[-WINDOW:], frames=self.frames + len(answers))
        if len(now.answers) == WINDOW:
            answer, share = commonest(now.answers)
            now = replace(now, only_answer=answer if share >= ONE_ANSWER and answer not in (SEVERAL, usual) else None)
        if not len(hearings):
            return now
        now = replace(now, hearings=torch.cat([self.hearings, hearings])[-HEARD:])
        if len(now.hearings) < HEARD or bool(fault := fault_in(now.hearings, usual)) == bool(self.fault):
            return now
        return replace(now, hearings=now.hearings[:0], frames=0, fault=fault)

    def alarm(self, labels: Mapping[int, str]) -> str | None:
        """What a user should know, in a sentence or two."""
        sentences = [FAULTS[self.fault]] if self.fault else []
        if self.only_answer is not None:
            label = labels.get(self.only_answer, self.only_answer)
            sentences.append(f"Nearly all of its domain's last {WINDOW} frames got one answer, {label!r}.")
        return " ".join(sentences) or None

    @property
    def rested(self) -> bool:
        return bool(self.fault) and self.frames >= REST

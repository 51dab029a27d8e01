"""The HTML report of a run. Its memory and its size do not grow with the number of frames."""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from ..evaluation.alarms import alarms
from ..evaluation.pages import render
from ..experts.bank import ExpertSummary
from ..media.footage import Frame
from ..media.images import thumbnail
from ..outputs import Classification, Segmentation
from ..palette import distinct_colour
from ..router import SOURCE
from ..wrapper import SwiTTAWrapper

SAMPLES = 6
MOST_SPANS = 400  # of the timeline
MOST_SKIPS = 100  # listed by name
FEW_STEPS = 3
NOVEL = -1  # the row of frames that the base model served because nothing fitted them


@dataclass
class Row:
    """What one route has served."""

    frames: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list)
    labels: Counter[str] = field(default_factory=Counter)
    scores: float = 0.0


class Report:
    def __init__(self, model: SwiTTAWrapper, model_name: str, input_name: str) -> None:
        self.model, self.names = model, {"model_name": model_name, "input_name": input_name}
        self.rows: dict[int, Row] = {}
        self.frames, self.span = 0, 1
        self.spans: list[Counter[int]] = []
        self.skipped = 0
        self.skips: list[str] = []
        self.random = random.Random(0)

    def skip(self, message: str) -> None:
        self.skipped += 1
        self.skips = [*self.skips, message][:MOST_SKIPS]

    def add(self, frame: Frame, result: Classification | Segmentation, picture: Image.Image) -> None:
        route = NOVEL if result.novel and result.expert_id == SOURCE else result.expert_id
        if self.frames == self.span * MOST_SPANS:
            self.spans = [first + second for first, second in zip(self.spans[::2], self.spans[1::2], strict=True)]
            self.span *= 2
        if self.frames % self.span == 0:
            self.spans.append(Counter())
        self.spans[-1][route] += 1
        self.frames += 1

        row = self.rows.setdefault(route, Row())
        row.frames += 1
        answer = ""
        if isinstance(result, Classification):
            row.labels[result.label] += 1
            row.scores += result.score
            answer = f"{result.label.split(',')[0]}, {result.score:.2f}"
        slot = len(row.samples) if len(row.samples) < SAMPLES else self.random.randrange(row.frames)
        if slot < SAMPLES:  # a reservoir: every frame has the same chance to be shown
            pictures = [frame.image] if picture is frame.image else [frame.image, picture]
            sample = {
                "number": frame.number,
                "title": frame.title,
                "answer": answer,
                "pictures": [*map(thumbnail, pictures)],
            }
            row.samples[slot : slot + 1] = [sample]

    def note_experts(self) -> None:
        """Give the frames of merged experts to their heirs."""
        for expert in self.model.experts:
            for merged in self.rows.keys() & set(expert.merged):
                gone, row = self.rows.pop(merged), self.rows.setdefault(expert.id, Row())
                row.frames, row.scores, row.labels = (
                    row.frames + gone.frames,
                    row.scores + gone.scores,
                    row.labels + gone.labels,
                )
                row.samples = [*row.samples, *gone.samples][:SAMPLES]
                for span in self.spans:
                    if merged in span:
                        span[expert.id] += span.pop(merged)

    def html(self, ending: str) -> bytes:
        experts = {expert.id: expert for expert in self.model.experts}
        domains = [
            self._domain(route, experts.get(route)) for route in sorted(self.rows, key=lambda r: (r == NOVEL, r))
        ]
        return render(
            Path(__file__).with_name("report.html.jinja"),
            **self.names,
            mode=self.model.mode,
            ending=ending,
            alarms=alarms(map(vars, experts.values())),
            frames=self.frames,
            spans=len(self.spans),
            domains=domains,
            idle=len(experts.keys() - self.rows.keys()),
            skipped=self.skipped,
            skips=self.skips,
        )

    def _domain(self, route: int, expert: ExpertSummary | None) -> dict[str, Any]:
        row = self.rows[route]
        fixed = {SOURCE: ("Unadapted", "#777777"), NOVEL: ("Unrecognised", "#b8860b")}
        title, colour = fixed.get(route) or (f"Expert {route}", f"#{bytes(distinct_colour(route)).hex()}")
        closed = 1 - expert.gap / expert.first_gap if expert and expert.first_gap and expert.gap is not None else None
        return {
            "key": str(route),
            "title": title,
            "colour": colour,
            "expert": expert,
            "frames": row.frames,
            "closed": closed if expert and expert.steps >= FEW_STEPS else None,
            "verdict": _verdict(route, expert, closed),
            "score": row.scores / row.frames if row.labels else None,
            "labels": [(label.split(",")[0], count / row.frames) for label, count in row.labels.most_common(3)],
            "samples": sorted(row.samples, key=lambda sample: sample["number"]),
            "marks": [(index, span[route] / span.total()) for index, span in enumerate(self.spans) if span[route]],
        }


def _verdict(route: int, expert: ExpertSummary | None, closed: float | None) -> str:
    if route == NOVEL:
        return "These fit neither clean images nor any expert, so the base model served them."
    if expert is None:
        return "The base model served these: they look clean, or came before their domain had an expert."
    if expert.withdrawn:
        return f"Withdrawn: it no longer serves. {expert.alarm or ''}".strip()
    if expert.alarm:
        return expert.alarm
    if expert.rollbacks:
        return f"Rollbacks: {expert.rollbacks}. Its gap grew while it learnt, so it was put back. Check its frames."
    if expert.steps < FEW_STEPS:
        return "Too few steps to judge."
    if closed is None:
        return "There was no gap to close."
    if closed < 0:
        return "Its gap has grown. Check its frames, and consider dropping it."
    return "It has closed much of its gap." if closed >= 0.5 else "It has closed part of its gap."

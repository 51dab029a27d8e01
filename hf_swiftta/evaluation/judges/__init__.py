"""All that an evaluation does differently for each task."""

from __future__ import annotations

from ...tasks import CLASSIFICATION, DETECTION, SEGMENTATION
from ..subject import Subject
from .base import Judge
from .classification import LabelJudge
from .detection import BoxJudge
from .segmentation import MaskJudge

_JUDGES: dict[str, type[Judge]] = {CLASSIFICATION: LabelJudge, SEGMENTATION: MaskJudge, DETECTION: BoxJudge}


def judge_of(subject: Subject) -> Judge:
    return _JUDGES[subject.task.name](subject)

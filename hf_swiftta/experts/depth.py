"""How deep an expert's correction may go.

Early layers show a domain. Late ones mostly show content, and to align those is right only if the stream's content
is the calibration's. A shallow expert keeps to the pixels and a CNN's early statistics, and takes no gradient.
"""

from __future__ import annotations

from .learner import Expert

FEW_CLASSES = 100  # a stream may well show all of so many. Of more, it shows a corner that no calibration matches
SLIGHT = 3  # separations. Nearer than this to the source, a domain is as likely to be such a corner
FEW_SCENES = 100  # of video, whose scenes share their content with their neighbours
SURE = 0.82  # of the mean top score on clean images
SCORE_MOMENTUM = 0.98


def would_erase_content(expert: Expert, separations: float, lifted: bool) -> bool:
    """Whether what is left to align, for a model of many classes, is likelier to be content than shift."""
    video = expert.standing.frames > 2 * expert.images
    return lifted or separations < SLIGHT or (video and expert.images < FEW_SCENES)


def copes(expert: Expert, clean_score: float | None) -> bool:
    return clean_score is not None and expert.score is not None and expert.score > SURE * clean_score

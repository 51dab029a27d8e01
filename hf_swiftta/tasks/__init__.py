"""What a task needs: its inputs, its outputs, and what they mean."""

from __future__ import annotations

from ..models.network import Network
from .base import Task
from .classification import CLASSIFICATION, Classifier, Tagger
from .segmentation import SEGMENTATION, Segmenter

__all__ = ["CLASSIFICATION", "SEGMENTATION", "Task", "task_for"]


def task_for(network: Network, multi_label: bool | None) -> Task:
    """By the shape of the logits. Only the config, or the user, can say that several classes may hold at once."""
    problem = getattr(getattr(network.model, "config", None), "problem_type", None)
    if problem == "regression" and not multi_label:
        raise ValueError(
            "This model has problem_type='regression', and adaptation needs classes. If each of its outputs is the "
            "logit of a yes or a no, pass multi_label=True in the config."
        )
    if network.findings.dense:
        return Segmenter(network)
    several = problem == "multi_label_classification" if multi_label is None else multi_label
    return Tagger(network) if several or network.outputs == 1 else Classifier(network)

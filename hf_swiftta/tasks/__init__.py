"""What a task needs: its inputs, its outputs, and what they mean."""

from __future__ import annotations

from ..models.network import Network
from .base import Task
from .classification import CLASSIFICATION, Classifier, Tagger
from .detection import DETECTION, Detector
from .segmentation import SEGMENTATION, Segmenter

__all__ = ["CLASSIFICATION", "DETECTION", "SEGMENTATION", "Task", "task_for"]


def task_for(network: Network, multi_label: bool | None) -> Task:
    """By the shape of the logits. The config, the user or a final sigmoid says that several classes may hold."""
    problem = getattr(getattr(network.model, "config", None), "problem_type", None)
    if problem == "regression" and not multi_label:
        raise ValueError(
            "This model has problem_type='regression', and adaptation needs classes. If each of its outputs is the "
            "logit of a yes or a no, pass multi_label=True in the config."
        )
    if network.findings.form.boxes:
        return Detector(network, multi_label)
    if network.findings.form.dense:
        return Segmenter(network)
    if multi_label is None:
        multi_label = problem == "multi_label_classification" or network.findings.form.squashed == "sigmoid"
    return Tagger(network) if multi_label or network.outputs == 1 else Classifier(network)

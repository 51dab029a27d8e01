"""The supported architectures."""

from __future__ import annotations

from typing import Any

from . import hooks
from .base import Backbone
from .segformer import SegFormer
from .vit import ViT

#: By the name of the transformers class.
BACKBONES: dict[str, type[Backbone]] = {
    "ViTForImageClassification": ViT,
    "DeiTForImageClassification": ViT,
    "DeiTForImageClassificationWithTeacher": ViT,
    "SegformerForSemanticSegmentation": SegFormer,
}


def unsupported(name: str) -> str:
    return f"{name} is not supported. The supported models are {', '.join(BACKBONES)}."


def backbone_for(model: Any) -> Backbone:
    """The facts about a model, which is left as it is."""
    for cls in type(model).__mro__:
        if cls.__name__ in BACKBONES:
            return BACKBONES[cls.__name__](model, cls.__name__)
    hint = " To load a model by name, use SwiTTAWrapper.from_pretrained()." if isinstance(model, str) else ""
    raise TypeError(unsupported(type(model).__name__) + hint)


def take_over(backbone: Backbone) -> None:
    """Freeze a model, turn its dropout off and hook it."""
    backbone.model.requires_grad_(False).eval()
    hooks.install(backbone.hooked_modules())

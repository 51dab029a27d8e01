"""The supported architectures."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import hooks
from .base import Backbone
from .cnn import CNN
from .segformer import SegFormer
from .vit import ViT

#: By the name of the transformers class.
BACKBONES: dict[str, type[Backbone]] = {
    "ViTForImageClassification": ViT,
    "DeiTForImageClassification": ViT,
    "DeiTForImageClassificationWithTeacher": ViT,
    "SegformerForSemanticSegmentation": SegFormer,
    "ResNetForImageClassification": CNN,
    "TimmWrapperForImageClassification": CNN,
}
_PLAIN = "and any other classifier with BatchNorm2d that you load yourself and pass to SwiTTAWrapper()"


def unsupported(name: str) -> str:
    return f"{name} is not supported. The supported models are {', '.join(BACKBONES)}, {_PLAIN}."


def backbone_for(model: Any) -> Backbone:
    """The facts about a model, which is left as it is."""
    for cls in type(model).__mro__:
        if cls.__name__ in BACKBONES:
            return BACKBONES[cls.__name__](model, cls.__name__)
    classifies = not hasattr(model, "save_pretrained") or type(model).__name__.endswith("ForImageClassification")
    if classifies and isinstance(model, nn.Module) and any(isinstance(m, nn.BatchNorm2d) for m in model.modules()):
        return CNN(model, type(model).__name__)
    hint = " To load a model by name, use SwiTTAWrapper.from_pretrained()." if isinstance(model, str) else ""
    raise TypeError(unsupported(type(model).__name__) + hint)


@torch.inference_mode(False)
def take_over(backbone: Backbone, checkpointing: bool) -> None:
    """Freeze a model, turn its dropout off and hook it."""
    for module in backbone.model.modules():
        # Tensors made under inference_mode can take no part in a backward pass, but their copies can.
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_inference():
                setattr(
                    module, name, nn.Parameter(tensor.clone()) if isinstance(tensor, nn.Parameter) else tensor.clone()
                )
    backbone.model.requires_grad_(False).eval()
    hooks.install([*backbone.hooked_modules(), *backbone.heads])
    hooks.install_checkpoints(backbone.blocks if checkpointing else ())

"""What the wrapper needs to know about an architecture."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..hooks import Arguments, Taps
from ..media.scale import check_pixels
from ..numerics import non_finite_rows
from ..scenes import News
from ..statistics import describe

if TYPE_CHECKING:
    from ..config import Settings
    from ..experts.learner import Learner

CLASSIFICATION = "image-classification"
SEGMENTATION = "image-segmentation"
MAX_SIDE = 8192
T = TypeVar("T")


class _Reached(Exception):
    """Ends a pass at the router's module."""


class Backbone(ABC):
    """Declared facts about one model. A new architecture is a subclass, listed in `backbones/__init__.py`."""

    task: ClassVar[str]
    batch_size: ClassVar[int]  # for calibration and `predict`
    fewest_images: ClassVar[int]  # to calibrate on
    advised_images: ClassVar[int]

    router_module: nn.Module  # its input in the base model decides the route
    glances: ClassVar[bool] = False  # whether `glance` is a pass of its own, cheaper than `stem`
    descriptor_width: int
    channels: int
    classes: int
    blocks: Sequence[nn.Module] = ()  # that checkpointing may compute again
    heads: Sequence[nn.Linear] = ()  # whose input can be re-centred
    teaches: ClassVar[News] = News.SCENE  # the least that a frame must add for an expert to learn from it

    def __init__(self, model: Any, architecture: str) -> None:
        self.model, self.architecture = model, architecture

    @property
    @abstractmethod
    def presets(self) -> Mapping[str, Mapping[str, Any]]:
        """What differs from `Settings`, by preset."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype

    @property
    def labels(self) -> Mapping[int, str]:
        named = getattr(getattr(self.model, "config", None), "id2label", None)
        return named or {index: str(index) for index in range(self.classes)}

    @abstractmethod
    def hooked_modules(self) -> list[nn.Module]:
        """Every module that may be tapped."""

    @abstractmethod
    def learner(self, settings: Settings) -> Learner:
        """The kind of expert that this architecture takes. Raises if the settings do not suit it."""

    @abstractmethod
    def check_size(self, height: int, width: int, processor_size: tuple[int, int] | None) -> None:
        """Raise `ValueError` if the model cannot take images of this size."""

    def describe(self, hidden: Tensor) -> Tensor:
        """The input of `router_module` as (images, descriptor_width)."""
        return describe(hidden)

    def logits(self, pixels: Tensor) -> Tensor:
        return self.model(pixel_values=pixels, return_dict=True).logits

    def stem(self, pixels: Tensor) -> Tensor:
        """The input of `router_module`, and nothing beyond it."""
        return _input_of(self, pixels)

    def glance(self, pixels: Tensor) -> Tensor:
        """What the default router sees: `stem`, of as much of the image as it needs."""
        return self.stem(pixels)

    @property
    def glance_width(self) -> int:
        return self.descriptor_width

    def describe_glance(self, pixels: Tensor, glance: Tensor) -> Tensor:
        """(images, glance_width)."""
        return self.describe(glance)

    def resume(self, pixels: Tensor, hidden: Tensor) -> Tensor:
        """The logits, for a caller who has `stem(pixels)` already."""
        return self.logits(pixels)

    def routed(self, seen: Sequence[T]) -> T:
        """The first thing that a tap on `router_module` noted."""
        if not seen:
            raise ValueError(
                f"This {self.architecture} never calls its early {self.router_module}, so it cannot be routed."
            )
        return seen[0]

    def source_descriptor(self) -> Tensor | None:
        """The mean descriptor of clean images, if the model itself holds it."""
        return None

    def prepare(self, pixels: Tensor, processor_size: tuple[int, int] | None, ends: Tensor | None = None) -> Tensor:
        """Check a batch, and give it the model's device and dtype. `ends`, (2, channels), is black and white."""
        if not isinstance(pixels, Tensor):
            raise TypeError(
                f"pixel_values must be a torch.Tensor, got {type(pixels).__name__}. For images or paths, use predict()."
            )
        if not pixels.is_floating_point():
            raise TypeError(
                f"pixel_values must be floating point, got {pixels.dtype}. "
                "Normalise them with the image processor, or give the images to predict()."
            )
        channels = self.channels
        if pixels.ndim != 4 or pixels.shape[1] != channels:
            raise ValueError(
                f"pixel_values must have the shape (batch, {channels}, height, width), got {tuple(pixels.shape)}."
            )
        if len(pixels) == 0:
            raise ValueError(f"pixel_values is an empty batch, of shape {tuple(pixels.shape)}.")
        height, width = pixels.shape[2:]
        if max(height, width) > MAX_SIDE:
            raise ValueError(f"pixel_values is {height} x {width}; the limit is {MAX_SIDE} a side. Resize the images.")
        self.check_size(height, width, processor_size)
        given, pixels = pixels, pixels.detach().to(self.device, self.dtype)
        if bad := non_finite_rows(pixels):
            raise ValueError(f"pixel_values holds NaN or infinite values (as {pixels.dtype}) in images {bad}.")
        check_pixels(given, ends)
        return pixels.clone() if pixels.is_inference() else pixels


class TransformerBackbone(Backbone):
    """An architecture that adapts its LayerNorms, by gradient."""

    norms: dict[str, nn.LayerNorm]  # the adapted ones, under keys that outlive transformers' module names
    aligned_widths: list[int]  # of the layers whose features are aligned
    prompted_blocks: tuple[nn.Module, ...] = ()  # from `router_module` on; none if prompts do not fit
    patch_projection: nn.Conv2d | None = None  # embeds patches that do not overlap, which an equaliser needs

    watch_every = 1  # a settled expert's gap is measured on one image in this many

    def __init__(self, model: Any, architecture: str) -> None:
        super().__init__(model, architecture)
        self.channels, self.classes = model.config.num_channels, model.config.num_labels

    @abstractmethod
    def watch(self, taps: Taps) -> Callable[[], Tensor]:
        """Tap the aligned features. After the pass, the result gives their moments, (images, 2, F)."""

    def speed_up(self, taps: Taps) -> None:
        """Spare this pass work that neither the logits nor `watch` depend on."""

    def prototypes(self) -> Tensor | None:
        """Each class's direction among the aligned features, (classes, F), if an image has one class."""
        return None

    def patches(self, hidden: Tensor) -> Tensor:
        """(images, tokens, C) without the tokens that stand for no part of the image."""
        return hidden

    def describe(self, hidden: Tensor) -> Tensor:
        return describe(self.patches(hidden))

    def learner(self, settings: Settings) -> Learner:
        from ..experts.gradient import GradientLearner

        return GradientLearner(self, settings)


@torch.compiler.disable
def _input_of(backbone: Backbone, pixels: Tensor) -> Tensor:
    taps, seen = Taps(), list[Tensor]()

    def stop(arguments: Arguments) -> None:
        seen.append(arguments[0])
        raise _Reached

    taps.before[backbone.router_module].append(stop)
    with taps, contextlib.suppress(_Reached):
        backbone.logits(pixels)
    return backbone.routed(seen)

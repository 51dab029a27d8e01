"""CoTTA (Wang et al., CVPR 2022)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from .base import GradientMethod

SCALES = (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)

#: Given a model and pixels, yields the logits of each augmented view, brought back to the given shape.
Views = Callable[[nn.Module, Tensor, torch.Size], Iterator[Tensor]]


def scales_and_flips(model: nn.Module, pixels: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """The 14 views for segmentation."""
    for scale in SCALES:
        view = interpolate(pixels, scale_factor=scale, mode="bilinear")
        for flip in ((), (-1,)):
            logits = model(pixel_values=view.flip(flip)).logits.flip(flip)
            yield interpolate(logits.float(), shape[-2:], mode="bilinear")


class CoTTA(GradientMethod):
    """A student learns from its own moving average, and a few of its weights return to the source at every step.

    The teacher's answer is the output, and its class the target. Where the source model is unsure of a pixel,
    that answer is the mean over augmented views.
    """

    def __init__(
        self,
        model: nn.Module,
        seed: int,
        learning_rate: float = 6e-5 / 8,
        teacher_momentum: float = 0.999,
        restore: float = 0.01,
        confidence: float = 0.69,
        views: Views = scales_and_flips,
    ) -> None:
        self.student = model.eval()
        self.source, self.teacher = (copy.deepcopy(model).requires_grad_(False) for _ in range(2))
        super().__init__(model, model.parameters(), learning_rate, adam=True)
        self.teacher_momentum, self.restore, self.confidence, self.views = teacher_momentum, restore, confidence, views
        self.draws = torch.tensor(seed * 1_000_003)  # seeds each step, so that a resumed run draws the same

    def __call__(self, pixels: Tensor) -> Tensor:
        with torch.no_grad():
            target = self.teacher(pixel_values=pixels).logits.float().softmax(1)
            sure = self.source(pixel_values=pixels).logits.float().softmax(1).amax(1, keepdim=True) > self.confidence
            if not sure.all():
                views = [logits.softmax(1) for logits in self.views(self.teacher, pixels, target.shape)]
                target = torch.where(sure, target, torch.stack(views).mean(0))
        logits = self.student(pixel_values=pixels).logits.float()
        self.step(self.gradients(nn.functional.cross_entropy(logits, target.argmax(1))))

        generator = torch.Generator(pixels.device).manual_seed(int(self.draws))
        self.draws += 1
        with torch.no_grad():
            everyone = zip(self.parameters, self.teacher.parameters(), self.source.parameters(), strict=True)
            for student, teacher, source in everyone:
                teacher.lerp_(student, 1 - self.teacher_momentum)
                restored = torch.rand(student.shape, generator=generator, device=student.device) < self.restore
                student.copy_(torch.where(restored, source, student))
        return target.clamp_min(1e-30).log()

    def tensors(self) -> Mapping[str, Tensor]:
        teacher = {f"teacher.{index}": parameter.data for index, parameter in enumerate(self.teacher.parameters())}
        return {**super().tensors(), **teacher, "draws": self.draws}

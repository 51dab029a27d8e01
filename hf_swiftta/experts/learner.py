"""The contract between the step and a kind of expert."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ..hooks import Taps
from ..models.edits import Edit
from . import lessons
from .course import Course
from .head import Offset
from .standing import Standing

Tensors = Mapping[str, Tensor]
Shapes = dict[str, tuple[int, ...]]
MAX_NAME = 200
_AND = " / "  # between the names of experts that became one


@dataclass(frozen=True)
class Expert:
    """One expert. Its tensors are fp32, live on the CPU and are never changed in place."""

    tensors: Tensors  # what every saved bank holds
    resume: Tensors  # what only further learning needs
    images: int = 0
    steps: int = 0
    first_gap: float | None = None
    gap: float | None = None
    name: str | None = None
    pinned: bool = False
    merged: tuple[int, ...] = ()
    course: Course = field(default_factory=Course)
    shallow: bool = False  # see `depth.py`
    score: float | None = None  # the running mean of its top scores
    standing: Standing = field(default_factory=Standing)
    offset: Offset | None = None  # of the head's input, once it has been measured
    spectrum: Tensor | None = None  # likewise of a detector's images, less the source's
    marks: Tensor = field(default_factory=lessons.none)  # of the images that it has learnt from

    def news_to(self, other: Expert) -> int:
        """How many of its images the other has not learnt from."""
        return self.images - lessons.shared(self.marks, self.images, other.marks, other.images)

    def joined(self, other: Expert, share: float, learner: Learner) -> Expert:
        """One expert in place of both, with `share` of the other in its tensors."""
        result = other if share == 1 else self
        if 0 < share < 1:
            offset = self.offset.blend(other.offset, share) if self.offset and other.offset else None
            result = replace(learner.blend(self, other, share), offset=offset or self.offset or other.offset)
            if spectra := [expert.spectrum for expert in (self, other) if expert.spectrum is not None]:
                result = replace(result, spectrum=spectra[0].lerp(spectra[-1], share))
        names = dict.fromkeys(part for expert in (self, other) if expert.name for part in expert.name.split(_AND))
        return replace(
            result,
            images=self.images + other.news_to(self),
            marks=lessons.union(self.marks, other.marks),
            name=_AND.join(names)[:MAX_NAME] or self.name,
            merged=self.merged,
        )

    def judged(self, standing: Standing, learner: Learner) -> Expert:
        """With this standing; or, after a long withdrawal, an expert that knows nothing, in its place."""
        if standing.rested:
            return replace(learner.new_expert(None), name=self.name, merged=self.merged)
        return replace(self, standing=standing)


#: Called after the pass with the experts as they now are, its logits, and the best guess at the same images' classes,
#: also as logits. Returns the experts that learnt, by id.
Lesson = Callable[[Mapping[int, Expert], Tensor, Tensor], dict[int, Expert]]


def pupils_of(ids: Sequence[int], teaches: Sequence[bool]) -> dict[int, list[int]]:
    """The rows that teach each expert."""
    pupils = defaultdict(list)
    for row, expert_id in enumerate(ids):
        if teaches[row]:
            pupils[expert_id].append(row)
    return dict(pupils)


class Learner(ABC):
    """Measures the source, applies experts in a pass, and updates them after it."""

    exact = False  # whether an expert applies all that it measures, however well the model does without

    @abstractmethod
    def survey(self, taps: Taps, images: int) -> Callable[[Tensor], Tensors]:
        """Tap a clean pass. Given its logits, the result returns measurements with one row an image."""

    @abstractmethod
    def fit(self, measurements: Tensors) -> Tensors:
        """The source's statistics, from all surveys. They serve any settings."""

    @abstractmethod
    def source_shapes(self) -> Shapes:
        """The shapes of what `fit` returns."""

    @abstractmethod
    def layout(self) -> dict[str, int]:
        """The adapted layers and their widths, in the order of an expert's tensors."""

    @abstractmethod
    def new_expert(self, parent: Expert | None) -> Expert:
        """An expert that has seen nothing, and starts from `parent` or from the base model."""

    @abstractmethod
    def accepts(self, expert: Expert) -> bool:
        """Whether a loaded expert, of the right shapes and finite, can go on learning."""

    @abstractmethod
    def blend(self, kept: Expert, gone: Expert, share: float) -> Expert:
        """`kept`, with `share` of `gone` in its tensors."""

    @abstractmethod
    def takes_gradients(self, expert: Expert) -> bool:
        """Whether this expert has any use for a backward pass."""

    @abstractmethod
    def terms(self, source: Tensors, experts: Sequence[Expert | None]) -> Tensors:
        """All that a pass needs of these experts, with one row each, on the model's device. None is the base model."""

    @abstractmethod
    def apply(self, taps: Taps, terms: Tensors) -> object:
        """Apply one row of terms an image. It reads no value, so a graph can hold it."""

    @abstractmethod
    def attach(
        self, taps: Taps, source: Tensors, experts: Mapping[int, Expert], ids: Sequence[int], teaches: Sequence[bool]
    ) -> Lesson:
        """Apply each image's expert, and watch for what it teaches. An id not in `experts` is the base model.

        The lesson takes a backward pass if torch's gradients are on now.
        """

    @abstractmethod
    def fold(self, source: Tensors, expert: Expert) -> list[Edit]:
        """What the expert changes in the base model."""

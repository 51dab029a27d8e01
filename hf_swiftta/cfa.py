"""Contextual feature aggregation: what earlier frames of a stream say about this frame's class.

Frames are taken one by one, so the result does not depend on how a stream is cut into batches.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .config import Settings

#: One context per stream, the least recently used first.
Contexts = Mapping[str, Tensor]

STAY = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98)
FORGETTING = 0.99
# A model that is lost gives the same weak guess for every frame, which looks like a run. So a frame's
# evidence counts by its top score to the power TRUST, and independence has a lead of DOUBT sure frames.
TRUST, DOUBT = 2, 2
# The most, in nats, by which runs may lead independence, so that about ten sure changes of class undo any history.
MOST_LEAD = 30.0


class Aggregator(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __call__(
        self, contexts: Contexts, frames: Sequence[Tensor], streams: Sequence[str]
    ) -> tuple[list[Tensor], Contexts]:
        """Each frame's logits, (classes,), as log-probabilities in its stream's context; and the new contexts."""
        contexts, results = dict(contexts), []
        for logits, stream in zip(frames, streams, strict=True):
            alone = logits.float().log_softmax(0)
            result, contexts[stream] = self.step(contexts.pop(stream, None), alone)
            if len(contexts) > self.settings.max_streams:
                del contexts[next(iter(contexts))]
            # A confident frame outranks its context, or a one-frame event could never show.
            overruled = result.argmax() != alone.argmax()
            results.append(alone if overruled and alone.max() > math.log(self.settings.cfa_protect) else result)
        return results, contexts

    def preview(self, contexts: Contexts, streams: Sequence[str]) -> Callable[[Tensor], Tensor]:
        """A function that puts one batch of logits after another in context, on a private copy of the contexts."""
        names = iter(streams)

        def in_context(logits: Tensor) -> Tensor:
            nonlocal contexts
            results, contexts = self(contexts, logits.cpu().unbind(), [next(names) for _ in logits])
            return torch.stack(results).to(logits.device)

        return in_context

    @abstractmethod
    def step(self, context: Tensor | None, frame: Tensor) -> tuple[Tensor, Tensor]:
        """One frame's log-probabilities, (classes,), in context; and the next context."""

    @abstractmethod
    def accepts(self, context: Tensor, classes: int) -> bool:
        """Could `step` have made this context?"""


class Window(Aggregator):
    """Eq. 8 to 12: average the last 1 to C frames, and keep the most confident average.

    Log-probabilities stand in for logits: the two differ by a constant a frame, which softmax ignores.
    """

    def step(self, context: Tensor | None, frame: Tensor) -> tuple[Tensor, Tensor]:
        newest_first = frame[None] if context is None else torch.cat([frame[None], context])
        newest_first = newest_first[: self.settings.cfa_window]
        averages = (newest_first.cumsum(0) / torch.arange(1, len(newest_first) + 1)[:, None]).log_softmax(1)
        return averages[averages.amax(1).argmax()], newest_first

    def accepts(self, context: Tensor, classes: int) -> bool:
        return context.ndim == 2 and context.shape[1] == classes


class Filter(Aggregator):
    """The forward pass of a Markov chain in which the class stays with probability p, or is drawn anew.

    Several p run side by side, weighed by how well each has foreseen recent frames. On independent
    classes p = 0 wins, and that leaves a frame as it is. The context is (len(STAY), classes + 1):
    each chain's belief, then its log-evidence.
    """

    def step(self, context: Tensor | None, frame: Tensor) -> tuple[Tensor, Tensor]:
        classes = len(frame)
        if context is None:
            context = torch.cat([torch.full((len(STAY), classes), 1 / classes), torch.zeros(len(STAY), 1)], dim=1)
        stay = torch.tensor(STAY)[:, None]
        joint = (stay * context[:, :-1] + (1 - stay) / classes).log() + frame
        likelihood = joint.logsumexp(1, keepdim=True)
        belief = joint - likelihood
        evidence = FORGETTING * context[:, -1:] + (TRUST * frame.max()).exp() * likelihood
        evidence = evidence - evidence.max()
        doubt = DOUBT * math.log(classes)
        evidence[0].clamp_(min=-doubt - MOST_LEAD)
        weights = (evidence + doubt * (stay == 0)).log_softmax(0)
        return (belief + weights).logsumexp(0), torch.cat([belief.exp(), evidence], dim=1)

    def accepts(self, context: Tensor, classes: int) -> bool:
        belief = context[..., :-1] if context.shape == (len(STAY), classes + 1) else None
        return belief is not None and bool(((belief >= 0) & (belief <= 1.001)).all())


def aggregator(settings: Settings) -> Aggregator | None:
    kinds: dict[str, type[Aggregator]] = {"filter": Filter, "window": Window}
    return kinds[settings.cfa](settings) if settings.cfa in kinds else None

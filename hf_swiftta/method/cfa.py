"""Contextual feature aggregation: what earlier frames of a stream say about this frame's class.

Frames are taken one by one, so the result does not depend on how a stream is cut into batches.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import Settings
from ..frames import SAME_SCENE, SIDE

#: One context per stream, the least recently used first.
Contexts = Mapping[str, Tensor]

STAY = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95, 0.98)
FORGETTING = 0.99
# A model that is lost gives the same weak guess for every frame, which looks like a run. So a frame's
# evidence counts by its top score to the power TRUST, and independence has a lead of DOUBT sure frames.
TRUST, DOUBT = 2, 2
LEAST_DOUBT = 5.0  # in nats. Among few classes, two sure frames agree by chance
# The most, in nats, by which runs may lead independence, so that about ten sure changes of class undo any history.
MOST_LEAD = 30.0
# A stream's class shares are the mean of its last SHARE_MEMORY frames, which start from SHARE_PRIOR uniform ones.
SHARE_MEMORY, SHARE_PRIOR = 500, 1
# Well under FEW classes, the shares are known well enough to be the prior. Over many, most are still unseen, so the
# prior is uniform. A chain must still foresee frames better than a guess that follows the shares by LEAST_HEED.
FEW, LEAST_HEED = 30, 0.25
# A frame repeats the last one that counted if their logits differ by less than this share of their spread.
REPEAT = 0.1


class Aggregator(ABC):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __call__(
        self,
        contexts: Contexts,
        frames: Sequence[Tensor],
        streams: Sequence[str],
        thumbnails: Tensor | None = None,
        as_calibrated: Sequence[bool] | None = None,
    ) -> tuple[list[Tensor], Contexts]:
        """Each frame's logits, (classes,), as log-probabilities in its stream's context; and the new contexts.

        With no `thumbnails`, every frame is a scene of its own. A frame that is `as_calibrated` is never overruled.
        A frame whose thumbnail is all zeros shows nothing: it keeps its own answer, and leaves the context as it was.
        """
        contexts, results = dict(contexts), []
        empty = [False] * len(frames) if thumbnails is None else (thumbnails == 0).all(1).tolist()
        thumbnails = torch.zeros(len(frames), SIDE**2) if thumbnails is None else thumbnails
        for logits, stream, thumbnail, known, skipped in zip(
            frames, streams, thumbnails, as_calibrated or [False] * len(frames), empty, strict=True
        ):
            alone = logits.float().log_softmax(0)
            if skipped:
                results.append(alone)
                continue
            result, contexts[stream] = self.step(contexts.pop(stream, None), alone, thumbnail)
            if len(contexts) > self.settings.max_streams:
                del contexts[next(iter(contexts))]
            # A confident frame outranks its context, or a one-frame event could never show.
            protected = (0.0 if known else alone.max()) > math.log(self.settings.cfa_protect)
            result = self.scored(alone, result)
            results.append(alone if protected and result.argmax() != alone.argmax() else result)
        return results, contexts

    def scored(self, frame: Tensor, posterior: Tensor) -> Tensor:
        """The log-probabilities to report, given the frame's own and those that `step` gave."""
        return posterior

    @abstractmethod
    def step(self, context: Tensor | None, frame: Tensor, thumbnail: Tensor) -> tuple[Tensor, Tensor]:
        """One frame's log-probabilities, (classes,), in context; and the next context."""

    @abstractmethod
    def accepts(self, context: Tensor, classes: int) -> bool:
        """Could `step` have made this context?"""


class Window(Aggregator):
    """Eq. 8 to 12: average the last 1 to C frames, and keep the most confident average.

    Log-probabilities stand in for logits: the two differ by a constant a frame, which softmax ignores.
    """

    def step(self, context: Tensor | None, frame: Tensor, thumbnail: Tensor) -> tuple[Tensor, Tensor]:
        newest_first = frame[None] if context is None else torch.cat([frame[None], context])
        newest_first = newest_first[: self.settings.cfa_window]
        averages = (newest_first.cumsum(0) / torch.arange(1, len(newest_first) + 1)[:, None]).log_softmax(1)
        return averages[averages.amax(1).argmax()], newest_first

    def accepts(self, context: Tensor, classes: int) -> bool:
        return context.ndim == 2 and context.shape[1] == classes


class Chains(NamedTuple):
    """The filter's context, which is stored as these end to end."""

    posteriors: Tensor  # (len(STAY), classes)
    mixture: Tensor  # (classes,): the chains' mixture
    shares: Tensor  # (classes,)
    evidence: Tensor  # (2, len(STAY)): from frames that began a scene, and from those that continued one
    frames: Tensor  # (): behind the shares
    continued: Tensor  # (): whether the last frame did
    thumbnail: Tensor  # (SIDE ** 2,): of the last frame

    @classmethod
    def start(cls, classes: int) -> Chains:
        even, zero = torch.full((classes,), 1 / classes), torch.zeros(())
        return cls(even.expand(len(STAY), -1), even, even, torch.zeros(2, len(STAY)), zero, zero, torch.zeros(SIDE**2))

    @classmethod
    def unpacked(cls, context: Tensor | None, classes: int) -> Chains:
        start = cls.start(classes)
        if context is None:
            return start
        parts = context.split([part.numel() for part in start])
        return cls(*(part.view(like.shape) for part, like in zip(parts, start, strict=True)))

    def packed(self) -> Tensor:
        return torch.cat([part.flatten() for part in self])


class Filter(Aggregator):
    """The forward pass of a Markov chain in which the class stays with probability p, or is drawn anew.

    Several p run side by side, weighed by how much better than the stream's own class shares each has
    foreseen recent frames. So a stream that is merely lopsided shows no runs, p = 0 wins, and that leaves a
    frame as it is. The weights are kept apart for frames that continue a scene and for those that begin one.

    The chain only chooses the class. It takes frames for independent evidence, which neighbours are not, so its own
    probabilities are far too sure.
    """

    def step(self, context: Tensor | None, frame: Tensor, thumbnail: Tensor) -> tuple[Tensor, Tensor]:
        classes, stay = len(frame), torch.tensor(STAY)[:, None]
        last = Chains.unpacked(context, classes)
        # The chain with p = 0 holds the last frame's own probabilities.
        if context is not None and _repeats(frame.exp(), last.posteriors[0]):
            return (_log(last.mixture) - _log(last.posteriors[0]) + frame).log_softmax(0), context
        continues = int(last.thumbnail @ thumbnail > SAME_SCENE)
        posteriors = last.posteriors if continues == last.continued else last.mixture
        heed, even = 1 / (1 + (classes / FEW) ** 4), torch.tensor(1 / classes)
        prior, guess = even.lerp(last.shares, heed), even.lerp(last.shares, max(heed, LEAST_HEED))
        posteriors, foreseen = posteriors / prior, frame.exp()
        advantage = (posteriors * foreseen).sum(-1, keepdim=True) / (guess / prior * foreseen).sum()
        posteriors = ((stay * posteriors + 1 - stay).log() + frame).log_softmax(1)

        evidence, doubt = last.evidence.clone(), max(LEAST_DOUBT, DOUBT * math.log(classes))
        own = FORGETTING * evidence[continues] + foreseen.max() ** TRUST * (stay * advantage + 1 - stay).log()[:, 0]
        evidence[continues] = own - own.max()
        evidence[continues, 0].clamp_(min=-doubt - MOST_LEAD)
        result = (posteriors + (evidence[continues, :, None] + doubt * (stay == 0)).log_softmax(0)).logsumexp(0)

        frames = (last.frames + 1).clamp(max=SHARE_MEMORY)
        shares = last.shares.lerp(foreseen, 1 / (frames + SHARE_PRIOR))
        now = Chains(
            posteriors.exp(), result.exp(), shares, evidence, frames, torch.tensor(float(continues)), thumbnail
        )
        return result, now.packed()

    def scored(self, frame: Tensor, posterior: Tensor) -> Tensor:
        """The top class is the posterior's, and the top score is never above the frame's own."""
        own, chosen = int(frame.argmax()), int(posterior.argmax())
        if chosen != own and posterior[chosen] < frame[own]:
            return posterior
        swapped = frame.clone()
        swapped[[own, chosen]] = frame[[chosen, own]]
        return swapped

    def accepts(self, context: Tensor, classes: int) -> bool:
        if context.shape != Chains.start(classes).packed().shape:
            return False
        chains = Chains.unpacked(context, classes)
        return bool(chains.frames >= 0) and all(bool(((part >= 0) & (part <= 1.001)).all()) for part in chains[:3])


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def _repeats(now: Tensor, before: Tensor) -> bool:
    """Whether two frames' probabilities are so alike that the second adds no evidence, as with a frozen picture."""
    return bool((_log(now) - _log(before)).std() <= REPEAT * _log(now).std())


def aggregator(settings: Settings) -> Aggregator | None:
    kinds: dict[str, type[Aggregator]] = {"filter": Filter, "window": Window}
    return kinds[settings.cfa](settings) if settings.cfa in kinds else None

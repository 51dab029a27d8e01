"""What the check for harm keeps of an image's logits: a short sum of them, the top score and the answer."""

from __future__ import annotations

import torch
from torch import Tensor

from ..frames import pooled

SKETCH, CELLS = 64, 4  # logits are folded to this many values; a mask is read on a grid of this side
SCORE, ANSWER = SKETCH, SKETCH + 1  # the columns that follow
SEVERAL = -1  # the answer of a mask that has more than one class


def digest(logits: Tensor) -> Tensor:
    """(images, classes, ...) to (images, SKETCH + 2)."""
    logits = logits.detach().float()
    grid = pooled(logits, CELLS).flatten(2) if logits.ndim > 2 else logits[..., None]
    centred = (grid - grid.mean(1, keepdim=True)).flatten(1)
    sketch = torch.nn.functional.pad(centred, (0, -centred.shape[1] % SKETCH)).unflatten(1, (-1, SKETCH)).sum(1)
    scores, classes = grid.softmax(1).max(1)
    answers = torch.where((classes == classes[:, :1]).all(1), classes[:, 0], SEVERAL)
    return torch.cat([sketch, scores.mean(1, keepdim=True), answers[:, None]], dim=1)


def agreement(answers: Tensor) -> float:
    """The chance that two of the images got the same class. With fewer than two, they may be all of one."""
    if (count := len(answers)) < 2:
        return 1.0
    sizes = answers[answers != SEVERAL].unique(return_counts=True)[1]
    return int((sizes * (sizes - 1)).sum()) / (count * (count - 1))


def commonest(answers: Tensor) -> tuple[int, float]:
    """The commonest answer, and its share."""
    answer = answers.mode().values
    return int(answer), float((answers == answer).float().mean())

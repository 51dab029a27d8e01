"""The wrapper and its parts as benchmark methods, and the unadapted model."""

from __future__ import annotations

import copy
from collections.abc import Sequence, Set
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hf_swiftta import hooks
from hf_swiftta.config import Settings, SwiTTAConfig
from hf_swiftta.method import cfa
from hf_swiftta.models.form import boxes_in
from hf_swiftta.outputs import SwiTTAOutput
from hf_swiftta.wrapper import SwiTTAWrapper

from .base import Method, Queries


class Source(Method):
    def __init__(self, model: nn.Module) -> None:
        self.model = model.eval()

    @classmethod
    def bare(cls, model: nn.Module) -> Source:
        """To time others against: the very same weights, in modules with none of a wrapper's hooks."""
        bare = copy.deepcopy(model, {id(weight): weight for weight in (*model.parameters(), *model.buffers())})
        hooks.uninstall(bare)
        return cls(bare)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Any:
        """The logits, or a detector's `Queries`."""
        output = self.model(pixels)
        logits, boxes = getattr(output, "logits", output).float(), boxes_in(output)
        return logits if boxes is None or logits.ndim != 3 else Queries(logits, boxes)


class SwiTTA(Method):
    def __init__(self, wrapper: SwiTTAWrapper) -> None:
        self.wrapper = wrapper

    def __call__(self, pixels: Tensor) -> SwiTTAOutput:
        return self.wrapper(pixel_values=pixels)

    def save(self, folder: Path) -> None:
        self.wrapper.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        self.wrapper = SwiTTAWrapper.from_pretrained(folder, base_model=self.wrapper.model)


def expert_ids(model: SwiTTAWrapper) -> set[int]:
    return {number for expert in model.experts for number in (expert.id, *expert.merged)}


def head_start(model: SwiTTAWrapper) -> list[str]:
    """A note for the report, if our methods begin with experts that have learnt."""
    if not (images := sum(expert.images for expert in model.experts)):
        return []
    return [
        f"Not a cold start: the bank's {len(model.experts)} experts had already learnt from {images:,} images, "
        "and the baselines from none."
    ]


def bank_facts(model: SwiTTAWrapper, routes: Sequence[int], started_with: Set[int] = frozenset()) -> dict[str, Any]:
    """What a stream did to the bank, given the expert that served each frame."""
    return {
        "experts_created": len({*routes, *expert_ids(model)} - started_with - {0}),
        "experts_withdrawn": sum(expert.withdrawn for expert in model.experts),
        "share_served_by_experts": sum(map(bool, routes)) / len(routes),
        "experts": [asdict(expert) for expert in model.experts],
        "config": asdict(model.swiftta_config),
    }


class CFAAlone:
    """The ablation with no router and no experts."""

    def __init__(
        self, cfa: str = Settings.cfa, cfa_window: int = Settings.cfa_window, cfa_protect: float = Settings.cfa_protect
    ) -> None:
        fields: dict[str, Any] = {"cfa": cfa, "cfa_window": cfa_window, "cfa_protect": cfa_protect}
        SwiTTAConfig(**fields)  # which checks them
        self.settings = Settings(**fields)
        self.contexts: dict[str, Tensor] = {}

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        if (aggregate := cfa.aggregator(self.settings)) is None:
            return logits
        results, contexts = aggregate(self.contexts, logits.cpu().unbind(), [""] * len(logits))
        self.contexts = dict(contexts)
        return torch.stack(results)

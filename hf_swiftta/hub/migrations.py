"""Banks of earlier formats, as the present one would have saved them. Files on disk are never rewritten.

A migration has two halves, since a manifest is read with no model at hand and tensors only with one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cfa import STAY, Chains
from ..experts import lessons
from ..experts.standing import Standing
from ..models.network import Network
from ..routing.scenes import PICTURE, Scenes
from ..tasks import CLASSIFICATION

Tensors = dict[str, Tensor]


class Migration(NamedTuple):
    """From one format to the next. Each part changes what it is given, which no one has checked yet."""

    manifest: Callable[[dict[str, Any]], None]
    undo: Callable[[dict[str, Any]], None]  # for a bank that is pushed as it is
    tensors: Callable[[Tensors, Network, Any], None]
    resume: Callable[[Tensors, Network, Any], None]


def _manifest_1(data: dict[str, Any]) -> None:
    """The new stages are on, as in a new wrapper. They do nothing until a calibration has measured their source."""
    default = data["config"]["preset"] == "default"
    data["config"] |= {"exposure": default, "recentre": default and data["base"]["task"] == CLASSIFICATION}
    data["config"] |= {"budget": 2.0, "align_blocks": False}
    data["calibration"] |= {"score": None, "answer": None}
    for expert in data["experts"]:
        expert |= {"shallow": False, "score": None, "offset": None}
        expert["course"]["credit"] = 0.0
        expert["standing"] = {"frames": 0, "fault": None, "only_answer": None}


def _undo_1(data: dict[str, Any]) -> None:
    del data["route"], data["config"]["exposure"], data["config"]["recentre"], data["config"]["budget"]
    del data["config"]["align_blocks"]
    del data["calibration"]["score"], data["calibration"]["answer"], data["calibration"]["few_scenes"]
    for expert in data["experts"]:
        del expert["shallow"], expert["score"], expert["offset"], expert["standing"], expert["course"]["credit"]


def _tensors_1(tensors: Tensors, network: Network, manifest: Any) -> None:
    """Format 1 kept pure noise from a ViT's experts alone, and only if the clean images were no fine texture."""
    for expert in manifest.experts:
        own = sorted(name for name in tensors if name.startswith(f"experts.{expert.id}."))
        seed = b"".join(tensors[name].numpy().tobytes() for name in own)
        tensors[f"experts.{expert.id}.marks"] = lessons.made_up(expert.images, seed)
        if (common := manifest.config["common_share"]) and f"experts.{expert.id}.total" in tensors:
            total, weights = (tensors[f"experts.{expert.id}.{name}"] for name in ("total", "weights"))
            # Each class then had an equal part of this share of every move.
            shared = torch.cat([total, weights.sum()[None] / (1 - common)]) * (common / len(weights))
            tensors[f"experts.{expert.id}.shared"] = shared
    tensors["router.centroids"] = _not_lifted(tensors["router.centroids"])
    pictures = False
    if "source.profile" in tensors and network.patch_projection:
        shape = network.patch_projection.weight.shape[1:]
        coarse = tensors["source.profile"][: shape.numel()].view(shape)[0, :2, :2].flatten()
        pictures = bool(coarse[0] - coarse[1:].mean() > PICTURE)
    tensors["source.pictures"] = torch.tensor(pictures)


def _resume_1(tensors: Tensors, network: Network, manifest: Any) -> None:
    tensors["router.recent"] = _not_lifted(tensors["router.recent"])
    tensors |= {f"router.scenes.{name}": tensor for name, tensor in vars(Scenes.none()).items()}
    tensors["router.scores"] = torch.zeros(0)
    for expert in manifest.experts:
        tensors |= {f"standing.{expert.id}.{name}": getattr(Standing(), name) for name in ("hearings", "answers")}
    for name in [name for name in tensors if name.endswith(".pending_images")]:
        tensors[name.replace("_images", "_passes")] = tensors[name].clone()
    for index in range(len(manifest.streams) if manifest.config["cfa"] == "filter" else 0):
        beliefs, evidence = tensors[f"contexts.{index}"].view(len(STAY), -1).split([network.outputs, 1], dim=1)
        verdict = (beliefs * evidence.softmax(0)).sum(0)
        chains = Chains.start(network.outputs)._replace(beliefs=beliefs, verdict=verdict, evidence=evidence.T[[0, 0]])
        tensors[f"contexts.{index}"] = chains.packed()


def _not_lifted(points: Tensor) -> Tensor:
    return torch.nn.functional.pad(points, (0, 1))


_MIGRATIONS = [Migration(_manifest_1, _undo_1, _tensors_1, _resume_1)]
FORMAT_VERSION = len(_MIGRATIONS) + 1
#: What a migration raises on a bank that its own format would have refused.
MISSHAPEN = (KeyError, TypeError, IndexError, RuntimeError)


def since(version: int) -> list[Migration]:
    return _MIGRATIONS[version - 1 :]

"""Checkpoints that hold features and no head, such as DINOv2's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from hf_swiftta.hub.loading import Place
from hf_swiftta.hub.remote import Access

from .head import last_linear

PLACEHOLDER_CLASSES = 2


@dataclass(frozen=True)
class Headless:
    place: Place

    @classmethod
    def find(cls, name: str) -> Headless | None:
        """None for anything else that a name can stand for: a model with a head, or a bank."""
        place = Place.find(name, None, "", Access())
        try:
            config = transformers.PreTrainedConfig.get_config_dict(place.name, revision=place.commit)[0]
        except OSError:  # a bank has no config.json
            return None
        return cls(place) if str((config.get("architectures") or [""])[0]).endswith("Model") else None

    def load(self, dtype: str | None) -> tuple[Any, Any]:
        """A classifier and its processor. The head means nothing, and is the same at every load, as caches need."""
        name, auto = self.place.name, transformers.AutoModelForImageClassification
        # At a commit, transformers asks no service to convert a repository that has no safetensors.
        where = {"revision": self.place.commit, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(name, **where)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise ValueError(f"{name} is a {config.architectures[0]}, for which transformers has no image classifier.")
        config.num_labels = PLACEHOLDER_CLASSES
        # A config's own attn_implementation can name a kernel on the Hub, which is code.
        options = {"dtype": dtype or "auto", "use_safetensors": True, "attn_implementation": None, **where}
        try:
            with _no_warnings():  # of the new head, which is expected
                model, report = auto.from_pretrained(name, config=config, output_loading_info=True, **options)
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(f"The weights of {name} cannot be loaded: {error!r:.300}") from error
        path, head = last_linear(model)
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(f"{path}.")):
            raise ValueError(f"{name} lacks more of a {type(model).__name__} than its head: {missing[:3]}.")
        with torch.no_grad():
            for parameter in head.parameters():
                parameter.copy_(torch.linspace(-0.1, 0.1, parameter.numel()).view_as(parameter))
        if (processor := self.place.image_processor()) is None:
            raise ValueError(f"{name} has no image processor. Add the model's preprocessor_config.json to it.")
        return model, processor


@contextmanager
def _no_warnings() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)

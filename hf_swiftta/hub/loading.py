"""Finding what a name stands for, a bank or a base model, and loading the base."""

from __future__ import annotations

import json
import logging
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ..backbones import BACKBONES, unsupported
from ..backbones.base import MAX_SIDE
from ..media.processors import from_timm
from . import folder, manifest, remote
from .format import Package
from .manifest import Origin
from .remote import Access

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Place:
    """A folder, or a Hub repository at one commit."""

    name: str
    commit: str | None
    subfolder: str
    access: Access

    @classmethod
    def find(cls, name: Name, revision: str | None, subfolder: str, access: Access) -> Place:
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str((path / subfolder).resolve()), None, "", access)
        if not isinstance(name, str) or not re.fullmatch(manifest.REPO_ID, name) or path.exists():
            raise FileNotFoundError(f"{os.fspath(name)!r} is neither a folder nor a Hub id.")
        return cls(name, remote.resolve(name, revision, access), subfolder, access)

    @property
    def origin(self) -> Origin:
        if self.commit is None:
            return Origin(path=self.name)
        return Origin() if self.subfolder else Origin(id=self.name, commit=self.commit)

    def bank(self) -> Package | None:
        if self.commit is not None:
            return remote.pull(self.name, self.commit, self.subfolder, self.access)
        return folder.read(Path(self.name)) if Path(self.name, manifest.NAME).exists() else None

    def model(self, dtype: torch.dtype | str | None, architecture: str | None = None) -> Any:
        """The base model, from safetensors alone and with no code of the repository's."""
        if not self._has("config.json"):
            raise FileNotFoundError(f"{self.name} holds neither a bank ({manifest.NAME}) nor a model (config.json).")
        config = transformers.PreTrainedConfig.get_config_dict(self.name, **self._arguments())[0]
        if "pretrained_cfg" in config:
            architecture = "TimmWrapperForImageClassification"
            if not transformers.utils.is_timm_available():
                raise ValueError(f"{self.name} is a timm model. Install timm to load it.")
        architecture = architecture or (config.get("architectures") or [config.get("model_type")])[0]
        if architecture not in BACKBONES:
            raise ValueError(f"{self.name}: {unsupported(str(architecture))}")
        model, report = getattr(transformers, architecture).from_pretrained(
            self.name, dtype=dtype or "auto", use_safetensors=True, output_loading_info=True, **self._arguments()
        )
        if report["missing_keys"]:
            raise ValueError(
                f"{self.name} is no trained {architecture}: it lacks {sorted(report['missing_keys'])[:3]}."
            )
        return model

    def image_processor(self) -> Any:
        if not self._has("preprocessor_config.json"):
            config = transformers.PreTrainedConfig.get_config_dict(self.name, **self._arguments())[0]
            return from_timm(config["pretrained_cfg"]) if "pretrained_cfg" in config else None
        return _auto_processor(self.name, **self._arguments())

    def _has(self, name: str) -> bool:
        if self.commit is None:
            return Path(self.name, name).is_file()
        return remote.has(self.name, self.commit, self.subfolder, name, self.access)

    def _arguments(self) -> dict[str, Any]:
        return {"revision": self.commit, "subfolder": self.subfolder, **self.access.arguments()}


def base_of(package: Package, base_model: Any, dtype: torch.dtype | str | None, access: Access) -> tuple[Any, Origin]:
    """A bank's base model, from `base_model` if that is given, and the origin to record from now on."""
    saved = package.manifest.base.origin
    if isinstance(base_model, torch.nn.Module):
        return base_model, saved
    if package.manifest.base.architecture not in BACKBONES:
        raise ValueError(
            f"The bank at {package.where} was learnt on a {package.manifest.base.architecture}, which cannot be "
            "loaded by name. Build that module, load its weights, and pass it as base_model=."
        )
    if base_model is None:
        base_model = saved.path if saved.path and Path(saved.path).is_dir() else saved.id
    if base_model is None:
        problem = f"its base model's folder, {saved.path}, is gone" if saved.path else "it names no base model"
        raise ValueError(
            f"Cannot load the bank at {package.where}: {problem}. Pass base_model= (a Hub id or a folder)."
        )
    place = Place.find(base_model, saved.commit if base_model == saved.id else None, "", access)
    model = place.model(dtype or package.manifest.base.dtype, package.manifest.base.architecture)
    # A local mirror of a Hub model keeps the Hub's name, for the card and for other machines.
    return model, place.origin if place.commit else saved.model_copy(update={"path": place.name})


def origin_of(model: Any) -> Origin:
    """Where a model that the caller loaded came from, as far as it knows."""
    name = str(getattr(model, "name_or_path", ""))
    if name and Path(name).is_dir():
        return Origin(path=str(Path(name).resolve()))
    return Origin(id=name) if re.fullmatch(manifest.REPO_ID, name) else Origin()


def processor_from(package: Package) -> Any:
    settings = package.manifest.image_processor
    if settings is None:
        return None
    for key in ("size", "crop_size", "pad_size"):
        size = settings.get(key)
        for side in size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]:
            if side is not None and not (type(side) is int and 0 < side <= MAX_SIDE):
                raise manifest.damaged(
                    package.where, f"image_processor.{key} must be 1 to {MAX_SIDE}, got {size!r:.80}"
                )
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "preprocessor_config.json").write_text(json.dumps(settings))
        try:
            return _auto_processor(scratch)
        except (ValueError, TypeError, OSError, AttributeError) as error:
            cause = f"image_processor does not describe one of transformers' own ({error!s:.200})"
            raise manifest.damaged(package.where, cause) from error


def _auto_processor(name: str, **arguments: Any) -> Any:
    """With Pillow's backend, which gives the same numbers whether or not torchvision is installed."""

    def relevant(record: logging.LogRecord) -> bool:  # transformers advises torchvision even so
        return "requires torchvision" not in str(record.msg)

    log = logging.getLogger("transformers.utils.import_utils")
    log.addFilter(relevant)
    try:
        return transformers.AutoImageProcessor.from_pretrained(
            name, backend="pil", trust_remote_code=False, **arguments
        )
    finally:
        log.removeFilter(relevant)

"""A folder that PEFT saved: which model it needs, and putting the two together."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import configs

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")  # peft opens the second with torch's weights-only reader
_PREFIX = "base_model.model."
_TYPES = {
    "base_model_name_or_path": str | None,
    "revision": str | None,
    "modules_to_save": list[str] | None,
    "auto_mapping": dict[str, Any] | None,
}
_SCALARS = {"bool": bool | None, "int": configs.Number, "float": configs.Number}


class Adapter:
    def __init__(self, name: str, config: Path, weights: Path | None) -> None:
        if find_spec("peft") is None:
            raise ValueError(f"{name} is a PEFT adapter. Install peft to load it.")
        if weights is None:
            raise FileNotFoundError(f"{name} has {CONFIG}, but no {WEIGHTS[0]}.")
        import peft
        from transformers.modeling_utils import load_state_dict

        settings = configs.read(config)
        kinds = {method.value: kind for method, kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
        if (kind := kinds.get(str(settings.get("peft_type")))) is None:
            raise ValueError(
                f"{config}: peft has no peft_type {settings.get('peft_type')!r:.80}. Correct it, or upgrade peft."
            )
        fields = [field for field in dataclasses.fields(kind) if field.default is not None]
        declared = {field.name: getattr(field.type, "__name__", field.type) for field in fields}
        scalars = {key: _SCALARS[name] for key, name in declared.items() if name in _SCALARS}
        self.settings = settings = configs.typed(settings, _TYPES | scalars, config)
        self.kind = kind
        self.name, self.folder = name, weights.parent
        self.base, self.revision = settings.get("base_model_name_or_path"), settings.get("revision")
        self.saved = settings.get("modules_to_save") or ()
        self.architecture = (settings.get("auto_mapping") or {}).get("base_model_class")
        tensors = load_state_dict(weights, weights_only=True)
        self.shapes = {key.removeprefix(_PREFIX): tensor.shape for key, tensor in tensors.items()}

    @property
    def outputs(self) -> int | None:
        """Of the head that it brings, if it does."""
        saved = {
            key: shape[0]
            for key, shape in self.shapes.items()
            if len(shape) > 1 and key.endswith(".weight") and any(f".{name}." in f".{key}" for name in self.saved)
        }
        heads = [count for key, count in saved.items() if "classifier" in key] or list(saved.values())
        return heads[0] if len(set(heads)) == 1 else None

    def lacks(self, keys: Collection[str]) -> list[str]:
        return sorted(key for key in keys if key not in self.shapes)

    def applied_to(self, model: Any) -> Any:
        import peft

        with warnings.catch_warnings(), configs.copied({CONFIG: self.settings}) as scratch:
            # It would go on with those layers untuned.
            warnings.filterwarnings("error", message=".*(missing|unexpected) adapter keys")
            try:
                config = self.kind.from_pretrained(str(scratch))
                return peft.PeftModel.from_pretrained(model, str(self.folder), config=config, torch_device="cpu")
            except (UserWarning, RuntimeError, KeyError, TypeError, ValueError, AttributeError) as error:
                raise ValueError(
                    f"The adapter at {self.name} does not fit its base model: {error!s:.300} Check its {CONFIG}. If "
                    "the base was changed before tuning, as by a head of your own, build it, apply the adapter with "
                    "peft, and wrap that."
                ) from error

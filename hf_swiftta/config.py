"""The settings of a wrapper."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

MAX_EXPERTS = 256
MAX_STREAMS = 4096
MAX_SIDE = 8192

_Positive = Annotated[float, Field(gt=0)]
_Weight = Annotated[float, Field(ge=0)]
_Share = Annotated[float, Field(gt=0, le=1)]
_Momentum = Annotated[float, Field(ge=0, lt=1)]
_Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
_Listed = BeforeValidator(lambda value: list(value) if isinstance(value, tuple) else value)
_Module = Annotated[str, Field(min_length=1, max_length=1000)]

#: Fields that overrule what tracing finds. They stay None unless they are given.
OVERRIDES = ("target_modules", "router_module", "head_module", "multi_label", "input_size")
OPTIONAL = (*OVERRIDES, "class_shares")
#: Fields that give a bank's tensors their shape or meaning. They are fixed once it has experts.
STRUCTURAL = (
    "router",
    "prompts",
    "delta_units",
    "optimizer",
    "class_term",
    "align_blocks",
    "batch_norm",
    "common_share",
)


@dataclass(frozen=True, kw_only=True, config=ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))
class SwiTTAConfig:
    """How a wrapper routes, learns and smooths. `docs/api.md` describes each field.

    A field left at `None` takes the preset's value for the wrapped architecture.
    `SwiTTAWrapper.swiftta_config` holds the result.

    >>> SwiTTAConfig(cfa="off").cfa
    'off'
    >>> SwiTTAConfig.paper(prompts=4).preset
    'paper'
    """

    preset: Literal["default", "paper"] = "default"
    class_shares: Literal["even"] | dict[str | int, _Weight] | list[_Weight] | None = None

    router: Literal["groups", "paper", "single"] | None = None
    router_momentum: _Momentum | None = None
    separation: _Positive | None = None
    max_experts: Annotated[int, Field(ge=2, le=MAX_EXPERTS)] | None = None

    exposure: bool | None = None
    recentre: bool | None = None
    equaliser: bool | None = None
    norm_statistics: bool | None = None
    layer_norms: bool | None = None
    prompts: Annotated[int, Field(ge=0, le=256)] | None = None
    delta_units: Literal["relative", "plain"] | None = None

    align_blocks: bool | None = None
    alignment_weight: _Weight | None = None
    entropy_weight: _Weight | None = None
    class_term: bool | None = None
    statistics_momentum: _Momentum | None = None

    optimizer: Literal["adam", "sgd"] | None = None
    learning_rate: _Positive | None = None
    gradient_momentum: _Momentum | None = None
    variance_momentum: _Momentum | None = None
    schedule: Literal["age", "constant", "batch"] | None = None
    images_per_step: Annotated[int, Field(ge=1)] | None = None
    settle_after: Annotated[int, Field(ge=0)] | None = None
    budget: Annotated[float, Field(ge=1)] | None = None
    guard: bool | None = None
    checkpointing: bool | None = None

    batch_norm: Literal["blend", "balanced"] | None = None
    test_share: _Share | None = None
    class_rate: _Share | None = None
    common_share: _Momentum | None = None

    cfa: Literal["filter", "window", "off"] | None = None
    cfa_window: Annotated[int, Field(ge=1, le=1024)] | None = None
    cfa_protect: _Share | None = None
    max_streams: Annotated[int, Field(ge=1, le=MAX_STREAMS)] | None = None

    target_modules: Annotated[list[_Module], Field(min_length=1, max_length=10_000), _Listed] | _Module | None = None
    router_module: _Module | None = None
    head_module: _Module | None = None
    multi_label: bool | None = None
    input_size: Annotated[list[_Side], Field(min_length=2, max_length=2), _Listed] | None = None

    @classmethod
    def paper(cls, **changes: Any) -> SwiTTAConfig:
        """The paper's method, with any fields changed. `docs/method.md` lists what it leaves open."""
        return cls(preset="paper", **changes)


@dataclasses.dataclass(frozen=True)
class Settings:
    """A `SwiTTAConfig` with nothing left open: what the parts read. The values are a ViT's defaults."""

    preset: str = "default"
    class_shares: list[float] | None = None  # one for each class
    router: str = "groups"
    router_momentum: float = 0.98
    separation: float = 0.15
    max_experts: int = 32
    exposure: bool = True
    recentre: bool = True
    equaliser: bool = True
    norm_statistics: bool = True
    layer_norms: bool = False
    prompts: int = 0
    delta_units: str = "relative"
    align_blocks: bool = False
    alignment_weight: float = 1.0
    entropy_weight: float = 0.02
    class_term: bool = True
    statistics_momentum: float = 0.9
    optimizer: str = "adam"
    learning_rate: float = 0.02
    gradient_momentum: float = 0.5
    variance_momentum: float = 0.99
    schedule: str = "age"
    images_per_step: int = 16
    settle_after: int = 64
    budget: float = 2.0
    guard: bool = True
    checkpointing: bool = False
    batch_norm: str = "blend"
    test_share: float = 0.5
    class_rate: float = 0.25
    common_share: float = 0.0
    cfa: str = "filter"
    cfa_window: int = 16
    cfa_protect: float = 0.9
    max_streams: int = 256
    target_modules: list[str] | str | None = None
    router_module: str | None = None
    head_module: str | None = None
    multi_label: bool | None = None
    input_size: list[int] | None = None

    def public(self) -> SwiTTAConfig:
        return SwiTTAConfig(**dataclasses.asdict(self))


def changed(config: SwiTTAConfig, fields: Mapping[str, Any]) -> SwiTTAConfig:
    if not isinstance(config, SwiTTAConfig):
        raise TypeError(f"config must be a SwiTTAConfig, got {type(config).__name__}.")
    return dataclasses.replace(config, **fields)

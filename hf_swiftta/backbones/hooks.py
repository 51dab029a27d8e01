"""Forward hooks that do nothing unless the present call, in the present thread, has asked for it.

The hooks hold no state. So the bare model stays unadapted, threads and wrappers can share one
model, and a copy or a pickle of it carries nothing along.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

Arguments = tuple[Any, ...]


class Taps:
    """What one call does at each module. A tap returns a replacement, or None to leave things be."""

    def __init__(self) -> None:
        self.before: dict[nn.Module, list[Callable[[Arguments], Arguments | None]]] = defaultdict(list)
        self.after: dict[nn.Module, list[Callable[[Tensor], Tensor | None]]] = defaultdict(list)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)


_ACTIVE: ContextVar[Taps | None] = ContextVar("swiftta_taps", default=None)


def install(modules: Iterable[nn.Module]) -> None:
    """Make modules answer to `Taps`. A module is hooked once, however often it is wrapped."""
    for module in modules:
        if _before not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_before)
            module.register_forward_hook(_after)


def uninstall(model: nn.Module) -> None:
    """Remove our hooks, and only ours: transformers has some of its own."""
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_before, _after)]:
                del hooks[key]


def _before(module: nn.Module, arguments: Arguments) -> Arguments:
    taps = _ACTIVE.get()
    # A tap may add further taps to its own module: the router's does, and they run next.
    for tap in taps.before.get(module, ()) if taps else ():
        arguments = tap(arguments) or arguments
    return arguments


def _after(module: nn.Module, arguments: Arguments, output: Any) -> Any:
    taps = _ACTIVE.get()
    for tap in taps.after.get(module, ()) if taps else ():
        replacement = tap(output)
        output = output if replacement is None else replacement
    return output

"""Every part that a config or a command picks by name, ours and plug-ins' alike."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from hla_vit.errors import UserError

Part = TypeVar("Part")

# Where our own parts of each kind register. They are imported on first use, since most need torch.
HOMES = {
    "reader": "hla_vit.packing.readers",
}
_parts: dict[str, dict[str, Any]] = {kind: {} for kind in HOMES}


def register(kind: str, name: str) -> Callable[[Part], Part]:
    """A decorator that makes a class or function available under `name`."""

    def add(part: Part) -> Part:
        if name in _parts[kind]:
            raise UserError(f"There is already a {kind} called '{name}'. Give yours another name.")
        _parts[kind][name] = part
        return part

    return add


@cache
def _import_ours(kind: str) -> None:
    home = import_module(HOMES[kind])
    for module in pkgutil.iter_modules(getattr(home, "__path__", [])):
        import_module(f"{home.__name__}.{module.name}")


def parts(kind: str) -> dict[str, Any]:
    """All parts of a kind, by name."""
    _import_ours(kind)
    return _parts[kind]

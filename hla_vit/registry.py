"""Every part that a config or a command picks by name, ours and plug-ins' alike."""

import inspect
import pkgutil
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from hla_vit import plugins
from hla_vit.errors import UserError, some


class Kind(NamedTuple):
    home: str
    """Where our own parts register. It is imported on first use, since most need torch."""
    supplied: str = ""
    """The arguments that hla-vit passes to a part that asks for them. Its other arguments are settings."""


KINDS = {
    "backbone": Kind("hla_vit.model.backbones", "config layout"),
    "stream": Kind("hla_vit.model.streams", "channels size num_classes config"),
    "augmentation": Kind("hla_vit.data.augment", "size classes"),
    "loss": Kind("hla_vit.training.losses", "classes class_counts widths"),
    "optimizer": Kind(
        "hla_vit.training.optimizers",
        "params lr weight_decay precision fused foreach capturable differentiable",
    ),
    "metric": Kind("hla_vit.evaluation.metrics", "probabilities labels classes"),
    "reader": Kind("hla_vit.packing.readers"),
}
_parts: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
_plugins: dict[tuple[str, str], plugins.Plugin] = {}


def register[Part](kind: str, name: str) -> Callable[[Part], Part]:
    """A decorator that makes a class or function available under `name`."""
    if kind not in KINDS:
        raise UserError(f"There is no kind of part called '{kind}'. Choose one of {', '.join(KINDS)}.")
    caller: Any = inspect.currentframe()
    plugin = plugins.identify(caller.f_back.f_globals)
    if plugin:
        _import_ours(kind)
        if not name.isidentifier():
            raise UserError(f"'{name}' cannot name a {kind}. Use letters, digits and underscores.")

    def add(part: Part) -> Part:
        if kind in ("augmentation", "loss") and not isinstance(part, type):
            raise UserError(
                f"The {kind} '{name}' is a function. Make it the forward method of an nn.Module class."
            )
        earlier = _plugins.get((kind, name))
        reloaded = plugin and earlier and plugin.name == earlier.name
        if name in _parts[kind] and not reloaded:
            raise UserError(f"There is already a {kind} called '{name}'. Give yours another name.")
        _parts[kind][name] = part
        if plugin:
            _plugins[kind, name] = plugin
        return part

    return add


@cache
def _import_ours(kind: str) -> None:
    home = import_module(KINDS[kind].home)
    for module in pkgutil.iter_modules(getattr(home, "__path__", [])):
        import_module(f"{home.__name__}.{module.name}")


def parts(kind: str) -> dict[str, Any]:
    """All parts of a kind, by name."""
    _import_ours(kind)
    plugins.load_installed()
    return _parts[kind]


def find(kind: str, name: str) -> Any:
    known = parts(kind)
    if name in known:
        return known[name]
    if kind == "backbone":  # timm has too many networks to register each.
        return known["timm"]
    raise UserError(
        f"There is no {kind} called '{name}'. Choose one of {some(sorted(known), 20)}, "
        "or name the file that registers it with --plugin FILE."
    )


def settings_of(kind: str, name: str) -> dict[str, inspect.Parameter]:
    """The arguments of a part that a config may give."""
    parameters = inspect.signature(find(kind, name), eval_str=True).parameters
    return {
        key: parameter
        for key, parameter in parameters.items()
        if key not in KINDS[kind].supplied.split()
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def build(kind: str, name: str, arguments: Mapping[str, Any], /, **supplied: Any) -> Any:
    """Calls a part with its settings, and with what it asks for of `supplied`."""
    part = find(kind, name)
    wanted = inspect.signature(part).parameters
    return part(**{key: value for key, value in supplied.items() if key in wanted}, **arguments)


def plugin_of(kind: str, name: str) -> plugins.Plugin | None:
    """None for a part of our own."""
    parts(kind)
    return _plugins.get((kind, name))


def loaded_plugins() -> list[str]:
    return sorted({f"{plugin.name} with SHA-256 {plugin.sha256[:12]}" for plugin in _plugins.values()})


def plugin_records(used: Iterable[tuple[str, str]]) -> list[dict[str, str]]:
    """What a config or model stores about these parts: a plug-in's name and hash, never a way to run it."""
    return [
        {"part": f"{kind} {name}", "plugin": plugin.name, "sha256": plugin.sha256}
        for kind, name in used
        if (plugin := plugin_of(kind, name))
    ]


def require(used: Iterable[tuple[str, str]], records: Iterable[Mapping[str, str]]) -> None:
    """Refuses parts whose recorded plug-in is not loaded, and warns where it has changed."""
    recorded = {record.get("part"): record for record in records}
    for kind, name in used:
        if not (record := recorded.get(f"{kind} {name}")):
            continue
        if not (plugin := plugin_of(kind, name)):
            raise UserError(
                f"The {kind} '{name}' comes from the plug-in {record.get('plugin')}, which is not loaded. "
                f"If you trust its code, add --plugin {record.get('plugin')}, with its path. "
                "In Python, import it."
            )
        if plugin.sha256 != record.get("sha256"):
            warnings.warn(
                f"The plug-in {plugin.name} has changed since these settings were stored, "
                "so results may differ.",
                stacklevel=1,
            )

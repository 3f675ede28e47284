"""Settings by their dotted names, such as `train.lr`: the form in which they are merged and compared."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from hla_vit.config.settings import OPERATIONAL, Config, Picks
from hla_vit.errors import UserError
from hla_vit.yaml_files import dump_yaml

SECTIONS: dict[str, Any] = {
    field.name: field.type for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)
}
FIELDS = {field.name: field for field in dataclasses.fields(Config) if field.name not in SECTIONS} | {
    f"{name}.{field.name}": field
    for name, section in SECTIONS.items()
    for field in dataclasses.fields(section)
    if field.name != "arguments"
}
PATHS = ("data", "model.weights", "model.init", "train.teacher")
"""Settings that may name a local file."""


def marks(annotation: Any) -> tuple[Any, ...]:
    return getattr(annotation, "__metadata__", ())


KINDS = {
    name: mark.kind for name, field in FIELDS.items() for mark in marks(field.type) if isinstance(mark, Picks)
}
"""The kind of part that each picking setting names."""


def picks_several(setting: str) -> bool:
    return isinstance(FIELDS[setting].default, tuple)


def picked(setting: str, value: Any) -> dict[str, str]:
    """The names of the parts that a setting's value picks, by the prefix of their arguments."""
    return {f"{setting}.{name}": name for name in value} if picks_several(setting) else {setting: value}


def is_argument(name: str) -> bool:
    return ".".join(name.split(".")[:2]) in KINDS and name not in KINDS


def _entries(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield name, list(value) if isinstance(value, tuple) else value
    elif name in KINDS and picks_several(name):
        yield name, list(value)
        for part, arguments in value.items():
            yield from _entries(f"{name}.{part}", arguments)
    elif name in KINDS:
        for key, item in value.items():
            yield name if key == "name" else f"{name}.{key}", item
    elif name in SECTIONS or name.removesuffix(".arguments") in SECTIONS or _is_one_of_several(name):
        for key, item in value.items():
            yield from _entries(f"{name.removesuffix('.arguments')}.{key}", item)
    else:
        yield name, value


def _is_one_of_several(name: str) -> bool:
    setting = name.rpartition(".")[0]
    return setting in KINDS and picks_several(setting)


def flatten(settings: Mapping[str, Any] | Config) -> dict[str, Any]:
    """From a config, or from settings that are nested as in a YAML file."""
    nested = dataclasses.asdict(settings) if isinstance(settings, Config) else settings
    flat: dict[str, Any] = {}
    for key, item in nested.items():
        for name, value in _entries(str(key), item):
            if name in flat:
                raise UserError(f"{name} is given twice. Keep one.")
            flat[name] = value
    return flat


def assemble(flat: Mapping[str, Any]) -> Config:
    """The inverse of `flatten`, without any check."""
    top: dict[str, Any] = {}
    sections: dict[str, dict[str, Any]] = {name: {"arguments": {}} for name in SECTIONS}
    for name, value in flat.items():
        section, _, inner = name.partition(".")
        if is_argument(name):
            sections[section]["arguments"][inner] = value
        else:
            home = sections[section] if inner else top
            home[inner or name] = tuple(value) if isinstance(value, list) else value
    return Config(**top, **{name: SECTIONS[name](**values) for name, values in sections.items()})


def to_yaml(config: Config) -> str:
    nested: dict[str, Any] = {}
    for name, value in flatten(config).items():
        section, _, inner = name.partition(".")
        if name in KINDS:
            value = _with_arguments(getattr(config, section), name, value)
        if not inner:
            nested[name] = value
        elif not is_argument(name):
            nested.setdefault(section, {})[inner] = value
    return dump_yaml(nested)


def _with_arguments(section: Any, setting: str, value: Any) -> Any:
    arguments = {
        name: section.arguments_of(prefix.partition(".")[2])
        for prefix, name in picked(setting, value).items()
    }
    if not any(arguments.values()):
        return value
    return arguments if picks_several(setting) else {"name": value} | arguments[value]


def recipe(config: Config) -> dict[str, Any]:
    """The settings that decide what a run learns."""
    return {
        name: value
        for name, value in flatten(config).items()
        if is_argument(name) or OPERATIONAL not in marks(FIELDS[name].type)
    }


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 may hold null for a switch that was off, and `none` in any letter case."""
    flat = dict(settings)
    for name, value in settings.items():
        if value is None and name in FIELDS and FIELDS[name].type is bool:
            flat[name] = False
        elif name == "model.weights" and str(value).lower() == "none":
            flat[name] = "none"
    return flat


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    before = flatten(Config()) | as_stored(before)  # A run older than a setting behaved as its default does.
    found = []
    for name in {**now, **before}:
        if is_argument(name) or (name in before and name in now):
            old, new = before.get(name, "not set"), now.get(name, "not set")
            if old != new and not (name in PATHS and is_same_origin(old, new)):
                found.append(f"{name} was {old}, now {new}")
    return found


def is_same_origin(stored: str | None, given: str | None) -> bool:
    """A relative path that no longer exists is still the path that a run stored in full."""
    if not isinstance(stored, str) or not isinstance(given, str):
        return False
    return stored in (given, os.path.abspath(os.path.expanduser(given)))


def portable(config: Config) -> Config:
    """With paths that mean the same from any folder."""

    def absolute(name: Any) -> Any:
        if isinstance(name, list):
            return list(map(absolute, name))
        is_local = name and name != "none" and os.path.exists(os.path.expanduser(name))
        return os.path.abspath(os.path.expanduser(name)) if is_local else name

    flat = flatten(config)
    return assemble(flat | {name: absolute(flat[name]) for name in PATHS})

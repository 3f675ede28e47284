"""The registered parts that a config picks, and their arguments, checked against their signatures."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any

from hla_vit import registry
from hla_vit.config.dotted import KINDS, is_argument, picked
from hla_vit.config.settings import AT_LEAST_0, PAPER_STREAMS, STREAM_WEIGHTS
from hla_vit.config.values import checked
from hla_vit.errors import UserError


def with_checked_parts(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Also records the plug-ins in use, and the defaults of their arguments, which their code may change."""
    chosen = {
        prefix: (kind, name)
        for setting, kind in KINDS.items()
        for prefix, name in picked(setting, settings[setting]).items()
    }
    registry.require(chosen.values(), settings["plugins"])
    given = {name: value for name, value in settings.items() if is_argument(name)}
    result = {name: value for name, value in settings.items() if name not in given}
    for prefix, (kind, name) in chosen.items():
        own = {key: given.pop(key) for key in list(given) if key.rpartition(".")[0] == prefix}
        result |= _arguments(prefix, kind, name, own)
    for name in given:
        setting = ".".join(name.split(".")[:2])
        raise UserError(
            f"{name} is an argument of no part in use: {setting} is {settings[setting]}. "
            f"Name its part in {setting}, or remove it."
        )
    return result | {"plugins": registry.plugin_records(chosen.values())}


def _arguments(prefix: str, kind: str, name: str, given: dict[str, Any]) -> dict[str, Any]:
    parameters = registry.settings_of(kind, name)
    types = {f"{prefix}.{key}": _annotation(parameter) for key, parameter in parameters.items()}
    if kind == "stream" and name not in PAPER_STREAMS:
        types |= {f"{prefix}.{key}": Annotated[float, AT_LEAST_0] for key in STREAM_WEIGHTS}
    for key in given.keys() - types.keys():
        known = ", ".join(known.rpartition(".")[2] for known in types) or "none"
        raise UserError(f"There is no setting {key}. The arguments of the {kind} '{name}' are: {known}.")
    values = {key: checked(key, value, types[key]) for key, value in given.items()}
    for key, parameter in parameters.items():
        if f"{prefix}.{key}" in values:
            continue
        if parameter.default is parameter.empty:
            raise UserError(f"The {kind} '{name}' needs a value for {key}. Add --{prefix}.{key} VALUE.")
        if registry.plugin_of(kind, name) and isinstance(parameter.default, bool | int | float | str):
            values[f"{prefix}.{key}"] = parameter.default
    return dict(sorted(values.items()))


def _annotation(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return type(parameter.default) if isinstance(parameter.default, bool | int | float | str) else Any

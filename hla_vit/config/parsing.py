"""From a preset, YAML files and flags to a checked config."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hla_vit import hub
from hla_vit.config import rules
from hla_vit.config.dotted import (
    FIELDS,
    KINDS,
    SECTIONS,
    as_stored,
    assemble,
    flatten,
    is_argument,
    is_same_origin,
    picked,
)
from hla_vit.config.parts import with_checked_parts
from hla_vit.config.settings import Config
from hla_vit.config.values import Typed, checked
from hla_vit.errors import UserError
from hla_vit.yaml_files import read_yaml

PRESETS = Path(__file__).parents[1] / "presets"
_HELP = "`hla-vit train --help` lists the settings."

Layer = dict[str, Any]
"""Settings by their dotted names, from one source."""


def preset(name: str, changes: Mapping[str, Any] | None = None) -> Config:
    """A preset with some settings changed, as flags would change them."""
    return _resolve([_layer({**(changes or {}), "preset": name})])


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """`config` with some settings changed, checked as flags are."""
    return _finish(_merge([flatten(config), _layer(changes)]))


def parse(arguments: Sequence[str]) -> Config:
    """The config of a command line. Flags beat files wherever they stand."""
    files, flags = _split(arguments)
    config = _resolve([*map(read_settings, files), _layer(flags)])
    rules.check_flags_apply(config, flags)
    return config


def _split(arguments: Sequence[str]) -> tuple[list[Path], dict[str, Any]]:
    files: list[Path] = []
    flags: dict[str, Any] = {}
    packs: list[str] = []
    words = iter(arguments)
    for word in words:
        if word in ("-h", "--help"):
            from hla_vit.config.usage import usage

            print(usage())
            raise SystemExit
        if not word.startswith("--"):
            raise UserError(f"'{word}' follows no flag. Write --NAME VALUE. {_HELP}")
        name, equals, value = word[2:].partition("=")
        if not equals:
            value = next(words, "--")
            if value.startswith("--"):
                raise UserError(f"{word} needs a value, and a switch takes true or false. {_HELP}")
        if name == "config":
            files.append(Path(value).expanduser())
        elif name == "data":
            packs.append(checked(name, Typed(value), str | None))
        elif flags.setdefault(name, Typed(value)) != value:
            raise UserError(f"--{name} is given twice, as {flags[name]} and as {value}. Keep one.")
    if packs:
        flags["data"] = packs if len(packs) > 1 else packs[0]
    return files, flags


def read_settings(file: Path) -> Layer:
    if not file.is_file():
        raise UserError(f"--config {file} is not a file. Check the path.")
    try:
        settings = read_yaml(file)
    except UserError as error:
        raise UserError(f"{error} {_HELP}") from None
    if not isinstance(settings, dict):
        raise UserError(f"{file} holds no settings. Write lines such as `seed: 1`. {_HELP}")
    try:
        return _layer(settings)
    except UserError as error:
        raise UserError(f"In {file}: {error}") from None


def _layer(settings: Mapping[str, Any]) -> Layer:
    """The arguments of parts are checked later, once it is known which parts are picked."""
    layer = flatten(settings)
    for name, value in layer.items():
        if name in FIELDS:
            layer[name] = checked(name, value, FIELDS[name].type)
        elif name in SECTIONS:
            raise UserError(f"{name} is a section, with settings indented beneath it. {_HELP}")
        elif not is_argument(name):
            close = [known for known in FIELDS if known.endswith(f".{name.rpartition('.')[2]}")]
            close = close or difflib.get_close_matches(name, FIELDS, 1, 0.7)
            raise UserError(
                f"There is no setting {name}. " + (f"Did you mean {close[0]}?" if close else _HELP)
            )
    if layer.get("model.weights", "").lower() == "none":
        layer["model.weights"] = "none"
    return layer


def _merge(layers: Iterable[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for setting in KINDS.keys() & layer.keys() & merged.keys():
            # A part that is replaced takes its arguments along.
            for prefix, _ in (
                picked(setting, merged[setting]).items() - picked(setting, layer[setting]).items()
            ):
                merged = {name: value for name, value in merged.items() if not name.startswith(f"{prefix}.")}
        merged |= layer
    return merged


def _resolve(own: list[Layer]) -> Config:
    """Puts the defaults, the preset and a fine-tuned model's network beneath the user's settings."""
    asked = _merge(own)
    name = asked.get("preset") or ("paper" if asked.get("data") else "demo")
    if name not in (known := sorted(path.stem for path in PRESETS.glob("*.yaml"))):
        raise UserError(f"There is no preset '{name}'. Choose one of {', '.join(known)}.")
    base = [flatten(Config()), read_settings(PRESETS / f"{name}.yaml")]
    if any(layer.get("preset") == name and _is_record_of_format_1(layer) for layer in own):
        base.append({"train.optimizer": "adamw"})  # The only one then, whatever the preset has now.
    if origin := asked.get("model.init"):
        base.append(_network_of(origin, Config(out=asked.get("out"), preset=name).run_folder))
    return _finish(_merge([*base, *own, {"preset": name}]))


def _is_record_of_format_1(layer: Layer) -> bool:
    """A config.yaml or best.yaml lists even the rarest settings, and since format 2 the plug-ins too."""
    return layer.keys() >= {"model.eca_kernel", "train.timeout_s"} and "plugins" not in layer


def _network_of(origin: str, run: Path) -> Layer:
    try:
        record = hub.model_record(origin)
        return _layer(as_stored(flatten({"model": record["model"], "plugins": record.get("plugins", [])})))
    except UserError:
        # A fine-tuning run that has begun knows its network, and no longer needs its origin.
        with suppress(UserError):
            stored = read_settings(run / "config.yaml")
            if is_same_origin(stored.get("model.init"), origin):
                return {
                    name: value for name, value in stored.items() if name.startswith(("model.", "plugins"))
                }
        raise


def _finish(settings: Layer) -> Config:
    config = assemble(with_checked_parts(settings))
    rules.check(config)
    return config

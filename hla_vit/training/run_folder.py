"""A run's folder: who may write it, and whether a command may continue it."""

import dataclasses
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from hla_vit import hub, registry
from hla_vit.config import Config, differences, flatten, portable, recipe, to_yaml
from hla_vit.config.dotted import FIELDS, as_stored, assemble, is_argument
from hla_vit.data.cache import open_data
from hla_vit.data.index import Pack
from hla_vit.errors import UserError, some
from hla_vit.files import (
    read_json,
    read_json_lines,
    replacing,
    sha256_of,
    sole_writer,
    write_json,
    write_text,
    writing,
)
from hla_vit.outputs import check_apart, check_folder, check_ours
from hla_vit.text import without_secrets
from hla_vit.training import lengthening
from hla_vit.yaml_files import read_yaml

LOCK_PATIENCE_S = 5
_OF_TRAINING = ("checkpoints", "metrics.jsonl", "origin.parquet", "trackers.json", "config.yaml")
_OF_RESULTS = (
    "model",
    "result.json",
    "report.html",
    "mistakes.html",
    "predictions-val.parquet",
    "predictions-test.parquet",
)


def shared_form(config: Config) -> Config:
    """For use from any folder, and for sharing: without a URL's secrets."""
    public = tuple(map(without_secrets, config.locations))
    return portable(dataclasses.replace(config, data=public if len(public) > 1 else next(iter(public), None)))


def write_config(path: Path, config: Config, comment: str = "") -> None:
    write_text(path, comment + to_yaml(shared_form(config)))


def inputs_of(config: Config) -> list[str | Path]:
    """What a run reads. Of a trained run, that is only its model."""
    inputs: list[str | Path] = [*config.locations]
    if not config.model.init and not config.model.from_scratch:
        inputs.append(config.model.weights)
    for name in filter(None, (config.model.init, config.train.teacher)):
        model = Path(name).expanduser() / "model"
        inputs.append(model if model.is_dir() else name)
    return inputs


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.data, self.metrics, self.result = (
            path / name for name in ("config.yaml", "data.json", "metrics.jsonl", "result.json")
        )
        self.checkpoints, self.model, self.stop = path / "checkpoints", path / "model", path / "stop"
        self.drawn_faces, self.trackers = path / "drawn-faces", path / "trackers.json"

    def stored_settings(self) -> dict[str, Any]:
        try:
            settings = flatten(read_yaml(self.config))
        except (OSError, UserError, AttributeError):
            settings = {}
        if not settings.keys() >= {"data", "seed", "train.lr"}:
            raise UserError(f"{self.config} is missing or damaged. Restore it, or choose another --out.")
        return settings

    def stored_config(self) -> Config:
        """As it was checked when the run began, so it needs no plug-in and no origin."""
        settings = flatten(Config()) | as_stored(self.stored_settings()) | {"out": str(self.path)}
        if unknown := [name for name in settings if name not in FIELDS and not is_argument(name)]:
            raise UserError(f"{self.config} has the unknown setting {some(unknown)}. Restore it.")
        return assemble(settings)

    def fingerprint(self) -> str:
        return read_json(self.data)["fingerprint"]

    def _config_for_data(self) -> Config:
        try:
            return self.stored_config()
        except UserError:
            raise UserError(
                f"{self.path} has no run's config.yaml, so its pack is unknown. Give one with --data."
            ) from None

    def data_location(self) -> str:
        """Of its first pack."""
        return [*self._config_for_data().locations, str(self.drawn_faces)][0]

    def open_data(self) -> Pack:
        """As the run saw them: its pack, its fold of a pack, or its packs joined."""
        return open_data(self._config_for_data(), self.drawn_faces)

    def check_writable(self, config: Config) -> None:
        """Before anything is written, refuses a folder where the run would replace someone else's file."""
        if re.search("[\ud800-\udfff]", str(self.path.absolute())):
            raise UserError(f"The path {self.path.absolute()} is not UTF-8. Choose another --out.")
        check_folder(self.path)
        check_ours([self.data], _is_data_record)
        check_ours([self.stop], lambda path: path.stat().st_size < 3 and not path.read_bytes().strip())
        if not self.config.exists():
            check_apart(self.path, inputs_of(config))
        if not self.data.exists():
            if taken := [name for name in (*_OF_TRAINING, *_OF_RESULTS) if os.path.lexists(self.path / name)]:
                raise UserError(f"{self.path} is not a run, yet holds {some(taken)}. Choose another --out.")
            return
        check_ours([self.checkpoints], Path.is_dir)
        check_ours([self.metrics], lambda path: b'{"step": '.startswith(_first_bytes(path)))
        check_ours([self.result], lambda path: "hla-vit" in read_json(path)["versions"])
        check_ours([self.trackers], lambda path: "tracker_ids" in read_json(path))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with sole_writer(self.path / ".lock", self.path, LOCK_PATIENCE_S):
            yield

    def check_continues(self, config: Config, pack: Pack) -> str | None:
        """Refuses a folder that holds another run. Returns a note if a run is lengthened, or set aside."""
        has_begun = self.checkpoints.exists() or self.result.exists() or read_json_lines(self.metrics)
        if not has_begun and not self.config.exists():
            return None
        before, record = self.stored_settings(), read_json(self.data)
        now = recipe(portable(config))
        for name, sha256 in record.get("sha256", {}).items():  # Weights are known by content, not by path.
            if now[name] != before[name] and _sha256_of_weights(name, now[name]) == sha256:
                before[name] = now[name]
        changed = differences(before, now)
        if record["fingerprint"] != pack.fingerprint:
            changed.insert(
                0,
                f"the data differ: {before['data']} had fingerprint {record['fingerprint']}, "
                f"now {pack.fingerprint}",
            )
        if not changed or not has_begun:
            return None
        if record.get("diverged"):
            return f"The run that diverged here has moved to {self._set_aside()}. This one starts anew."
        if all(text.startswith(lengthening.LENGTHS) for text in changed):
            has_checkpoint = any(self.checkpoints.glob("*.safetensors"))
            note = lengthening.check(self.stored_config(), config, pack, has_checkpoint, changed)
            self.result.unlink(missing_ok=True)
            return note
        self._check_plugins(before.get("plugins", []), config)
        raise UserError(
            f"{self.path} holds another run: {'; '.join(changed)}. "
            "Repeat its settings to continue it, or choose another --out."
        )

    def _check_plugins(self, before: list[dict[str, str]], config: Config) -> None:
        now = {record["part"]: record for record in config.plugins}
        for record in before:
            if now.get(record["part"], record) != record:
                copy = self._plugin_copy(record)
                remedy = f"Continue with its copy, --plugin {copy}" if copy.exists() else "Restore it"
                raise UserError(
                    f"The plug-in {record['plugin']} has changed since the run {self.path} began. "
                    f"{remedy}, or choose another --out."
                )

    def _plugin_copy(self, record: dict[str, str]) -> Path:
        return self.path / "plugins" / record["sha256"][:12] / record["plugin"]

    def _set_aside(self) -> Path:
        folder = next(path for number in count(1) if not (path := self.path / f"diverged-{number}").exists())
        with writing(folder):
            folder.mkdir()
            for name in ("tensorboard", *_OF_TRAINING):
                if (self.path / name).exists():
                    (self.path / name).rename(folder / name)
        return folder

    def finished_result(self) -> dict[str, Any] | None:
        """None while there is work to do, which includes writing a lost model again."""
        if not self.result.exists():
            return None
        if all((self.model / name).exists() for name in ("config.json", "model.safetensors")):
            return read_json(self.result)
        if not any(self.checkpoints.glob("*.safetensors")):
            raise UserError(
                f"The run {self.path} is finished, but has lost its model and has no checkpoint. "
                f"Restore {self.model} from a copy, or train anew with another --out."
            )
        return None

    def begin(self, config: Config, fingerprint: str, sha256: dict[str, str]) -> None:
        """`sha256` is of the weights that each setting names."""
        write_json(self.data, {"fingerprint": fingerprint, "sha256": sha256})
        write_config(self.config, dataclasses.replace(config, out=str(self.path.absolute())))
        for record in config.plugins:  # So that the run can go on after the user has edited the original.
            plugin, copy = registry.plugin_of(*record["part"].split()), self._plugin_copy(record)
            if plugin and plugin.name.endswith(".py") and not copy.exists():
                with replacing(copy) as partial:
                    partial.write_bytes(plugin.source)

    def note_divergence(self) -> None:
        write_json(self.data, read_json(self.data) | {"diverged": True})


def _sha256_of_weights(setting: str, name: str | None) -> str | None:
    with suppress(OSError, UserError):
        if name:
            return (
                sha256_of(Path(name))
                if setting == "model.weights"
                else hub.model_record(name)["weights_sha256"]
            )
    return None


def _is_data_record(path: Path) -> bool:
    record = read_json(path)
    return record.keys() <= {"fingerprint", "sha256", "diverged"} and bool(
        re.fullmatch("[0-9a-f]{16}", record["fingerprint"])
    )


def _first_bytes(path: Path) -> bytes:
    """After any blank lines, and the NULs that a power cut may leave."""
    return path.read_bytes().lstrip(b"\0\r\n ")[:9].rstrip(b"\0\r\n")

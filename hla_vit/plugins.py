"""Loads the user's own code, and only when the user names it: by --plugin, an import or an entry point."""

import hashlib
import os
import sys
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from hla_vit.errors import UserError, first_line

ENTRY_POINTS = "hla_vit.plugins"
_named: list[str] = []


class Plugin(NamedTuple):
    name: str
    """Its file's name, or its module's if it lies in a package."""
    source: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


def identify(module: Mapping[str, Any]) -> Plugin | None:
    """From a module's globals. None for a module of our own."""
    if module["__name__"].startswith("hla_vit."):
        return None
    file = Path(module.get("__file__") or "")
    if not file.is_file():  # A notebook.
        return Plugin(module["__name__"], b"")
    in_package = module.get("__package__") and module["__name__"] != "__main__"
    return Plugin(module["__name__"] if in_package else file.name, file.read_bytes())


def load(name: str) -> None:
    """Runs a .py file, or imports a module."""
    path = Path(name).expanduser().absolute()
    is_file = name.endswith(".py") or os.sep in name
    if is_file and not path.is_file():
        raise UserError(f"--plugin {name} is not a file. Check the path.")
    with _explained(name):
        if is_file:
            _run_file(path)
        else:
            import_module(name)
    _named.append(str(path) if is_file else name)


def _run_file(path: Path) -> None:
    # Under a name of its own, so that a file called random.py hides no library.
    module = sys.modules[f"hla_vit_plugin_{path.stem}"] = types.ModuleType(f"hla_vit_plugin_{path.stem}")
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # Like a script, it may import its neighbours.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)


def load_flagged(arguments: Sequence[str]) -> list[str]:
    """Loads each --plugin of a command line, and returns the other arguments."""
    others, words = [], iter(arguments)
    for word in words:
        flag, equals, name = word.partition("=")
        if flag != "--plugin":
            others.append(word)
        elif (name := name if equals else next(words, "")).strip() and not name.startswith("--"):
            load(name)
        else:
            raise UserError("--plugin needs a value. Give the path of a .py file, or a module's name.")
    return others


def as_flags() -> list[str]:
    """What makes another process load the plug-ins that this one was given."""
    return [f"--plugin={name}" for name in dict.fromkeys(_named)]


@cache
def _installed() -> list[Any]:
    from importlib.metadata import entry_points

    return list(entry_points(group=ENTRY_POINTS))


def load_installed() -> None:
    waiting = _installed()
    while waiting:
        entry = waiting.pop()
        with _explained(entry.value):
            entry.load()


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The user's code may raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame for frame in frames if frame.name == "<module>"]
        where = f" at {lines[0].filename}, line {lines[0].lineno}" if lines else ""
        raise UserError(
            f"The plug-in {name} failed to load{where}: {type(error).__name__}: {first_line(error)}. "
            "Correct it, or give the path of a .py file."
        ) from error

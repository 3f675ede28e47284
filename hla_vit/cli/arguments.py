"""Parsing shared by the commands that have no training config."""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from hla_vit.cli import COMMANDS
from hla_vit.errors import UserError

_DETECTOR_HELP = "YuNet's ONNX file, instead of the hub's copy"


def _not_empty(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    @functools.wraps(convert, updated=())  # argparse's messages use the name.
    def checked(text: str) -> Any:
        if not text.strip():  # Often a shell variable that was never set. As a path, it would mean here.
            raise argparse.ArgumentTypeError("its value is empty")
        value = convert(text)
        return value.expanduser() if isinstance(value, Path) and text.startswith("~/") else value

    return checked


class _Store(argparse.Action):
    """Takes a value once. argparse's own action lets a second one replace the first without a word."""

    def __init__(self, type: Any = str, **options: Any) -> None:
        super().__init__(type=_not_empty(type), **options)

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if flag and self in parser.given:
            raise argparse.ArgumentError(self, "it is given twice, so remove one")
        parser.given.add(self)
        setattr(namespace, self.dest, self.const if self.nargs == 0 else values)


class _StoreTrue(_Store):
    def __init__(self, default: Any = False, **options: Any) -> None:
        super().__init__(nargs=0, const=True, default=default, **options)


class _Append(_Store):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or []), values])


class Parser(argparse.ArgumentParser):
    """Refuses an empty value and a repeated flag. Each parser reads one command line."""

    def __init__(self, command: str, epilog: str | None = None) -> None:
        super().__init__(
            f"hla-vit {command}", description=f"{COMMANDS[command]}.", epilog=epilog, allow_abbrev=False
        )
        self.given: set[argparse.Action] = set()
        actions = {None: _Store, "store": _Store, "store_true": _StoreTrue, "append": _Append}
        for name, action in actions.items():
            self.register("action", name, action)
        # `main` has taken this flag out already. It stands here for --help.
        self.add_argument(
            "--plugin",
            metavar="FILE",
            default=argparse.SUPPRESS,
            help="a .py file or module that registers parts; may be repeated",
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the options.")

    def check_needs(self, flag: str, needed: str) -> None:
        """After parsing, refuses a flag that would do nothing without another."""
        given = {name for action in self.given for name in action.option_strings}
        if flag in given and needed not in given:
            self.error(f"{flag} applies only with {needed}, so add that or remove {flag}")

    def add_model(self) -> None:
        self.add_argument("run", help="a run, a model folder or a Hugging Face id")

    def add_photos(self) -> None:
        self.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
        either = self.add_mutually_exclusive_group()
        either.add_argument(
            "--cropped", action="store_true", help="each image is one cropped face: skip detection"
        )
        either.add_argument("--detector", metavar="FILE", help=_DETECTOR_HELP)

    def add_detector(self) -> None:
        self.add_argument("--detector", metavar="FILE", help=_DETECTOR_HELP)

    def add_precision(self) -> None:
        self.add_argument(
            "--precision",
            choices=("auto", "bf16", "fp16", "fp32"),
            default="auto",
            help="auto: the 16-bit type that the hardware accelerates, else fp32",
        )


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0, such as 5 or 0.5")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)

"""Parsing shared by the commands that have no training config."""

import argparse
from typing import NoReturn

from hla_vit.cli import COMMANDS
from hla_vit.errors import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, epilog: str | None = None) -> None:
        super().__init__(
            f"hla-vit {command}", description=f"{COMMANDS[command]}.", epilog=epilog, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. `{self.prog} --help` lists the options.")

    def add_model(self) -> None:
        self.add_argument("run", help="a finished run, a model folder or a Hugging Face id")

    def add_photos(self) -> None:
        self.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
        self.add_argument(
            "--cropped", action="store_true", help="each image is one cropped face: skip detection"
        )
        self.add_detector()

    def add_detector(self) -> None:
        self.add_argument("--detector", metavar="FILE", help="YuNet's ONNX file, instead of the hub's copy")

    def add_precision(self) -> None:
        self.add_argument(
            "--precision",
            choices=("auto", "bf16", "fp16", "fp32"),
            default="auto",
            help="auto: the 16-bit type that the hardware accelerates, else fp32",
        )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)

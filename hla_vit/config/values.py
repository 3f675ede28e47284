"""Checks one value against the annotation of its setting. Values are plain data, so none can run code."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, get_args, get_origin

import yaml

from hla_vit.config.dotted import marks
from hla_vit.config.settings import Range
from hla_vit.errors import UserError
from hla_vit.yaml_files import parse_yaml


class Typed(str):
    """Text from a command line, which may stand for a number, a switch or a list."""


def checked(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise UserError(f"{name} is empty. Give it a value, or leave it out.")
    for reading in _readings(value):
        with suppress(ValueError):
            result = _validator(annotation).validate_python(reading, strict=True)
            break
    else:
        raise UserError(f"{name} is {value!r}, but must be {type_words(annotation)}.")
    for mark in marks(annotation):
        if isinstance(mark, Range) and result is not None and not mark.holds(result):
            raise UserError(f"{name} is {result}, but must be {mark.words}.")
    return list(result) if isinstance(result, tuple) else result


def _readings(value: Any) -> list[Any]:
    """What a value may mean, the most specific first."""
    readings = [os.fspath(value) if isinstance(value, os.PathLike) else value]
    if isinstance(value, str):
        readings = ["".join(value)]
        with suppress(yaml.YAMLError, ValueError):
            parsed = parse_yaml(readings[0])
            if isinstance(parsed, bool | int | float | list | dict) or value.lower() == "null":
                readings.insert(0 if isinstance(value, Typed) else 1, parsed)
    if isinstance(readings[0], list):
        readings.insert(
            1, tuple(os.fspath(item) if isinstance(item, os.PathLike) else item for item in readings[0])
        )
    if isinstance(value, str):  # One item, or several with commas, where a list is wanted.
        readings.append(words := tuple(word.strip() for word in value.split(",")))
        with suppress(ValueError):
            readings.append(tuple(map(float, words)))
    return readings


@cache
def _validator(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    # Other types, such as the Tensor in torch's signatures, are checked with isinstance and never built.
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))


def type_words(annotation: Any) -> str:
    bare, *extras = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    text = bare.__name__ if type(bare) is type else str(bare)
    for pattern, replacement in (
        (r"typing\.|torch\.Tensor \| | \| torch\.Tensor|'", ""),
        (r"Literal\[(.*?)\]", r"\1"),
        (r"(?:Union|Optional)\[(.*)\]", r"\1"),
        (r"tuple\[str, \.\.\.\]", "a list of names"),
        (r"tuple\[(.*), \.\.\.\]", r"a list of \1"),
        (r"\bNone(Type)?\b", "null"),
        (r"\bbool\b", "true, false"),
        (r"\bint\b", "a whole number"),
        (r"\bfloat\b", "a number"),
        (r"\bstr\b", "text"),
        (r" \| |, (?=[^,\]]*$)", " or "),
    ):
        text = re.sub(pattern, replacement, text)
    limits = [repr(extra) for extra in extras if not isinstance(extra, str | tuple)]
    return f"{text} with {', '.join(limits)}" if limits else text

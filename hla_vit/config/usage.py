"""The text of `hla-vit train --help`."""

import ast
import inspect
import json
import textwrap
from itertools import pairwise

from hla_vit.config import settings
from hla_vit.config.dotted import FIELDS, SECTIONS, marks
from hla_vit.config.values import type_words

_START = """usage: hla-vit train [--data PACK] [--out RUN] [--config FILE.yaml]
                     [--plugin FILE.py] [--SETTING VALUE ...]

A preset comes first, then each --config, then the flags. The defaults shown are the paper preset's.
"""


def _meanings() -> dict[tuple[str, str], str]:
    """The string beneath each field, by class and name. Python keeps those only in the source."""
    meanings = {}
    for node in ast.parse(inspect.getsource(settings)).body:
        if isinstance(node, ast.ClassDef):
            for field, after in pairwise(node.body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    meanings[node.name, ast.unparse(field.target)] = ast.literal_eval(after.value)
    return meanings


def usage() -> str:
    meanings, lines, heading = _meanings(), [_START], ""
    for name, field in FIELDS.items():
        section = name.rpartition(".")[0]
        home = SECTIONS.get(section, settings.Config)
        if section != heading:
            heading = section
            lines.append(f"\n{home.__doc__}")
        ranges = [mark.words for mark in marks(field.type) if isinstance(mark, settings.Range)]
        default = json.dumps(field.default).replace('"', "")
        lines.append(f"  --{name}  ({'; '.join([type_words(field.type), *ranges])}; default {default})")
        meaning = " ".join(meanings[home.__name__, field.name].split())
        lines.append(textwrap.fill(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6))
    return "\n".join(lines)

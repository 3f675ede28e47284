"""YAML that people write by hand, read so that no line of it is ignored."""

import re
from pathlib import Path
from typing import Any

import yaml

from hla_vit.errors import UserError, first_line


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            name = str(key.value)
            if name in seen:
                problem = f"'{name}' is given twice. Merge the two entries"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if value.value == "":
                problem = f"'{name}' is empty. Give it a value, or remove it"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes a text that the loader would take for a number."""


# PyYAML reads 1e-4 as text, because it has no decimal point.
for _class in (_StrictLoader, _Dumper):
    _class.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _StrictLoader)


def dump_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> Any:
    """A repeated key or an empty value is an error that names its line."""
    try:
        return parse_yaml(path.read_bytes())
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"Cannot read the YAML in {path}{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"Cannot read the YAML in {path}: {first_line(error)}. Save it as UTF-8.") from None

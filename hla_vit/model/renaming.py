"""The tensors of format 1's models and checkpoints under today's names."""

import re

_RENAMED = (
    (r"^local_attention\.", "local_stream.attention."),
    (r"^encoder\.blocks\.(\d+)\.mix\.", r"encoder.blocks.\1.proj."),
    (r"^encoder\.", "global_stream.encoder."),
    (r"^heads\.(local|global)_stream\.", r"\1_stream.head."),
)


def from_format_1(name: str) -> str:
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name

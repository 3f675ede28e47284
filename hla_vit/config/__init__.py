"""The one typed config: a preset, then YAML files, then flags."""

from hla_vit.config.dotted import differences, flatten, portable, recipe, to_yaml
from hla_vit.config.parsing import PRESETS, override, parse, preset
from hla_vit.config.settings import AugmentConfig, Config, EvalConfig, ModelConfig, PixelFormat, TrainConfig

__all__ = [
    "PRESETS",
    "AugmentConfig",
    "Config",
    "EvalConfig",
    "ModelConfig",
    "PixelFormat",
    "TrainConfig",
    "differences",
    "flatten",
    "override",
    "parse",
    "portable",
    "preset",
    "recipe",
    "to_yaml",
]

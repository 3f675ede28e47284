"""The launcher gives the topology. Anything else that it asks for agrees with the config or is refused."""

import os
import re
from contextlib import suppress

import psutil

from hla_vit.config import TrainConfig
from hla_vit.errors import UserError

_UNSUPPORTED = {
    "ACCELERATE_USE_FSDP": "FSDP; a replica fits any GPU, and --train.zero_stage shards the optimizer",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM, which this network does not need",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "model parallelism, which this network does not need",
    "ACCELERATE_DYNAMO_BACKEND": "its own torch.compile; --train.compile sets that",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "a DeepSpeed config file; --train.zero_stage writes that",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "optimizer offload; the state fits any GPU",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "parameter offload; a replica fits any GPU",
}


def is_launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_DYNAMO_BACKEND" in os.environ


def _asked(variable: str) -> str | None:
    value = os.environ.get(variable, "").lower()
    return None if value in ("", "no", "none", "false", "auto") else value


def _typed(flag: str) -> str | None:
    """A flag on the launcher's command line. Its environment cannot tell a default from a choice."""
    with suppress(psutil.Error):
        command = " ".join(psutil.Process(os.getppid()).cmdline()) if is_launched() else ""
        if match := re.search(rf"\s--{flag.replace('_', '[_-]')}[ =](\S+)", command):
            return match[1].lower()
    return None


def chose_threads() -> bool:
    """Whether OMP_NUM_THREADS is the user's. Launchers set it to 1, which would idle the other cores."""
    with suppress(psutil.Error):
        if is_launched() and os.environ.get("OMP_NUM_THREADS") == "1":
            inherited = psutil.Process(os.getppid()).environ()
            return "OMP_NUM_THREADS" in inherited or bool(_typed("num_cpu_threads_per_process"))
    return "OMP_NUM_THREADS" in os.environ


def _require(what: str, asked: object, name: str, value: object) -> None:
    if asked is not None and asked != value:
        raise UserError(
            f"The launcher asks for {what} {asked}, but train.{name} is {value}. Remove it from the "
            f"launcher's flags and Accelerate config, or pass --train.{name} {asked}."
        )


def agreed_precision(train: TrainConfig) -> str:
    """Checks everything that the launcher asks for; returns the precision, which may still be `auto`."""
    for variable, what in _UNSUPPORTED.items():
        if _asked(variable):
            raise UserError(f"The launcher asks for {what}. Remove it from its flags and Accelerate config.")
    if _asked("ACCELERATE_USE_DEEPSPEED"):
        stage = _asked("ACCELERATE_DEEPSPEED_ZERO_STAGE")
        if stage not in (None, "1", "2"):
            raise UserError(
                f"The launcher asks for ZeRO stage {stage}. Use --train.zero_stage 1 or 2 instead."
            )
        _require("ZeRO stage", int(stage or train.zero_stage or 2), "zero_stage", train.zero_stage)
    clip = _asked("ACCELERATE_GRADIENT_CLIPPING")
    _require("gradient clipping at", float(clip or 0) or None, "clip_norm", train.clip_norm)
    passes = _asked("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    if passes and (passes != "1" or _typed("gradient_accumulation_steps")):
        _require("gradient accumulation", int(passes), "accumulation", train.accumulation)
    started = int(os.environ.get("WORLD_SIZE", 1))
    if (processes := _typed("num_processes")) and processes.isdigit() and int(processes) > started:
        raise UserError(
            f"The launcher was asked for {processes} processes but started {started}. "
            "Use `accelerate launch --multi_gpu` without --cpu; it starts CPU ranks too."
        )
    precision = "fp32" if _typed("mixed_precision") == "no" else _asked("ACCELERATE_MIXED_PRECISION")
    if precision not in (None, "bf16", "fp16", "fp32"):
        raise UserError(f"The launcher asks for {precision}, which is not supported. Use --train.precision.")
    if train.precision == "auto":
        return precision or "auto"
    _require("precision", precision, "precision", train.precision)
    return train.precision

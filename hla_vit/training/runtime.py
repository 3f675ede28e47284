"""The ranks and their devices, started through Accelerate, and the talk between their hosts."""

import logging
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.utils import InitProcessGroupKwargs, patch_environment
from torch import Tensor

from hla_vit import hardware
from hla_vit.config import TrainConfig
from hla_vit.cores import usable_cores
from hla_vit.errors import UserError
from hla_vit.training import launcher, node
from hla_vit.training.votes import Votes

# Starting may include copying a dataset to each node.
STARTUP_PATIENCE = 12


class Runtime:
    def __init__(self, train: TrainConfig) -> None:
        precision = launcher.agreed_precision(train)
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.micro_batch = _micro_batch(train, self.world_size)
        self.train = train
        on_cpu = node.prepare(train.timeout_s) == "cpu"
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if train.threads or (on_cpu and not launcher.chose_threads()):
            torch.set_num_threads(train.threads or max(1, usable_cores() // local_ranks))
        self.accelerator = self._start_accelerate(on_cpu)
        if self.accelerator.num_processes != self.world_size:
            raise UserError(
                f"WORLD_SIZE is {self.world_size}, but Accelerate sees {self.accelerator.num_processes}. "
                "Start the ranks with `accelerate launch --multi_gpu` or torchrun."
            )
        self.rank: int = self.accelerator.process_index
        self.is_main = self.rank == 0
        self.device = torch.device("cpu" if on_cpu else f"cuda:{torch.cuda.current_device()}")
        self.precision = hardware.resolve_precision(precision, self.device)
        hardware.tune_process(self.device)
        if self.world_size > 1:
            # Talk between hosts has groups of its own, so it never waits for a GPU.
            timeout = timedelta(seconds=train.timeout_s)
            self._hosts: Any = dist.new_group(backend="gloo", timeout=timeout)
            self._patient_hosts: Any = dist.new_group(backend="gloo", timeout=timeout * STARTUP_PATIENCE)
        self._votes = Votes(self._hosts, self.is_main) if self.world_size > 1 else None

    def _start_accelerate(self, on_cpu: bool) -> Accelerator:
        train = self.train
        plugin = _deepspeed_plugin(train, self.micro_batch, on_cpu) if train.zero_stage else None
        group = InitProcessGroupKwargs(
            "gloo" if on_cpu else "nccl", timeout=timedelta(seconds=train.timeout_s)
        )
        # With cpu=True Accelerate ignores the plugin; without it, CPU ranks under DDP each train alone.
        settings: dict[str, Any] = {"ACCELERATE_USE_CPU": on_cpu and not plugin}
        settings["OMP_NUM_THREADS"] = torch.get_num_threads()
        settings["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = train.accumulation
        if plugin and "LOCAL_RANK" not in os.environ:  # DeepSpeed wants a process group even for one rank.
            os.environ.update(
                RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
            )
        with patch_environment(**settings):
            # The training module casts for itself, which keeps BatchNorm fp32 under DDP and ZeRO alike.
            return Accelerator(
                cpu=settings["ACCELERATE_USE_CPU"],
                mixed_precision="no",
                gradient_accumulation_steps=train.accumulation,
                deepspeed_plugin=plugin,
                kwargs_handlers=[group] if self.world_size > 1 or plugin else None,
            )

    def gather[Result](self, value: Result, starting: bool = False) -> list[Result]:
        """Every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self._patient_hosts if starting else self._hosts)
        return values

    def on_main[Result](self, action: Callable[[], Result], starting: bool = False) -> Result:
        """Runs on the first rank; all ranks get its result, or its refusal."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except UserError as error:
                outcome = error
        outcome = self.gather(outcome, starting)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def any_rank(self, flags: list[bool]) -> list[bool]:
        """Whether any rank raised each flag. Several ranks learn it a few steps later."""
        return self._votes.any_rank(flags) if self._votes else flags

    @torch.no_grad()
    def copy_from_main(self, tensors: Sequence[Tensor]) -> None:
        if self.world_size > 1 and tensors:
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            dist.broadcast(flat, 0)
            parts = flat.split([tensor.numel() for tensor in tensors])
            torch._foreach_copy_(
                list(tensors), [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]
            )

    def close(self) -> None:
        if self.world_size > 1:
            self.gather(None)
        self.accelerator.end_training()
        # This joins the groups' threads. One that frees a tensor while Python exits aborts the process.
        self._votes = self._hosts = self._patient_hosts = None


def _micro_batch(train: TrainConfig, world_size: int) -> int:
    parts = world_size * train.accumulation
    if train.batch_size % parts:
        raise UserError(
            f"train.batch_size ({train.batch_size}) is the global batch, and must divide among {world_size} "
            f"ranks x {train.accumulation} accumulation passes. Use a multiple of {parts}, such as "
            f"{max(1, round(train.batch_size / parts)) * parts}, or another number of ranks."
        )
    return train.batch_size // parts


class _PluginWithoutTransformers(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """The stock method imports transformers, for ZeRO-3's sake."""


def _deepspeed_plugin(train: TrainConfig, micro_batch: int, on_cpu: bool) -> DeepSpeedPlugin:
    if not find_spec("deepspeed"):
        raise UserError(
            "train.zero_stage needs DeepSpeed. Run `pip install deepspeed`, or use stage 0 (DDP)."
        )
    if on_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    logging.getLogger("DeepSpeed").disabled = True
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile for 35 s.
    for variable in [name for name in os.environ if name.startswith("ACCELERATE_CONFIG_DS")]:
        del os.environ[variable]  # Already checked; with it Accelerate refuses our config.
    bucket = 25 * 2**20 // 4  # DDP's size. The default exceeds the network, so nothing would overlap.
    return _PluginWithoutTransformers(
        hf_ds_config={
            "train_micro_batch_size_per_gpu": micro_batch,
            "gradient_accumulation_steps": train.accumulation,
            "gradient_clipping": train.clip_norm or 0.0,  # Left out, it would be 1.
            "communication_data_type": train.gradient_traffic,
            "zero_allow_untested_optimizer": True,  # We test it ourselves.
            "zero_optimization": {
                "stage": train.zero_stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": 4 * bucket,
            },
        }
    )

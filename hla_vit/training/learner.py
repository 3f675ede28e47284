"""The state that training changes, and the step that changes it."""

from typing import Any

import torch
from torch import Tensor, nn

from hla_vit import hardware
from hla_vit.config import AugmentConfig, Config
from hla_vit.data.augment import NOISE_WIDTH, augment
from hla_vit.data.loader import Batch
from hla_vit.model.network import HlaVit
from hla_vit.model.pretrained import Weights
from hla_vit.training import batchnorm, compiling, optim
from hla_vit.training.checkpoint import Checkpoint
from hla_vit.training.cuda_graph import GraphedUpdate
from hla_vit.training.guard import Guard
from hla_vit.training.runtime import Runtime


class Objective(nn.Module):
    """From a batch of bytes to its loss."""

    def __init__(self, network: HlaVit, augmentation: AugmentConfig, precision: str) -> None:
        super().__init__()
        self.network, self.augmentation, self.precision = network, augmentation, precision

    def forward(self, pixels: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        images = augment(pixels, noise, self.network.config.image_size, self.augmentation)
        with hardware.autocast(pixels.device, self.precision):
            logits = self.network(images, noise[:, NOISE_WIDTH:])
        loss = self.network.loss(logits, targets)
        # An infinite loss can have finite gradients. This spoils them, so all ranks skip the step.
        return loss * torch.where(loss.isfinite(), 1.0, torch.nan)


class Learner:
    def __init__(
        self, config: Config, runtime: Runtime, network: HlaVit, steps: int, resumed: Checkpoint | None
    ) -> None:
        train = config.train
        self.runtime, self.network, self.accumulation = runtime, network, train.accumulation
        self.batch_norm = batchnorm.resolve_mode(config, runtime.micro_batch, runtime.world_size)
        if self.batch_norm == "sync":
            batchnorm.synchronise(network)
        # ZeRO flattens the weights; the activations stay channels-last even so.
        layout = torch.contiguous_format if train.zero_stage else torch.channels_last
        network.to(runtime.device, memory_format=layout)  # type: ignore[call-overload]
        batchnorm.start_training(network, self.batch_norm)
        objective = Objective(network, config.augment, runtime.precision)
        self.compiled = compiling.should_compile(train, network, steps, runtime.world_size, runtime.device)
        if self.compiled:
            compiling.compile_blocks(network, self.batch_norm != "sync", runtime.precision)
        alone = runtime.world_size == 1 and not train.zero_stage
        graphed = self.compiled and alone and runtime.device.type == "cuda"
        self.optimizer = optim.build_optimizer(network, train)
        self.replicas = runtime.distribute(objective, self.optimizer, replicate=not graphed)
        self.graphed_update = GraphedUpdate(self.update, self.optimizer) if graphed else None
        # Tensors, so that a recorded step follows them, of the type that each device's fused Adam reads.
        rate_type = torch.float32 if runtime.device.type == "cuda" else torch.float64
        groups = self.optimizer.param_groups
        self.shares = torch.tensor(
            [group["share"] for group in groups], dtype=rate_type, device=runtime.device
        )
        self.rates = torch.zeros_like(self.shares)
        for group, rate in zip(groups, self.rates, strict=True):
            group["lr"] = rate
        updated = [] if self.batch_norm == "frozen" else batchnorm.statistics(network)
        self.guard = Guard(updated, runtime.precision, runtime.device)
        optim.create_state(
            self.optimizer, resumed.record["step"] - resumed.record["guard"]["skipped"] if resumed else 0
        )
        self.replicas.link_state()
        if resumed:
            self.guard.restore(resumed.record["guard"])
            for name, parameter in network.named_parameters():
                for moment in optim.MOMENTS:
                    self.replicas.set_moment(parameter, moment, resumed.tensors[f"{moment}/{name}"])

    def set_rate(self, rate: float) -> None:
        torch.mul(self.shares, rate, out=self.rates)

    def step(self, batch: Batch, rate: float) -> None:
        self.set_rate(rate)
        (self.graphed_update or self.update)(batch)

    def update(self, batch: Batch) -> None:
        """From bytes to new weights, with no host sync under DDP."""
        losses = []
        for part in batch.chunks(self.accumulation):
            with self.replicas.one_pass():
                loss = self.replicas.module(*part)
                losses.append(loss.detach())
                self.replicas.backward(loss, self.guard.loss_scale)
        self.guard.record(torch.stack(losses).mean(), self.replicas.step(self.guard.loss_scale))

    def align_statistics(self) -> None:
        """All ranks take the first one's. A mean would make the result depend on when saves happen."""
        self.runtime.copy_from_main(self.guard.statistics)
        self.guard.remember_statistics()

    def weights(self) -> Weights:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.network.state_dict().items()}

    def state(self) -> tuple[Weights, dict[str, Any]]:
        """What a checkpoint needs. All ranks call this; the first gets the tensors."""
        tensors = {f"model/{name}": tensor for name, tensor in self.network.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            for moment in optim.MOMENTS:
                whole = self.replicas.moment(parameter, moment)
                if self.runtime.is_main:
                    tensors[f"{moment}/{name}"] = whole.cpu()
        guard = self.guard.state()
        guard["loss_sum"] = sum(self.runtime.gather(guard["loss_sum"])) / self.runtime.world_size
        return tensors, {"guard": guard, "layout": self.network.layout}

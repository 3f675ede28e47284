"""A real rank that notes each image and draw that reaches the network: STOP_AT FOLDER SETTINGS..."""

import os
import sys
import zlib
from pathlib import Path

from torch.nn.modules.module import register_module_forward_pre_hook

from hla_vit.config import parse
from hla_vit.events import Logged, Started
from hla_vit.training.objective import Objective
from hla_vit.training.trainer import fit

stop_at, folder, config, step = int(sys.argv[1]), Path(sys.argv[2]), parse(sys.argv[3:]), 0
folder.mkdir(exist_ok=True)


def note(module, inputs):
    if isinstance(module, Objective):
        with (folder / str(os.getpid())).open("a") as file:
            for parts in zip(*inputs[0].tensors(), strict=True):
                print(step, *(zlib.crc32(part.numpy().tobytes()) for part in parts), file=file)


register_module_forward_pre_hook(note)
for event in (events := fit(config)):
    if isinstance(event, Started | Logged):
        step = event.step if isinstance(event, Started) else event.record["step"]
        if step == stop_at < config.train.max_steps:
            events.close()  # Lets the checkpoint reach the disk.
            os._exit(0)

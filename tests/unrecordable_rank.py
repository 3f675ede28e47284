"""A real rank that reads a tensor on the host in the middle of the step, unless it is rank 0 of several."""

import os
import sys

from torch.nn.modules.module import register_module_forward_hook

from hla_vit.cli import main
from hla_vit.model.encoder import Encoder


def read(module, inputs, output):
    if isinstance(module, Encoder) and os.environ.get("RANK") != "0":
        output.sum().item()


register_module_forward_hook(read)
main(["train", *sys.argv[1:]])

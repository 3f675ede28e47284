"""A real rank on which rank 1 alone meets an infinite activation in its third step."""

import os
import sys

import torch
from torch.nn.modules.module import register_module_forward_hook

from hla_vit.cli import main

calls = 0


def poison(module, inputs, output):
    global calls
    if isinstance(module, torch.nn.PReLU) and module.training and os.environ["RANK"] == "1":
        calls += 1
        return output + torch.inf if calls == 9 else None


register_module_forward_hook(poison)
main(["train", *sys.argv[1:]])

"""Names that we use although their libraries do not promise them. pyproject.toml bounds those."""

import ast
import importlib
import pkgutil
import re

import pytest
import torch

from tests.helpers import ROOT

PRIVATE = [
    "torch._foreach_add_",
    "torch._foreach_copy_",
    "torch._foreach_div_",
    "torch._foreach_mul_",
    "torch._dynamo.config.recompile_limit",
    "torch.cpu._is_amx_tile_supported",
    "torch.cpu._is_avx512_bf16_supported",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._pytree.tree_leaves",
    "torch.utils._pytree.tree_map_only",
    "tensorboard.compat.proto.event_pb2.SessionLog",
    "tensorboard.summary.writer.record_writer.RecordWriter.write",
    "accelerate.DeepSpeedPlugin.set_deepspeed_weakref",
    "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer._relink_hp_params_optimizer_state",
    "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer.override_loss_scale",
]


@pytest.mark.parametrize("name", PRIVATE)
def test_the_name_still_exists(name):
    assert pkgutil.resolve_name(name) is not None


def test_deepspeed_still_lists_the_operation_that_we_switch_off():
    assert "deepspeed_shm_comm" in importlib.import_module("deepspeed.ops").__compatible_ops__


def test_fused_adam_still_skips_and_unscales_by_gradscalers_attributes():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.AdamW([weight], fused=True)
    for found_inf, average in (1.0, 0), (0.0, 0.05):
        weight.grad, optimizer.found_inf, optimizer.grad_scale = (
            torch.tensor([2.0]),
            torch.tensor(found_inf),
            torch.tensor(4.0),
        )
        optimizer.step()
        assert optimizer.state[weight]["exp_avg"].item() == pytest.approx(average)


def test_the_list_holds_each_private_name_of_torch_in_the_source():
    used = set()
    for file in (ROOT / "hla_vit").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                used |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Attribute):
                used.add(ast.unparse(node))
    private = {name for name in used if re.fullmatch(r"torch(\.\w+)*\._[a-z][\w.]*", name)}
    assert private and not {name for name in private if not any(known.startswith(name) for known in PRIVATE)}

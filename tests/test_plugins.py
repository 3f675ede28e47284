"""A researcher's own parts, through every command."""

import json
import random
import shutil
import sys
import textwrap

import pyarrow.parquet as pq
import pytest
import torch

from hla_vit import plugins
from hla_vit.config import override, parse, preset, to_yaml
from hla_vit.errors import UserError
from hla_vit.model.saved import load_model
from hla_vit.training import checkpoint
from tests.helpers import (
    ROOT,
    cli,
    contents,
    finish,
    flags,
    learner_and_batches,
    losses,
    metrics,
    refusal,
    result,
    run_ranks,
    start,
    start_ranks,
    train,
    train_until,
    unload_plugins,
    wait_for,
)
from tests.test_install import installed

EXAMPLE, SETTINGS = ROOT / "examples/plugin.py", ROOT / "examples/plugin.yaml"
HEADER = "import torch\nfrom torch import nn\nfrom hla_vit import register\n"


def plugin_file(folder, code, name="idea.py"):
    (file := folder / name).write_text(HEADER + textwrap.dedent(code))
    return file


def test_the_example_works_everywhere_from_an_installed_wheel(loopback, data, faces, tmp_path, monkeypatch):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    monkeypatch.setenv("PYTHONPATH", str(site := installed("wheel", tmp_path)))
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "plugin.py")
    hla_vit, example = site / "bin/hla-vit", ["--plugin", "plugin.py", "--config", SETTINGS]
    settings = {"train__max_steps": 60, "train__checkpoint_every": 5, "eval__every": 30}

    run_ranks(2, [*example, *flags(data, "whole", **settings)])
    ranks = start_ranks(2, arguments := [*example, *flags(data, "killed", **settings)])
    wait_for(lambda: checkpoint.newest_first(tmp_path / "killed/checkpoints"))
    for rank in ranks:
        rank.kill()
        rank.communicate()
    assert "Resuming" in run_ranks(2, arguments)
    assert contents(tmp_path / "killed/model") == contents(tmp_path / "whole/model")

    (tmp_path / "space.yaml").write_text("model.streams.gem.power: [2, 5]\n")
    search = [
        "search",
        *example,
        "--space=space.yaml",
        "--trials=2",
        "--cpus-per-trial=1",
        "--no-early-stopping",
    ]
    finish(start(loopback, hla_vit, *search, *flags(data, "search", train__max_steps=4)))
    trials = pq.read_table("search/trials.parquet").to_pylist()
    assert {(trial["model.streams.gem.power"], trial["status"]) for trial in trials} == {
        (2, "finished"),
        (5, "finished"),
    }
    assert len({losses(run)[0] for run in (tmp_path / "search/trials").iterdir()}) == 2

    uses = [
        ["eval", "whole"],
        ["predict", "whole", faces / "val/fear", "--cropped"],
        ["export", "whole", "model.onnx"],
    ]
    program = (
        "import json, sys; from hla_vit.cli import main; [main(each) for each in json.loads(sys.argv[1])]"
    )
    commands = json.dumps([[*map(str, use), "--plugin=plugin.py"] for use in uses])
    said = finish(start(sys.executable, "-c", program, commands))
    assert "gem stream alone" in said and "drawn00002.ppm" in said and "Wrote model.onnx" in said


def test_a_model_names_its_plugin_and_never_runs_it(data, tmp_path):
    (file := tmp_path / "plugin.py").write_text(
        EXAMPLE.read_text() + "open(__file__ + '.ran', 'w').close()\n"
    )
    cli(
        "train",
        "--plugin",
        file,
        "--config",
        SETTINGS,
        *flags(data, run := tmp_path / "run", train__max_steps=2),
    )
    assert {each["part"] for each in result(run)["plugins"]} == {
        "stream gem",
        "loss center",
        "augmentation face_mask",
    }
    (tmp_path / "plugin.py.ran").unlink()
    unload_plugins()
    for command in (
        ["eval", run],
        ["export", run / "model", tmp_path / "model.onnx"],
        ["train", "--config", run / "config.yaml", "--out", tmp_path / "again"],
        ["train", "--model.init", run, "--data", data, "--out", tmp_path / "tuned"],
        ["train", *flags(data, tmp_path / "student", train__teacher=run)],
    ):
        assert "--plugin plugin.py" in refusal(*command)
    assert not list(tmp_path.rglob("*.ran"))
    assert "gem stream alone" in cli("eval", run, "--plugin", file)


def test_a_changed_plugin_is_noticed_and_its_copy_continues_the_run(data, tmp_path):
    file, settings = shutil.copy(EXAMPLE, tmp_path), {"train__loss": "center", "train__loss__stream": "local"}
    settings |= {"train__max_steps": 4, "train__checkpoint_every": 2}
    plugins.load(file)
    train_until(2, data, run := tmp_path / "run", **settings)
    (tmp_path / "plugin.py").write_text(EXAMPLE.read_text().replace("mse_loss", "l1_loss"))
    said = refusal("train", "--plugin", file, *flags(data, run, **settings))
    assert "plugin.py has changed" in said
    assert "Resuming" in cli(
        "train", "--plugin", said.split("--plugin ")[1].split(",")[0], *flags(data, run, **settings)
    )
    unload_plugins()
    assert "accuracy" in cli("eval", run)  # The network needs nothing from a plug-in's loss.


def test_lambda_holds_beside_a_third_stream_and_a_loss_learns(data, tmp_path):
    plugins.load(str(EXAMPLE))
    changes = {"model__lambda_local": 0.25, "train__max_steps": 2, "train__cuda_graph": True}
    cli("train", "--config", SETTINGS, *flags(data, tmp_path, **changes))
    for line in metrics(tmp_path):
        streams = 0.8 * (0.25 * line["loss_local"] + 0.75 * line["loss_global"]) + 0.2 * line["loss_gem"]
        assert line["loss"] == pytest.approx(streams + line["loss_center"])
    saved = checkpoint.load(checkpoint.newest_first(tmp_path / "checkpoints")[0])
    assert saved.tensors["loss/centers"].abs().sum() > 0 and result(tmp_path)["cuda_graph"]


def test_a_backbone_optimizer_and_metric_with_dropout_resume_bit_for_bit(data, faces, tmp_path):
    code = """
    @register("backbone", "patches")
    class Patches(nn.Sequential):
        stride = 8

        def __init__(self, channels: int):
            super().__init__(nn.Conv2d(3, channels, 8, 8), nn.Dropout(0.3))
            self.channels = channels

    @register("optimizer", "sign")
    class Sign(torch.optim.Optimizer):
        def __init__(self, params, lr, memory=2):
            super().__init__(params, {"lr": lr, "memory": memory, "calls": 0})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                group["calls"] += 1
                for weight in group["params"]:
                    past = self.state[weight].setdefault("past", [])
                    past[:] = [*past, weight.grad.view(-1).clone()][-group["memory"] :]
                    weight -= group["lr"] / group["calls"] * sum(past).sign().view_as(weight)

    @register("metric", "top")
    def top(probabilities, labels, k: int = 2):
        return ((-probabilities).argsort(1)[:, :k] == labels[:, None]).any(1).mean()
    """
    plugins.load(str(plugin_file(tmp_path, code)))
    settings = {"model__backbone": "patches", "model__backbone__channels": 12, "train__optimizer": "sign"}
    settings |= {
        "eval__metrics": "top",
        "eval__metrics__top__k": 7,
        "train__max_steps": 6,
        "train__checkpoint_every": 3,
    }
    train(data, tmp_path / "whole", **settings)
    train_until(4, data, tmp_path / "broken", **settings)
    torch.rand(5)
    train(data, tmp_path / "broken", **settings)
    assert contents(tmp_path / "broken/model") == contents(tmp_path / "whole/model")
    assert json.loads(cli("eval", tmp_path / "whole", "--json"))["metrics"] == {"top": 1.0}
    cli("explain", tmp_path / "whole", faces / "val/fear", "--cropped", "--out", tmp_path / "maps.png")
    unload_plugins()
    assert "--plugin idea.py" in refusal("eval", tmp_path / "whole")


def test_an_installed_package_registers_through_its_entry_point(tmp_path):
    plugin_file(tmp_path, "register('optimizer', 'mine')(torch.optim.SGD)", "mine.py")
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hla_vit.plugins]\nmine = mine\n")
    program = "from hla_vit.config import preset; print(preset('demo', {'train.optimizer': 'mine'}).plugins)"
    assert "mine.py" in finish(start(sys.executable, "-c", program, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}))


def test_arguments_are_part_of_the_recipe_and_leave_with_their_part(tmp_path):
    plugins.load(str(EXAMPLE))
    config = parse(["--config", str(SETTINGS), "--model.streams.gem.power=4"])
    assert config.model.arguments_of("streams.gem") == {"power": 4.0, "weight": 0.2}
    assert config.augment.arguments_of("extra.face_mask") == {"probability": 0.1, "height": 0.35}
    (file := tmp_path / "again.yaml").write_text(to_yaml(config))
    assert parse(["--config", str(file)]) == config
    plain = {"train.loss": "cross_entropy", "model.streams": ["local", "global"], "augment.extra": []}
    assert override(config, plain) == preset("demo")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.streams.gem.power=high", "must be a number"),
        ("--model.streams.gem.pwr=2", "are: power, weight, fusion_weight"),
        ("--model.streams.gem.weight=1.5", "sum to at most 1"),
        ("--model.streams.local.weight=0.1", "are: none"),
        ("--augment.extra.blur.radius=1", "no part in use"),
        ("--model.streams=gem,jem", "no stream called 'jem'"),
        ("--train.loss.pull={class_path: os.system}", "must be a number"),
    ],
)
def test_a_wrong_argument_is_named(flag, message):
    assert message in refusal("train", "--plugin", EXAMPLE, "--config", SETTINGS, flag)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("1 / 0", "idea.py, line 4: ZeroDivisionError"),
        ("def broken(:", "line 4"),
        ("register('stream', 'local')(nn.Identity)", "already a stream called 'local'"),
        ("register('head', 'mine')", "no kind of part called 'head'"),
        ("register('loss', 'my.loss')", "letters, digits and underscores"),
    ],
)
def test_a_broken_plugin_gets_a_clear_message(tmp_path, code, message):
    assert message in refusal("verify", "pack", "--plugin", plugin_file(tmp_path, code))


def test_a_stream_without_logits_is_told_so(data, tmp_path):
    plugins.load(str(plugin_file(tmp_path, "register('stream', 'bare')(nn.Identity)")))
    with pytest.raises(UserError, match="must return features and logits"):
        learner_and_batches(data, 0, model__streams="bare")


AWKWARD = """
import random

@register("stream", "masked")
class Masked(nn.Module):
    def __init__(self, channels, num_classes):
        super().__init__()
        self.head = nn.Linear(channels, num_classes)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, feature_map):
        features = feature_map.mean((2, 3)) * random.uniform(0.5, 1) * self.mask.softmax(0)[0]
        return features, self.head(features)

@register("loss", "awkward")
class Awkward(nn.Module):
    def __init__(self, widths, fault: str = "none"):
        super().__init__()
        self.fault, self.norm = fault, nn.BatchNorm1d(widths["local"])
        self.register_buffer("center", torch.zeros(()))

    def forward(self, outputs, batch):
        terms = {"spread": self.norm(outputs["local"].features).abs().mean()}
        if self.fault == "rebinds":
            self.center = terms["spread"].detach()
        if self.fault == "comes and goes" and len(batch.images) > 2:
            terms["pairs"] = terms["spread"]
        return terms | {name: output.logits.square().mean() for name, output in outputs.items()}
"""


def test_masks_global_generators_and_a_losss_batchnorm_work(data, tmp_path):
    plugins.load(str(plugin_file(tmp_path, AWKWARD)))
    settings = {"model__streams": "local,masked", "train__loss": "awkward", "train__ema": 0.5}
    settings |= {"train__freeze": "stem", "train__max_steps": 3}
    for name in ("first", "second"):
        learner, batches = learner_and_batches(data, 2, **settings)
        random.seed(name)
        before = random.getstate()
        for step, batch in enumerate(batches):
            learner.step(batch, step, 1e-3)
        assert random.getstate() == before and learner.objective.loss.norm.running_mean.any()
        train(data, tmp_path / name, **settings)
    assert losses(tmp_path / "first") == losses(tmp_path / "second")
    assert load_model(tmp_path / "first").network.backbone.units[0].bn1.running_mean.any()


@pytest.mark.parametrize(
    ("fault", "message"), [("rebinds", "in place"), ("comes and goes", "every term in every step")]
)
def test_a_loss_that_would_go_wrong_silently_is_refused(data, tmp_path, fault, message):
    settings = flags(data, tmp_path / "run", train__loss="awkward", train__loss__fault=fault)
    assert message in refusal("train", "--plugin", plugin_file(tmp_path, AWKWARD), *settings)

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from hla_vit import plugins, registry
from hla_vit.cli import main
from hla_vit.config import preset
from hla_vit.files import read_json, read_json_lines

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
BIN = Path(sys.executable).parent
QUICK = {
    "model.image_size": 32,
    "model.drop_path": 0.3,
    "augment.rotate": 10.0,
    "train.batch_size": 16,
    "train.max_steps": 20,
    "train.lr": 1e-3,
    "train.log_every": 1,
    "train.precision": "fp32",
    "train.batch_norm": "local",
}


def settings_of(changes):
    return QUICK | {name.replace("__", "."): value for name, value in changes.items()}


def config_of(data, out, **changes):
    """`train__lr=1` sets train.lr."""
    return preset("demo", {"data": data or None, "out": out or None} | settings_of(changes))


def flags(data, out, **changes):
    settings = {"preset": "demo", "data": data, "out": out} | settings_of(changes)
    return [f"--{name}={'null' if value is None else value}" for name, value in settings.items()]


def train(data, out, **changes):
    from hla_vit.training.trainer import fit

    return list(fit(config_of(data, out, **changes)))


def train_until(step, data, out, **changes):
    """Abandons the run after `step`, with no last save, as a kill would."""
    from hla_vit.training.trainer import fit

    with contextlib.closing(fit(config_of(data, out, **changes))) as events:
        next(event for event in events if getattr(event, "record", {}).get("step") == step)


def learner_and_batches(data, count, **changes):
    from hla_vit.data.index import Pack
    from hla_vit.data.loader import TrainingLoader
    from hla_vit.training.learner import Learner
    from hla_vit.training.plan import Plan, first_network
    from hla_vit.training.runtime import Runtime

    config = config_of(data, "", **changes)
    plan, (network, _) = Plan(config, Pack(data)), first_network(config, Pack(data).classes)
    learner = Learner(plan, Runtime(config.train), network, None)
    runtime, widths = learner.runtime, learner.objective.draw_widths
    loader = TrainingLoader(
        plan.images,
        plan.order,
        widths,
        runtime.device,
        rank=runtime.rank,
        world_size=runtime.world_size,
        affect=config.model.has_affect,
    )
    return learner, list(loader.batches(range(count)))


def rehearse(learner, batches):
    """Compiles and records as the trainer would, and returns the notices."""
    from hla_vit.training.rehearsal import Rehearsal

    return [notice.text for notice in Rehearsal(learner, 20).run(batches.__getitem__)]


def state_of(learner):
    """Copies of all that a checkpoint would hold, but for BatchNorm's unused counters."""
    return {
        name: tensor.to("cpu", copy=True)
        for name, tensor in learner.state()[0].items()
        if "num_batches" not in name
    }


def unload_plugins():
    for kind, name in list(registry._plugins):
        del registry._plugins[kind, name], registry._parts[kind][name]
    plugins._named.clear()


def cli(*arguments):
    """Runs a command in this process, and returns what it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main([str(argument) for argument in arguments])
    return output.getvalue()


def refusal(*arguments):
    """The one message of a command that must fail."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            cli(*arguments)
        except SystemExit as stop:
            assert stop.code == 1
        else:
            raise AssertionError("the command succeeded")
    assert errors.getvalue().count("error: ") == 1
    return errors.getvalue()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start(*command, env=None, **options):
    return subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"} | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def finish(process, code=0, timeout=300):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    assert process.returncode == code, f"exit code {process.returncode}\n{output}"
    return output


def start_ranks(count, arguments, program=("-m", "hla_vit", "train"), environment=lambda rank: {}):
    """Real ranks without a launcher, which saves its start-up and lets a test signal just one."""
    world = {
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    environments = (world | {"RANK": rank, "LOCAL_RANK": rank} | environment(rank) for rank in range(count))
    return [
        start(sys.executable, *program, *arguments, env={k: str(v) for k, v in env.items()})
        for env in environments
    ]


def run_ranks(count, arguments, **options):
    processes = start_ranks(count, arguments, **options)
    try:
        return [finish(process) for process in processes][0]  # noqa: RUF015
    finally:
        for process in processes:
            process.kill()


def accelerate_launch(*arguments):
    return start(
        sys.executable, "-m", "accelerate.commands.launch", f"--main_process_port={free_port()}", *arguments
    )


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def metrics(run):
    return read_json_lines(run / "metrics.jsonl")


def losses(run):
    return [record["loss"] for record in metrics(run)]


def result(run):
    return read_json(run / "result.json")


def weights(run):
    from safetensors.numpy import load_file

    return load_file(run / "model/model.safetensors")


def weight_gap(first, second, ignoring="num_batches"):
    ours, theirs = weights(first), weights(second)
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours if not re.search(ignoring, name))


def picture(seed, size=(24, 24), mode="RGB"):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), np.uint8)).convert(
        mode
    )


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def encoded(image, kind="PNG"):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def index_of(pack_folder):
    return pq.read_table(pack_folder / "index.parquet").to_pylist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)

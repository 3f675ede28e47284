"""Searches and grids on real Ray, with no network but loopback."""

import inspect
import shutil
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from hla_vit.files import read_json
from hla_vit.search.cluster import RAY_SETTINGS
from tests.helpers import ROOT, cli, finish, flags, metrics, refusal, result, start, wait_for, weight_gap


class Commands:
    """Starts commands under a mark that all their descendants inherit."""

    def __init__(self, loopback):
        self.loopback, self.mark = loopback, uuid.uuid4().hex

    def start(self, *command):
        # Ray rewrites its workers' titles, which would hide their environment.
        return start(self.loopback, sys.executable, *command, env={"TEST_MARK": self.mark, "SPT_NOENV": "1"})

    def search(self, *arguments):
        return self.start(ROOT / "tune/search.py", *arguments)

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("TEST_MARK") == self.mark)
        return found


@pytest.fixture
def commands(loopback):
    yield (started := Commands(loopback))
    for process in started.survivors():
        process.kill()


def trials_of(folder):
    return read_json(folder / "journal.json")["trials"] if (folder / "journal.json").exists() else []


def space_file(folder, text):
    (folder / "space.yaml").write_text(text)
    return f"--space={folder / 'space.yaml'}"


def test_a_search_never_reads_test_and_its_best_config_repeats_the_score(commands, data, tmp_path):
    pack, out = shutil.copytree(data, tmp_path / "pack"), tmp_path / "search"
    (shard := pack / "test-00000.tar").write_bytes(bytes(shard.stat().st_size))
    said = finish(commands.search(*flags(pack, out), "--trials=1", "--confirm=2", "--cpus-per-trial=1"))
    assert not commands.survivors() and "no detectable difference" in said and "Fusing its logits" in said
    rows = pq.read_table(out / "trials.parquet").to_pylist()
    assert [(row["status"], row["seed"]) for row in rows] == [("finished", seed) for seed in (0, 1, 2, 1, 2)]
    assert not list(out.rglob("checkpoints")) and "Fusing trial-000" in (out / "report.html").read_text()
    cli("train", "--config", out / "best.yaml", "--data", data, "--out", tmp_path / "best")
    assert result(tmp_path / "best")["val"]["accuracy"] == rows[0]["score"] and "test" in result(
        tmp_path / "best"
    )
    assert weight_gap(tmp_path / "best", out / "trials/trial-000") == 0
    assert "train.lr was" in refusal("search", *flags(pack, out, train__lr=0.5), "--trials=1")


def test_a_killed_search_resumes_with_its_rungs_and_stops_a_two_rank_loser(commands, faces, tmp_path):
    """With this seed, the first trial learns, the second cannot, and the third diverges."""
    for split in ("train", "val"):  # The same images in both, so that a short run's score rises.
        shutil.copytree(faces / "val", tmp_path / "source" / split)
    cli("pack", tmp_path / "source", data := tmp_path / "pack")
    out, space = tmp_path / "search", space_file(tmp_path, "train.lr: [3.0e-3, 1.0e-9, 1.0e+30]")
    settings = {"train__max_steps": 200, "train__log_every": 10, "seed": 46, "train__warmup": 0.25}
    arguments = [*flags(data, out, **settings), space, "--trials=3", "--ranks-per-trial=2"]

    def kill_when(condition):
        wrapper = commands.search(*arguments)
        wait_for(lambda: condition(trials_of(out)) or wrapper.poll() is not None, 240)
        psutil.Process(wrapper.pid).children()[0].kill()
        wrapper.communicate(timeout=90)
        wait_for(lambda: not commands.survivors(), 30)

    kill_when(lambda trials: trials and trials[0]["curve"])
    kill_when(lambda trials: trials[0]["status"] == "finished")
    first = trials_of(out)[0]
    assert "Resuming from" in (log := (out / "trials/trial-000/log.txt").read_text())
    assert "diverged" in finish(commands.search(*arguments)) and not commands.survivors()
    winner, loser, diverged = trials_of(out)
    assert winner == first and (out / "trials/trial-000/log.txt").read_text() == log
    assert [step for step, _ in winner["curve"]] == list(range(20, 201, 20))
    assert (loser["status"], loser["curve"][-1][0], diverged["status"]) == ("stopped", 60, "diverged")
    assert result(out / "trials/trial-000")["world_size"] == 2 and not list(out.rglob("checkpoints"))


def test_a_search_keeps_to_its_time(commands, data, tmp_path):
    said = finish(
        commands.search(
            *flags(data, tmp_path, train__max_steps=10**6, train__compile=False), "--minutes=0.15"
        ),
        code=1,
    )
    assert "more --minutes" in said and "Traceback" not in said and not commands.survivors()


def test_reproduce_writes_tables_and_reuses_runs(commands, data, tmp_path):
    command = [
        "-m",
        "hla_vit",
        "reproduce",
        *flags(data, tmp_path, train__max_steps=4),
        "--seeds=1",
        "--cpus-per-trial=1",
    ]
    finish(commands.start(*command, "--only", "table4"))
    runs = trials_of(tmp_path)
    finish(commands.start(*command, "--only", "table2", "table3"))
    assert len(runs) == 4 and trials_of(tmp_path) == runs
    score = f"{100 * result(tmp_path / 'trials/vit=false-seed0')['test']['accuracy']:.2f}"
    for name in ("tables.md", "tables.tex", "report.html"):
        text = (tmp_path / name).read_text()
        assert (
            score in text.partition("HLA only")[2][:200] and "Table 3" in text and "ir-tiny, not ir50" in text
        )


WITH_A_LOCKED_SERVER = """
import pathlib, sys
from hla_vit.cli import main
from tests.file_server import serving

with serving(pathlib.Path(sys.argv[1]), 8000) as server:
    server.query = "?sig=hunter2"
    main(sys.argv[2:])
"""


def test_a_search_on_a_signed_url_restarts_a_lost_trial_and_ends_cleanly_on_term(commands, data, tmp_path):
    out, url = tmp_path / "search", "http://me:hunter2@127.0.0.1:8000?sig=hunter2"
    arguments = flags(url, out, train__max_steps=10**6, train__compile=False)
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r})" + WITH_A_LOCKED_SERVER
    wrapper = commands.start("-c", program, data, "search", *arguments, "--trials=1")
    trial = out / "trials/trial-000"
    wait_for(lambda: metrics(trial) or wrapper.poll() is not None, 240)
    forked = [process for process in commands.survivors() if "hla_vit.cli.fork_server" in process.cmdline()]
    assert len(forked) == 2 and not any("hunter2" in " ".join(process.cmdline()) for process in forked)
    (ray_worker,) = (process.parent() for process in forked if process.parent() not in forked)
    ray_worker.kill()
    wait_for(lambda: "Resuming from" in (trial / "log.txt").read_text() or wrapper.poll() is not None, 240)
    stored = b""
    for path in tmp_path.rglob("*"):
        with suppress(OSError):
            stored += path.read_bytes()
    assert (
        b"127.0.0.1:8000" in stored and b"hunter2" not in stored and b"hunter2".hex().encode() not in stored
    )
    psutil.Process(wrapper.pid).children()[0].terminate()
    said = finish(wrapper, code=143)
    assert "worker or node died" in said and "Stopped by SIGTERM. The same command continues." in said
    assert "hunter2" not in said and "Traceback" not in said and not list(out.glob(".ray*"))
    assert [each["status"] for each in trials_of(out)] == ["waiting"]


def test_a_stored_search_opens_whole_and_continues(commands, tmp_path):
    """The release wrote it. Its models, pages and checkpoint are left out, for their size."""
    stored = ROOT / "tests/stored/format-1"
    out = shutil.copytree(stored / "search/out", tmp_path / "out")
    (out / ".ray").mkdir()
    (out / ".ray/trial-001.yaml").write_text("mine")
    files = f"--config={stored}/search/settings.yaml", f"--space={stored}/search/space.yaml"
    finished, interrupted = trials_of(out)
    finish(
        commands.search(*files, f"--data={stored}/pack", f"--out={out}", "--trials=2", "--no-early-stopping")
    )
    first, second = trials_of(out)
    assert first == finished and (interrupted["status"], second["status"]) == ("waiting", "finished")
    assert second["changes"] == interrupted["changes"] and second["curve"][:3] == interrupted["curve"]
    assert len(second["curve"]) == 10 and pq.read_metadata(out / "trials.parquet").num_rows == 2
    assert (out / ".ray/trial-001.yaml").read_text() == "mine"


def test_a_node_that_never_joins_ends_the_search(loopback):
    """The head is found though its name means 127.0.1.1 here. The second host starts no Ray."""
    script = """
import os, subprocess, sys, tempfile
from hla_vit.search import cluster
from hla_vit.search.resources import Resources

cluster.NODE_PATIENCE_S = 0
os.environ.update(HLA_VIT_RAY_NODES="2", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
    role = ["--head", "--port=6400", "--include-dashboard=false", f"--temp-dir={home}", "--num-cpus=0"]
    node = [sys.executable, "-m", "hla_vit.search.driver", home, "192.0.2.1", *role]
    with subprocess.Popen(node, stdout=subprocess.PIPE, env=os.environ | {"PYTHONUNBUFFERED": "1"}) as head:
        try:
            next(line for line in head.stdout if b"Ray runtime started" in line)
            with cluster.connected(Resources("n1:6400", gpus=0)):
                pass
        finally:
            head.terminate()
"""
    said = finish(start(loopback, ROOT / "tests/two_hosts.sh", sys.executable, "-c", script), code=1)
    assert "UserError: Only 1 of 2 nodes joined Ray within 0 s (n1)" in said


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ray_still_has_the_private_names_that_we_use():
    import ray
    from ray.scripts import scripts
    from ray.tune.search import Searcher

    for keyword in ("_node_ip_address", "_temp_dir"):
        assert f'"{keyword}"' in inspect.getsource(ray.init)
    start_source = inspect.getsource(scripts.start.callback)
    assert (
        "services.get_node_ip_address(" in start_source and "ray_constants.ENABLE_RAY_CLUSTER" in start_source
    )
    assert callable(Searcher.save_to_dir)  # Joining a cluster, above, uses ray._raylet.GcsClient.
    root = Path(ray.__file__).parent
    sources = "".join(
        path.read_text()
        for part in ("_private", "_common", "tune", "air", "train")
        for path in (root / part).rglob("*.py")
    )
    assert (
        "ray_bootstrap_config.yaml"
        in (root / "dashboard/modules/usage_stats/usage_stats_head.py").read_text()
    )
    compiled = (root / "core/src/ray/raylet/raylet").read_bytes()
    for name in RAY_SETTINGS:
        assert name in sources or name.removeprefix("RAY_").encode() in compiled

"""Searches and grids on real Ray, with no network but loopback."""

import shutil
import sys
import uuid
from contextlib import suppress

import psutil
import pyarrow.parquet as pq
import pytest

from hla_vit.files import read_json
from tests.helpers import ROOT, cli, finish, flags, refusal, result, start, wait_for, weight_gap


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
    assert not list(out.rglob("checkpoints")) and "Fusion weight" in (out / "report.html").read_text()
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

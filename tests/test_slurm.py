"""The shipped batch scripts on a real SLURM, whose two nodes each know their own name as 127.0.1.1."""

import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.helpers import ROOT, contents, flags, index_of, metrics, result, run_ranks, start, wait_for
from tests.test_views import people  # noqa: F401


class Cluster:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def run(self, command):
        print(command, file=self.process.stdin, flush=True)
        lines = []
        while (line := self.process.stdout.readline()) not in ("done\n", ""):
            lines.append(line)
        return "".join(lines).strip()

    def submit(self, script, arguments):
        """With only the #SBATCH resources edited, as a user would."""
        text = re.sub(r"#SBATCH --gpus.*\n", "", (ROOT / "launch" / script).read_text())
        (self.folder / script).write_text(text)
        job = self.run(
            f"sbatch --parsable --nodes=2 --cpus-per-task=1 {script} {shlex.join(map(str, arguments))}"
        )
        assert job.isdigit(), job
        return job

    def preempt(self):
        self.run("sbatch --partition=urgent --nodes=2 --output=/dev/null --wrap=true")

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.run(f"scontrol show job {job}"))[1]

    def processes(self, job, node):
        """The command line of each process that a job has on a node."""
        found = {}
        for pid in re.findall(r"^(\d+) ", self.run(f"scontrol listpids {job} {node}"), re.MULTILINE):
            with suppress(psutil.Error):
                found[int(pid)] = " ".join(psutil.Process(int(pid)).cmdline())
        return found

    def log(self, job):
        path = self.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def wait_for_end(self, job):
        wait_for(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED"), 400)
        return self.field(job, "JobState")


@pytest.fixture
def cluster(loopback, tmp_path):
    if not all(map(shutil.which, ("slurmctld", "munged"))):
        pytest.skip("needs SLURM: apt-get install slurm-wlm munge")
    with tempfile.TemporaryDirectory() as home:  # Short, for a socket's path.
        command = [ROOT / "tests/two_hosts.sh", "bash", ROOT / "tests/slurm_cluster.sh", home]
        process = start(loopback, *command, stdin=subprocess.PIPE, cwd=tmp_path)
        running = Cluster(process, tmp_path)
        try:
            wait_for(lambda: running.run("sinfo -h -o '%D %t'") == "2 idle", 60)
            yield running
        finally:
            print(
                (Path(home) / "daemons.log").read_text()[-1500:],
                *map(Path.read_text, tmp_path.glob("slurm-*")),
            )
            process.communicate(timeout=90)


def test_a_job_that_is_warned_preempted_and_crashed_ends_like_an_unbroken_one(cluster, data, tmp_path):
    settings, out = {"train__max_steps": 300, "eval__every": 50}, tmp_path / "run"
    job = cluster.submit("train.sbatch", flags(data, out, **settings))

    def wait_for_start(number):
        wait_for(
            lambda: cluster.log(job).count("Training 'demo'") == number and len(metrics(out)) > 20 * number,
            300,
        )

    wait_for_start(1)
    cluster.run(f"scancel --batch --signal=USR1 {job}")
    wait_for_start(2)
    cluster.run(f"scontrol requeue {job}")
    wait_for_start(3)
    cluster.preempt()
    wait_for_start(4)
    (rank,) = (pid for pid, line in cluster.processes(job, "n2").items() if " -u -m hla_vit" in line)
    psutil.Process(rank).kill()
    assert cluster.wait_for_end(job) == "COMPLETED" and cluster.field(job, "Restarts") == "4"
    assert cluster.log(job).count("Stopped and saved") == 3 and result(out)["world_size"] == 2
    run_ranks(2, flags(data, tmp_path / "unbroken", **settings))
    assert contents(out / "model") == contents(tmp_path / "unbroken/model")
    assert not list(tmp_path.glob(".hla-vit-job-*"))


def test_a_mistake_fails_the_job_without_requeueing(cluster, tmp_path):
    job = cluster.submit("train.sbatch", ["--train.lrr", "1"])
    assert cluster.wait_for_end(job) == "FAILED" and cluster.field(job, "Restarts") == "0"
    assert "Did you mean train.lr" in cluster.log(job)


def test_a_search_spreads_over_a_closed_ray_cluster_and_survives_preemption(cluster, data, tmp_path):
    out = tmp_path / "search"
    job = cluster.submit("search.sbatch", [*flags(data, out, train__max_steps=300), "--trials=2"])
    wait_for(
        lambda: cluster.log(job).count("steps 0/300") == 2 or cluster.field(job, "JobState") == "FAILED", 240
    )
    assert "8.8.8.8" not in cluster.log(job)  # Ray's probe would fail here, and say so.
    head = re.search(r"--address (\S+:\d+)", " ".join(cluster.processes(job, "n1").values()))[1]
    assert all(
        any("raylet" in line for line in cluster.processes(job, node).values()) for node in ("n1", "n2")
    )
    pids = [pid for node in ("n1", "n2") for pid in cluster.processes(job, node)]
    stranger = f"import ray; ray._raylet.GcsClient('{head}').get_all_node_info(timeout=5)"
    assert "uthenticat" in cluster.run(
        f"RAY_gcs_server_request_timeout_seconds=3 timeout 60 python -c {shlex.quote(stranger)}"
    )
    wait_for(lambda: all(metrics(trial) for trial in (out / "trials/trial-000", out / "trials/trial-001")))
    cluster.preempt()
    assert cluster.wait_for_end(job) == "COMPLETED" and (out / "best.yaml").exists()
    assert cluster.field(job, "Restarts") == "1" and "Requeueing" in cluster.log(job)
    assert all("Resuming from" in (trial / "log.txt").read_text() for trial in (out / "trials").iterdir())
    wait_for(
        lambda: not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in pids),
        30,
    )


def test_a_sweep_of_ten_folds_tests_each_person_once_with_a_plugin(cluster, people, tmp_path):  # noqa: F811
    options = ["--folds=10", f"--plugin={ROOT}/examples/plugin.py", f"--config={ROOT}/examples/plugin.yaml"]
    out = tmp_path / "sweep"
    job = cluster.submit("search.sbatch", ["sweep", *flags(people, out, train__max_steps=2), *options])
    assert cluster.wait_for_end(job) == "COMPLETED"
    person_of = {row["key"]: row["group"] for row in index_of(people)}
    runs = list((out / "trials").iterdir())
    tested = [pq.read_table(run / "predictions-test.parquet")["key"].to_pylist() for run in runs]
    assert len(runs) == 10 and sorted(key for keys in tested for key in keys) == sorted(person_of)
    assert sum(len({person_of[key] for key in keys}) for keys in tested) == len(set(person_of.values()))
    assert all(result(run)["plugins"][0]["plugin"] == "plugin.py" for run in runs)
    mean, said = sum(100 * result(run)["test"]["accuracy"] for run in runs) / 10, cluster.log(job)
    assert f"{mean:.2f} ± " in said and f"over 10 folds, with {len(person_of)} test images" in said

"""Kills a two-rank demo run again and again; it must end bit for bit like an unbroken one.

python -m benchmarks.soak [--kills 50] [training settings]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import ranks, run
from hla_vit.files import read_json, read_json_lines

MOMENTS = ("in a step",) * 5 + ("in a save",) * 4 + ("at start-up",)
VICTIMS = ("one rank", "all ranks", "everything")


def wait_until(condition, launcher):
    while launcher.poll() is None and not condition():
        time.sleep(0.001)


def kill_once(command, out, step, moment, victim, chance):
    """Returns whether the job was still running when its moment came."""
    log = out.with_name("log")
    with log.open("w") as output:
        launcher = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT)
    if moment == "at start-up":
        wait_until(lambda: len(launcher.children()) == 2, launcher)
        time.sleep(chance.uniform(0, 4))
    else:
        wait_until(lambda: "Training '" in log.read_text(), launcher)
        wait_until(lambda: len(read_json_lines(out / "metrics.jsonl")) >= step, launcher)
        if moment == "in a save":
            wait_until(lambda: any((out / "checkpoints").glob(".*")), launcher)
        else:
            time.sleep(chance.uniform(0, 0.1))
    if launcher.poll() is not None:
        if launcher.returncode:
            sys.exit(f"The run did not resume:\n{log.read_text()}")
        return False
    workers = launcher.children()
    victims = {"one rank": chance.sample(workers, len(workers))[:1], "all ranks": workers}
    for process in victims.get(victim, [launcher, *workers]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    launcher.wait(120)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--kill-seed", type=int, default=0)
    options, settings = parser.parse_known_args()
    chance, done = random.Random(options.kill_seed), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch) / "unbroken", Path(scratch) / "broken"
        command = [*ranks(2), "--preset=demo", "--train.log_every=1", *settings]
        run(*command, "--out", unbroken)
        command += ["--train.checkpoint_every=3", f"--out={broken}"]
        steps = read_json(unbroken / "result.json")["steps"]
        for step in sorted(chance.randrange(steps * 9 // 10) for _ in range(options.kills)):
            moment, victim = chance.choice(MOMENTS), chance.choice(VICTIMS)
            if kill_once(command, broken, step, moment, victim, chance):
                done.update(("kills", moment, victim))
        run(*command)
        first, second = ((out / "model/model.safetensors").read_bytes() for out in (unbroken, broken))
        losses = [
            [line["loss"] for line in read_json_lines(out / "metrics.jsonl")] for out in (unbroken, broken)
        ]
    print(", ".join(f"{count} {name}" for name, count in done.most_common()))
    if first != second or losses[0] != losses[1]:
        sys.exit("The killed run ended with other weights or losses.")
    print(f"The weights and all {steps} losses are identical to the unbroken run's.")


if __name__ == "__main__":
    main()

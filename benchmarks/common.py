"""What the benchmarks share."""

import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from hla_vit.files import read_json_lines

HLA_VIT = [sys.executable, "-m", "hla_vit"]
LIGHT = f"--config={Path(__file__).with_name('light.yaml')}"


def torchrun(count):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launch, f"--nproc-per-node={count}"]


def ranks(count):
    """The start of a command that trains on `count` ranks."""
    return [*HLA_VIT, "train"] if count == 1 else [*torchrun(count), "-m", "hla_vit", "train"]


def run(*command, **options):
    """Runs a command to its end and returns its output; a failure shows its errors."""
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stderr[-4000:])
    return done.stdout


def measured(*command, until=None):
    """Seconds, and the peak of private memory over all of the command's processes, in GB.

    With `until`, the seconds are those to the first line of output that holds it.
    """
    start, peak, seen = time.perf_counter(), 0, []

    def watch(output):
        seen.extend(time.perf_counter() for line in output if until and until in line)
        seen.append(time.perf_counter())

    process = psutil.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True)
    (watcher := threading.Thread(target=watch, args=[process.stdout])).start()
    while watcher.is_alive():
        with suppress(psutil.Error):
            usage = [each.memory_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(each.rss - each.shared for each in usage))
        watcher.join(0.1)
    assert process.wait() == 0 and (len(seen) > 1 or not until), command
    return seen[0] - start, peak / 1e9


def median_seconds(action, repeats, warmups=1):
    seconds = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warmups:])


def metrics(run_folder):
    return read_json_lines(Path(run_folder) / "metrics.jsonl")


def noise_pack(folder, per_class):
    """A pack of random 112 px colour images in seven classes, with a tiny val split."""
    random = np.random.RandomState(0)
    for split, count in ("train", per_class), ("val", 1):
        for label in "abcdefg":
            (home := folder / "images" / split / label).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(random.randint(0, 256, (112, 112, 3), np.uint8)).save(home / f"{index}.ppm")
    run(*HLA_VIT, "pack", folder / "images", folder / "pack")
    return folder / "pack"

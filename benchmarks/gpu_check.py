"""What the owner of a new cluster needs to know, as one table. It needs no network and no dataset.

    python -m benchmarks.gpu_check [--out gpu-check.md] [--parts paths,speed] [--batches 16,128]

It runs every path against the CPU, times one GPU and all of them beside the stock loops, and profiles our
step by kind of kernel. The table is written again after each row, and a part that fails is a row too.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import step
from hla_vit import hardware
from hla_vit.files import write_text
from hla_vit.outputs import check_ours
from hla_vit.report.page import Section, Table, as_markdown

TITLE = "hla-vit GPU check"
LIMIT_S = 600
# The first pattern that matches a kernel's name gives its kind.
KERNELS = {
    "exchange": "nccl",
    "optimizer and copies of many tensors": "multi_tensor|fused_?adam",
    "attention": "flash|fmha|sdpa|attention",
    "compiled": "triton",
    "normalisation": "batch_?norm|layer_?norm|bn_|gammabeta",
    "convolution": "conv(?!ert)|fprop|dgrad|wgrad|nhwc|nchw",
    "matrix product": "gemm|gemv|nvjet|cutlass|cublas",
    "copy": "memcpy|memset|copy",
    "other elementwise work": "",
}


class Report:
    def __init__(self, path):
        check_ours([path], lambda file: file.read_text("utf-8").startswith(f"# {TITLE}"))
        self.path, self.rows, self.failed = path, [], False

    def add(self, part, what, result, failed=False):
        print(f"{part}: {what}: {result}", flush=True)
        self.rows.append([part, what, " ".join(result.split())])
        self.failed |= failed
        machine = f"{torch.cuda.device_count()} x {hardware.describe(step.DEVICE)}, torch {torch.__version__}"
        table = Table(["part", "what", "result"], self.rows, left=3)
        write_text(self.path, as_markdown(TITLE, [Section(machine, [table])]))

    def attempt(self, part, what, action):
        """The action's result, or None and a row that says why not."""
        try:
            return action()
        except (SystemExit, Exception) as error:
            self.add(part, what, f"FAILED: {str(error)[-400:]}", failed=True)


def check_paths(report, scratch):
    results = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-n", "4", f"--junitxml={results}", "tests/test_gpu.py"]
    report.attempt("paths", "all", lambda: subprocess.run(command, timeout=LIMIT_S))
    if not results.exists():
        report.add("paths", "all", "FAILED: pytest gave no results", failed=True)
        return
    for case in sorted(ElementTree.parse(results).iter("testcase"), key=lambda case: case.get("name")):
        what = case.get("name").removeprefix("test_").replace("_", " ")
        fault = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if fault is None:
            report.add("paths", what, "passed")
        else:
            word = "skipped" if fault.tag == "skipped" else "FAILED"
            report.add("paths", what, f"{word}: {fault.get('message', '')[-300:]}", failed=word == "FAILED")


def shares_by_kind(trace):
    """Each kind's share of the time that kernels took."""
    microseconds = Counter()
    for event in json.loads(trace.read_bytes())["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            kind = next(
                kind for kind, pattern in KERNELS.items() if re.search(pattern, event["name"].lower())
            )
            microseconds[kind] += event["dur"]
    return {kind: time / microseconds.total() for kind, time in microseconds.most_common()}


def check_speed(report, scratch, batch, world_size, options, alone=None):
    """Returns our images a second. `alone` is that figure on one device."""
    part = f"{world_size} x {batch} images"
    settings = [f"--train.compile={options.compile}", "--train.profile=true"]
    timed = report.attempt(
        part, "ours", lambda: step.time_ours(scratch, batch, world_size, *settings, timeout=LIMIT_S)
    )
    if not timed:
        return None
    figures, run = timed
    speed = figures["images_per_s"]
    facts = [
        f"{speed:,.1f} images/s",
        f"utilisation {figures['utilisation']:.0%}",
        f"host {figures['host_share']:.0%}",
        f"{figures['memory_gb']:.1f} GB",
    ]
    if alone:
        facts.append(f"efficiency {speed / alone / world_size:.0%}")
    report.add(part, "ours", ", ".join([*facts, *figures["fallbacks"]]), failed=bool(figures["fallbacks"]))
    loops = [(name, False) for name in options.loops.split(",")]
    if world_size == 1 and ("b", False) in loops:
        loops.append(("b", True))
    for name, ddp in loops:
        what = step.LOOPS[name] + (", under DDP" if ddp or world_size > 1 else "")
        if stock := report.attempt(
            part, what, partial(step.time_stock, name, batch, world_size, ddp, LIMIT_S)
        ):
            report.add(part, what, f"{stock:,.1f} images/s; ours is {speed / stock:.2f}x")
    shares = shares_by_kind(next((run / "profile").glob("rank0.*")))
    text = ", ".join(f"{kind} {share:.0%}" for kind, share in shares.items())
    report.add(part, "our kernels' time", text or "the profiler saw no GPU kernel")
    return speed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--parts", default="paths,speed")
    parser.add_argument("--batches", default="16,128", help="images of each GPU")
    parser.add_argument("--loops", default="a,b,c", help="the stock loops of benchmarks.step to time")
    parser.add_argument("--compile", default="true", help="our train.compile")
    parser.add_argument("--cpu-ranks", type=int, help="try this script itself on so many CPU ranks")
    options = parser.parse_args()
    devices = options.cpu_ranks or torch.cuda.device_count()
    if not devices:
        sys.exit("error: torch sees no GPU here. Run this on a GPU node, with a torch that fits its driver.")
    report = Report(options.out)
    with tempfile.TemporaryDirectory() as folder:
        if "paths" in options.parts:
            check_paths(report, Path(folder))
        for batch in map(int, options.batches.split(",")) if "speed" in options.parts else ():
            alone = check_speed(report, Path(folder), batch, 1, options)
            if devices > 1:
                check_speed(report, Path(folder), batch, devices, options, alone)
    print(f"The table is in {options.out}")
    sys.exit(report.failed)


if __name__ == "__main__":
    main()

import os
import subprocess
import sys

# Before torch loads. One thread everywhere, so that runs here and in subprocesses sum in one order.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

from hla_vit.errors import UserError
from hla_vit.packing.drawn_faces import draw_dataset
from hla_vit.packing.pack import pack
from hla_vit.packing.readers.base import PackOptions
from tests.helpers import ROOT, SHARED, train, unload_plugins

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_plugin_outlives_its_test(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    unload_plugins()


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HLA_VIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def cpu_unless_marked(request, monkeypatch):
    """Bit-for-bit promises are the CPU's, also on a machine with a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture(scope="session")
def faces(tmp_path_factory):
    """Class folders of drawn faces: 84, 21 and 35, so two ranks divide neither val nor test."""
    folder = tmp_path_factory.mktemp("faces")
    draw_dataset(folder, {"train": 12, "val": 3, "test": 5})
    return folder


@pytest.fixture(scope="session")
def data(faces, tmp_path_factory):
    return pack(str(faces), tmp_path_factory.mktemp("data") / "pack", PackOptions()).folder


@pytest.fixture(scope="session")
def finished_run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "true")
        train(data, out)
    return out


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared, which holds the real datasets and test vectors")
    return SHARED


@pytest.fixture(scope="session")
def loopback():
    """The command under which Ray and SLURM run, with no network but loopback."""
    tool = ROOT / "tests/loopback.sh"
    if subprocess.run([tool, "true"], capture_output=True).returncode:
        pytest.skip("needs root and iproute2, for a network namespace")
    return tool


@pytest.fixture
def without_ray(monkeypatch):
    """For refusals that must come before Ray starts. A command that gets that far says so instead."""

    def refuse(*_):
        raise UserError("Ray would start here.")

    monkeypatch.setattr("hla_vit.search.cluster._start_private", refuse)

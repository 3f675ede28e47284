import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, cli, finish, refusal, result, start


def installed(kind, tmp_path):
    """A folder with a copy that pip has installed from a wheel or from git."""
    litter = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source, site = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter), tmp_path / "site"
    if kind == "wheel":
        finish(start(sys.executable, "-m", "build", "--wheel", "--no-isolation", source))
        (package,) = source.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m copy"):
            subprocess.run(["git", *command.split()], cwd=source, check=True, capture_output=True)
        package = f"git+file://{source}"
    finish(
        start(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--target",
            site,
            package,
        )
    )
    return site


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_from_another_folder(tmp_path, kind):
    site = installed(kind, tmp_path)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "hla_vit"}
    elsewhere = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    assert str(site) in finish(start(sys.executable, "-c", "import hla_vit; print(hla_vit)", **elsewhere))
    assert "train.sbatch" in finish(start(site / "bin/hla-vit", "templates", **elsewhere))
    length = ["--model.predicts=both"] if kind == "wheel" else ["--train.max_steps=3"]
    output = finish(start("accelerate", "launch", "-m", "hla_vit", "train", *length, **elsewhere))
    assert "synthetic" in output and output.rstrip().endswith("runs/demo")
    assert result(tmp_path / "runs/demo")["test"]["accuracy"] > (0.9 if kind == "wheel" else 0)
    assert kind == "git" or result(tmp_path / "runs/demo")["test"]["affect"]["ccc"] > 0.8


def test_edited_templates_are_not_overwritten(tmp_path):
    cli("templates", tmp_path)
    (tmp_path / "train.sbatch").write_text("mine")
    assert (
        "train.sbatch" in refusal("templates", tmp_path) and (tmp_path / "train.sbatch").read_text() == "mine"
    )

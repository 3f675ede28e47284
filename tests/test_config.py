import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hla_vit.config import PRESETS, Config, parse, preset, to_yaml
from tests.helpers import refusal


def test_preset_then_files_then_flags_wherever_they_stand(tmp_path):
    (first := tmp_path / "a.yaml").write_text("preset: small\nseed: 4\ntrain:\n  lr: 1e-2\n  epochs: 3\n")
    (second := tmp_path / "b.yaml").write_text("train:\n  epochs: 2\n")
    config = parse(["--train.lr", "1e-4", "--config", str(first), "--config", str(second)])
    assert (config.model.backbone, config.seed, config.train.epochs, config.train.lr) == (
        "resnet18",
        4,
        2,
        1e-4,
    )


def test_data_chooses_the_default_preset():
    assert parse([]).preset == "demo"
    assert parse(["--data", "somewhere"]) == Config(data="somewhere")


@settings(max_examples=8)
@given(st.sampled_from(sorted(path.stem for path in PRESETS.iterdir())), st.floats(1e-9, 1), st.booleans())
def test_a_resolved_config_reads_back_the_same(tmp_path_factory, name, rate, compiled):
    config = preset(name, {"train.lr": rate, "train.compile": compiled, "train.checkpoint_every": None})
    (file := tmp_path_factory.mktemp("config") / "config.yaml").write_text(to_yaml(config))
    assert parse(["--config", str(file)]) == config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train.lrr 1", "Did you mean train.lr"),
        ("--epochs 1", "Did you mean train.epochs"),
        ("--train.lr fast", "train.lr"),
        ("--train.lr -1", "must be above 0"),
        ("--train.lr .nan", "must be above 0"),
        ("--train.zero_stage 3", "zero_stage"),
        ("--model.heads 5", "must divide"),
        ("--preset huge", "no preset 'huge'"),
        ("--config nowhere.yaml", "is not a file"),
        ("--data nowhere", "does not exist"),
    ],
)
def test_mistakes_get_one_clear_message(arguments, message):
    assert message in refusal("train", *arguments.split())


@pytest.mark.parametrize("text", ["train:\n  learning_rate: 1\n", "train: [", "- a list\n", "train: 3\n"])
def test_a_bad_file_gets_one_clear_message(tmp_path, text):
    (file := tmp_path / "bad.yaml").write_text(text)
    assert "--help" in (message := refusal("train", "--config", file)) or "Did you mean" in message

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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  lr: 1\nseed: 1\ntrain:\n  epochs: 2\n", "line 4: 'train' is given twice"),
        ("train:\n  lr: 1\n  lr: 2\n", "line 3: 'lr' is given twice"),
        ("train.lr: 1\ntrain:\n  lr: 2\n", "train.lr is given twice"),
        ("model:\n  vit:\n", "line 2: 'vit' is empty"),
        ("train:\n  clip_norm:\n", "'clip_norm' is empty"),
        ("data: ''\n", "'data' is empty"),
        ("augment:\n  flip: null\n", "must be true or false"),
        ("train:\n  epochs: true\n", "must be a whole number"),
        ("# nothing\n", "holds no settings"),
        ("seed: !!python/object/apply:os.getpid []\n", "Cannot read the YAML"),
    ],
)
def test_no_line_of_a_file_is_ignored(tmp_path, text, message):
    (file := tmp_path / "bad.yaml").write_text(text)
    assert message in refusal("train", "--config", file)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seed 1 --seed 2", "--seed is given twice"),
        ("--data=", "data is empty"),
        ("--model.vit --seed 1", "--model.vit needs a value"),
        ("--preset small --train.lr_decay 0.9", "--train.lr_decay does not apply"),
        ("--preset small --model.weights_colour bgr", "--model.weights_colour does not apply"),
        ("small", "follows no flag"),
    ],
)
def test_no_flag_is_ignored(arguments, message):
    assert message in refusal("train", *arguments.split())


def test_a_flag_for_a_stream_that_is_off_is_named():
    with pytest.warns(UserWarning, match="--model.depth will have no effect"):
        parse(["--model.vit=false", "--model.depth=3"])


@given(st.sampled_from(["007", "no", "1e3", "a #b", "[x]", "~", "2024-01-01", "a: b", "a,b", "caf\udce9"]))
def test_a_path_stays_as_it_was_typed(tmp_path_factory, text):
    config = parse(["--out", text])
    assert config.out == text
    (file := tmp_path_factory.mktemp("config") / "config.yaml").write_text(to_yaml(config))
    assert parse(["--config", str(file)]) == config


@pytest.mark.parametrize("spelling", ["none", "None", "NONE"])
def test_no_weights_has_one_meaning_however_it_is_spelled(spelling):
    assert parse(["--data=x", "--model.weights", spelling]).model.weights == "none"

"""Valence and arousal, from a source to a trained network."""

import csv

import numpy as np
import pytest

from hla_vit.model.saved import load_model
from hla_vit.packing.drawn_faces import draw_dataset
from tests.helpers import cli, flags, index_of, learner_and_batches, metrics, picture, refusal, result, save


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rated")
    (folder / "source").mkdir()
    table = draw_dataset(folder / "source", {"train": 60, "val": 6, "test": 6})
    (folder / "source/labels.csv").write_text(table)
    cli("pack", folder / "source", folder / "pack")
    return folder / "pack"


def packed_affect(source, out, *options):
    said = cli("pack", source, out, *options)
    return said, {row["source"].rpartition("/")[2]: (row["valence"], row["arousal"]) for row in index_of(out)}


def table_source(folder, header, row, separator=","):
    for n in range(30):
        save(picture(n), folder / f"{n}.png")
    lines = [header, *(f"{n}.png{separator}{row(n)}" for n in range(30))]
    (folder / "ratings.csv").write_text("\n".join(lines))
    return folder


@pytest.mark.parametrize("kind", [str, float, np.float32])
def test_affectnets_later_release_keeps_them_and_masks_its_minus_two(tmp_path, kind):
    for n in range(28):
        home = tmp_path / "source" / ("train_set" if n < 21 else "val_set")
        save(picture(n), home / f"images/{n}.jpg")
        (home / "annotations").mkdir(exist_ok=True)
        for name, value in {
            "exp": str(n % 7),
            "val": kind(n / 32 if n else -2),
            "aro": kind(-0.5 if n else -2),
        }.items():
            np.save(home / f"annotations/{n}_{name}.npy", value)
    said, affect = packed_affect(tmp_path / "source", tmp_path / "pack")
    assert (
        affect == {f"{n}.jpg": (n / 32, -0.5) if n else (None, None) for n in range(28)}
        and "27 images have" in said
    )


def test_affectnets_first_release_keeps_them(shared, tmp_path):
    header, row, *_ = (shared / "data/labels/affectnet_two_rows.csv").read_text().splitlines()
    cells, lines = next(csv.reader([row])), [header]
    for n in range(21):
        save(picture(n), tmp_path / f"source/Manually_Annotated_Images/1/{n}.jpg")
        lines.append(",".join([f"1/{n}.jpg", "2,2,20,20", cells[5], str(n % 7), *cells[7:]]))
    (tmp_path / "source/training.csv").write_text("\n".join(lines))
    assert packed_affect(tmp_path / "source", tmp_path / "pack")[1]["3.jpg"] == pytest.approx(
        list(map(float, cells[7:]))
    )


def test_a_tables_columns_are_kept_in_any_spelling_and_another_scale_is_named(tmp_path):
    source = table_source(
        tmp_path / "a",
        "File;Arousal;Valence;Emotion",
        lambda n: f"0,25;{'' if n == 3 else '-0,5'};{['sad', 'happy'][n % 2]}",
        ";",
    )
    affect = packed_affect(source, tmp_path / "pack")[1]
    assert affect["4.png"] == (-0.5, 0.25) and affect["3.png"] == (None, None)
    source = table_source(
        tmp_path / "b", "image,label,valence,arousal", lambda n: f"{['sad', 'happy'][n % 2]},{1 + n % 9},5"
    )
    said, affect = packed_affect(source, tmp_path / "scaled")
    assert "range from 1 to 9" in said and set(affect.values()) == {(None, None)}


def test_they_can_be_learned_without_any_classes(data, tmp_path):
    source = table_source(
        tmp_path / "source", "image,frame,valence,arousal", lambda n: f"{n},{n / 40},{-n / 50}"
    )
    pack = tmp_path / "pack"
    assert "or none for valence and arousal alone" in refusal("pack", source, pack)
    assert "--model.predicts affect" in cli("pack", source, pack, "--label-column=none")
    assert "--model.predicts affect" in refusal("train", *flags(pack, tmp_path / "run"))
    said = cli("train", *flags(pack, tmp_path / "run", model__predicts="affect", train__max_steps=3))
    assert (
        "valence CCC" in said and "accuracy" not in said and result(tmp_path / "run")["selected_by"] == "ccc"
    )
    assert "no valence and arousal" in refusal(
        "train", *flags(data, tmp_path / "other", model__predicts="both")
    )


def test_the_loss_is_the_squared_error_of_the_images_that_have_them(rated):
    learner, (batch,) = learner_and_batches(
        rated, 1, model__predicts="both", model__drop_path=0, train__affect_weight=3
    )
    batch.known["affect"][:6] = 0
    (batch,) = learner.micro_batches(batch)
    loss, local, global_, *terms = learner.objective(batch).tolist()
    errors = [
        (output.affect - batch.targets["affect"])[6:].square().sum().item() / 16
        for output in learner.network(batch.images).values()
    ]
    assert terms == pytest.approx(errors, rel=1e-4)
    assert loss == pytest.approx(0.4 * (local + 3 * errors[0]) + 0.6 * (global_ + 3 * errors[1]), rel=1e-4)


def test_fine_tuning_adds_or_drops_them(rated, finished_run, tmp_path):
    settings = {"model__predicts": "both", "model__init": finished_run, "train__max_steps": 2}
    both = tmp_path / "both"
    assert "So do valence and arousal" in cli("train", *flags(rated, both, **settings))
    assert "val_ccc" in metrics(both)[-1] and result(both)["test"]["affect"]["count"] == 42
    cli(
        "train",
        *flags(rated, tmp_path / "classes", **settings | {"model__init": both, "model__predicts": "classes"}),
    )
    assert not load_model(tmp_path / "classes").network.affect_heads

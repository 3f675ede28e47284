import copy
import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hla_vit.config import TrainConfig
from hla_vit.data.batch import split_draws
from hla_vit.data.index import Pack
from hla_vit.events import Finished, Started
from hla_vit.model.network import stack_logits
from hla_vit.training import batchnorm, validation
from hla_vit.training.plan import first_network
from hla_vit.training.schedule import learning_rate
from tests.helpers import (
    cli,
    config_of,
    contents,
    flags,
    learner_and_batches,
    losses,
    metrics,
    refusal,
    result,
    train,
    train_until,
    weight_gap,
)


def test_the_trainer_equals_a_textbook_loop(data, tmp_path):
    config = config_of(data, tmp_path, train__clip_norm=0.5, train__max_steps=6)
    train(data, tmp_path, train__clip_norm=0.5, train__max_steps=6)
    learner, batches = learner_and_batches(data, 6)  # Only for its batches and their augmentation.
    network, _ = first_network(config, Pack(data).classes)
    decaying = [each for name, each in network.named_parameters() if each.ndim > 1 and "position" not in name]
    others = [each for each in network.parameters() if each not in set(decaying)]
    optimizer = torch.optim.AdamW(
        [{"params": decaying, "weight_decay": 0.05}, {"params": others}], weight_decay=0
    )
    expected = []
    for step, batch in enumerate(batches):
        draws, targets = split_draws(batch.draws, learner.objective.draw_widths), batch.targets["classes"]
        local, global_ = stack_logits(network(learner.objective.augment(batch).images, draws))
        criterion = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
        (
            loss := 0.4 * criterion(local, targets.argmax(1)) + 0.6 * criterion(global_, targets.argmax(1))
        ).backward()
        assert torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5) > 0.5
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config.train, step, 6, 6)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert losses(tmp_path) == pytest.approx(expected, abs=2e-5)
    for line in metrics(tmp_path):
        assert line["loss"] == pytest.approx(0.4 * line["loss_local"] + 0.6 * line["loss_global"])


def test_layer_decay_slows_each_earlier_block_of_the_backbone(data):
    def first_moves(decay):
        learner, (batch,) = learner_and_batches(data, 1, train__layer_decay=decay, train__weight_decay=0)
        before = copy.deepcopy(learner.network.state_dict())
        learner.step(batch, 0, 1e-2)
        return {
            name: (value - before[name]).abs().max() for name, value in learner.network.state_dict().items()
        }

    plain, slowed = first_moves(1), first_moves(0.5)
    units = len({name.split(".")[2] for name in plain if name.startswith("backbone.units")})
    depths = {
        "local_stream.head.weight": 0,
        "global_stream.encoder.position": 0,
        "backbone.stem.0.weight": units + 1,
    }
    depths |= {f"backbone.units.{unit}.conv1.weight": units - unit for unit in range(units)}
    for name, depth in depths.items():
        assert slowed[name] / plain[name] == pytest.approx(0.5**depth, rel=1e-3)


def test_a_run_leaves_its_record(finished_run, data):
    outcome, records = result(finished_run), metrics(finished_run)
    assert (outcome["val"]["count"], outcome["test"]["count"], outcome["world_size"]) == (21, 35, 1)
    assert outcome["data"]["fingerprint"] == Pack(data).fingerprint and "torch" in outcome["versions"]
    assert {"step", "epoch", "loss", "lr", "images_per_s", "data_wait"} <= records[0].keys()
    validations = {record["step"]: record["val_accuracy"] for record in records if "val_accuracy" in record}
    assert list(validations) == [6, 12, 18, 20] and not any("test_accuracy" in record for record in records)
    assert outcome["val"]["accuracy"] == validations[outcome["selected_step"]] == max(validations.values())
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    assert [scalar.value for scalar in events.Scalars("loss")] == pytest.approx(losses(finished_run))


def test_eval_repeats_the_runs_score(finished_run, data):
    scores = json.loads(cli("eval", finished_run, "--data", data, "--json", "--precision", "fp32"))
    assert scores["confusion"] == result(finished_run)["test"]["confusion"]


def test_config_yaml_repeats_the_run_with_plain_log_lines(finished_run, tmp_path):
    said = cli("train", "--config", finished_run / "config.yaml", "--out", tmp_path)
    assert weight_gap(tmp_path, finished_run) == 0 and "step 20/20" in said and "\x1b" not in said


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_in_mid_epoch_is_bit_for_bit(data, tmp_path, precision):
    settings = {"train__precision": precision, "train__max_steps": 12, "train__batch_size": 12}
    train(data, tmp_path / "whole", **settings)
    train_until(10, data, tmp_path / "broken", train__checkpoint_every=4, **settings)
    events = train(data, tmp_path / "broken", **settings)
    assert [event.step for event in events if isinstance(event, Started)] == [8]
    assert contents(tmp_path / "broken/model") == contents(tmp_path / "whole/model")
    assert losses(tmp_path / "broken") == losses(tmp_path / "whole")


def test_mixed_precision_is_real_and_close(data, finished_run, tmp_path):
    for precision in ("bf16", "fp16"):
        train_until(1, data, tmp_path / precision, train__precision=precision)
        if (loss := losses(tmp_path / precision)[0]) is not None:  # fp16 may skip while its scale settles.
            assert 0 < abs(loss - losses(finished_run)[0]) < 0.02


def test_accumulation_changes_nothing_with_frozen_statistics(data, tmp_path):
    for passes in (1, 4):
        train(data, tmp_path / str(passes), train__accumulation=passes, train__batch_norm="frozen")
    assert losses(tmp_path / "4") == pytest.approx(losses(tmp_path / "1"), abs=1e-5)


def test_a_finished_run_is_never_overwritten_or_continued_differently(finished_run, faces, data, tmp_path):
    out = shutil.copytree(finished_run, tmp_path / "run")
    assert isinstance(train(data, out)[-1], Finished)
    assert "train.lr was 0.001, now 0.5" in refusal("train", *flags(data, out, train__lr=0.5))
    cli("pack", faces, tmp_path / "other", "--size", 32)
    assert "the data differ" in refusal("train", *flags(tmp_path / "other", out))
    assert metrics(out) == metrics(finished_run) and result(out) == result(finished_run)


def test_a_folder_of_other_results_is_refused(data, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert "is not a run" in refusal("train", *flags(data, tmp_path))


def test_test_is_left_alone_while_tuning(data, tmp_path):
    pack = shutil.copytree(data, tmp_path / "pack")
    (shard := pack / "test-00000.tar").write_bytes(bytes(shard.stat().st_size))
    assert "test" not in train(pack, tmp_path / "tuning", eval__test=False, train__max_steps=2)[-1].result
    assert "test-00000.tar" in refusal("train", *flags(pack, tmp_path / "final", train__max_steps=2))


def test_a_final_run_can_take_val_back_and_label_its_best_on_test(data, tmp_path):
    outcome = train(data, tmp_path, train__include_val=True, eval__best_on_test=True)[-1].result
    assert outcome["training_images"] == 105 and "val" not in outcome and outcome["selected_step"] == 20
    assert outcome["best_on_test"]["accuracy"] >= outcome["test"]["accuracy"]


def test_a_long_validation_shows_its_progress(data, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_SILENCE_S", -1)
    assert "Scoring val: 0% of 21 images." in cli("train", *flags(data, tmp_path, train__max_steps=1))


def test_schedules():
    assert learning_rate(TrainConfig(), 25, 100, 10) == pytest.approx(4e-5 * 0.98**2)
    linear = TrainConfig(lr=1, schedule="linear", warmup=0.2)
    assert [learning_rate(linear, step, 10, 5) for step in (0, 1, 2, 9)] == [0.5, 1, 1, 0.125]


@pytest.mark.parametrize(
    ("per_pass", "ranks", "weights", "mode"),
    [(16, 8, "w.pth", "local"), (2, 64, "w.pth", "sync"), (2, 1, "w.pth", "frozen"), (2, 1, "none", "local")],
)
def test_batchnorm_default(per_pass, ranks, weights, mode):
    config = config_of("", "", model__weights=weights, train__batch_norm="auto")
    assert batchnorm.resolve_mode(config, torch.nn.BatchNorm2d(1), per_pass, ranks) == mode

"""Each recipe setting against its definition or library, on resuming, and on two ranks."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as vision

from hla_vit import registry
from hla_vit.config import TrainConfig
from hla_vit.data.augment import ColourJitter, Mix
from hla_vit.data.batch import Batch
from hla_vit.events import Notice, Started
from hla_vit.model.network import Output
from hla_vit.model.saved import load_model
from hla_vit.training.schedule import learning_rate
from tests import recipes
from tests.helpers import (
    contents,
    flags,
    learner_and_batches,
    losses,
    metrics,
    refusal,
    result,
    run_ranks,
    state_of,
    train,
    train_until,
)


@pytest.fixture(scope="module")
def on_two_ranks(data, finished_run, tmp_path_factory):
    file = tmp_path_factory.mktemp("recipes") / "states.pt"
    run_ranks(2, [data, finished_run, file], program=["-m", "tests.recipes"])
    return torch.load(file)


def test_two_ranks_that_replay_take_the_same_steps_as_one_that_does_not(data, finished_run, on_two_ranks):
    for name in recipes.RECIPES:
        start = state_of(learner_and_batches(data, 0, **recipes.settings_of(name, finished_run))[0])
        one, two = state_of(recipes.trained(data, finished_run, name)), on_two_ranks[name]
        assert one.keys() == two.keys()
        for group in {key.partition("/")[0] for key in one}:
            ours, theirs, first = (
                torch.cat(
                    [state.get(key, 0 * one[key]).flatten() for key in one if key.startswith(f"{group}/")]
                )
                for state in (one, two, start)
            )
            assert (ours - theirs).norm() < 0.02 * (ours - first).norm(), (name, group)


@pytest.mark.parametrize(
    "names", [("sgd", "ema", "freeze", "sam", "focal"), ("radam", "mix", "drop path", "teacher"), ("muon",)]
)
def test_resuming_is_bit_for_bit(data, finished_run, tmp_path, names):
    settings = {"train__max_steps": 7, "train__checkpoint_every": 3, "train__log_every": 2}
    for name in names:
        settings |= recipes.settings_of(name, finished_run)
    train(data, tmp_path / "whole", **settings)
    train_until(4, data, tmp_path / "broken", **settings)
    assert [
        event.step for event in train(data, tmp_path / "broken", **settings) if isinstance(event, Started)
    ] == [3]
    assert contents(tmp_path / "broken/model") == contents(tmp_path / "whole/model")
    for name in ("loss", "loss_local", "grad_norm"):
        assert [line[name] for line in metrics(tmp_path / "broken")] == [
            line[name] for line in metrics(tmp_path / "whole")
        ]


def textbook_gradients(learner, network, batch):
    objective = copy.copy(learner.objective)
    objective._modules = objective._modules | {"network": network}
    network.zero_grad()
    objective(objective.augment(batch))[0].backward()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("SGD", {"momentum": 0.9, "nesterov": True}), ("RAdam", {}), ("Adam", {"amsgrad": True})],
)
def test_any_optimizer_clips_like_a_textbook_loop_and_survives_a_nan(data, name, arguments):
    settings = {f"train__optimizer__{key}": value for key, value in arguments.items()}
    settings |= {"train__optimizer": name.lower(), "train__clip_norm": 0.5, "train__weight_decay": 0}
    learner, batches = learner_and_batches(data, 3, train__batch_norm="frozen", **settings)
    network = copy.deepcopy(learner.network)
    optimizer = getattr(torch.optim, name)(network.parameters(), 1e-3, **arguments)
    for step, batch in enumerate(batches):
        before = state_of(learner)
        learner.step(batch._replace(targets={"classes": batch.targets["classes"] * torch.nan}), step, 1e-3)
        torch.testing.assert_close(state_of(learner), before, rtol=0, atol=0)
        learner.step(batch, step, 1e-3)
        textbook_gradients(learner, network, batch)
        norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        assert learner.guard.take_means()[-1] == pytest.approx(norm.item(), rel=1e-3) and norm > 0.5
    assert learner.guard.skipped == 3
    torch.testing.assert_close(
        learner.network.state_dict(), network.state_dict(), rtol=0, atol=1e-4 if name == "Adam" else 1e-6
    )


def test_fp16_unscales_the_gradients_for_any_optimizer(data):
    def move(precision):
        learner, (batch,) = learner_and_batches(data, 1, train__optimizer="sgd", train__precision=precision)
        learner.guard.loss_scale.clamp_(max=64)
        before = (head := learner.network.streams["local"].head.weight).clone()
        learner.step(batch, 0, 0.1)
        return head - before

    assert (move("fp16") - (exact := move("fp32"))).norm() < 0.02 * exact.norm()


def test_sam_steps_by_the_gradient_at_the_sharpest_point(data):
    learner, (batch,) = learner_and_batches(
        data, 1, train__sam=0.5, train__optimizer="sgd", train__weight_decay=0
    )
    network = copy.deepcopy(learner.network)
    textbook_gradients(learner, network, batch)
    uphill, norm = (
        copy.deepcopy(network),
        torch.cat([each.grad.flatten() for each in network.parameters()]).norm(),
    )
    for here, there in zip(network.parameters(), uphill.parameters(), strict=True):
        there.data += 0.5 * here.grad / norm
    textbook_gradients(learner, uphill, batch)
    for here, there in zip(network.parameters(), uphill.parameters(), strict=True):
        here.data -= 0.1 * there.grad
    learner.step(batch, 0, 0.1)
    ours = {
        name: tensor for name, tensor in learner.network.state_dict().items() if "num_batches" not in name
    }
    torch.testing.assert_close(ours, {name: network.state_dict()[name] for name in ours}, rtol=0, atol=1e-4)


def test_ema_is_timms_and_is_what_the_run_keeps(data, tmp_path):
    from timm.utils import ModelEmaV3

    learner, batches = learner_and_batches(data, 3, train__ema=0.7)
    reference = ModelEmaV3(learner.network, 0.7)
    for step, batch in enumerate(batches):
        learner.step(batch, step, 1e-3)
        reference.update(learner.network)
    train(
        data,
        tmp_path,
        train__ema=0.7,
        train__max_steps=3,
        train__schedule="exponential",
        train__warmup=0,
        train__label_smoothing=0,
    )
    for name, tensor in load_model(tmp_path).network.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, reference.module.state_dict()[name])


def test_frozen_modules_keep_their_weights_and_statistics(data):
    learner, (batch,) = learner_and_batches(data, 1, train__freeze=["stem", "units.*.conv1"])
    before = state_of(learner)
    learner.step(batch, 0, 1e-2)
    after = state_of(learner)
    same = {name for name in before if name.startswith("model/") and torch.equal(before[name], after[name])}
    assert same == {
        name for name in before if name.startswith("model/") and (".stem." in name or ".conv1." in name)
    }


@given(st.integers(1, 30), st.integers(0, 29))
def test_the_cosine_schedule_is_torchs(steps, step):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(step % steps):
        optimizer.step()
        scheduler.step()
    ours = learning_rate(TrainConfig(lr=0.1, schedule="cosine"), step % steps, steps, 7)
    assert ours == pytest.approx(scheduler.get_last_lr()[0])


def batch_of(images, targets, draws=0):
    generator = torch.Generator().manual_seed(1)
    known = {"classes": torch.ones(len(images))}
    return Batch(images, {"classes": targets}, known, torch.rand(len(images), draws, generator=generator))


def test_focal_and_class_weighted_losses_follow_their_definitions():
    torch.manual_seed(0)
    logits, labels = torch.randn(9, 3), torch.arange(9) % 3
    batch, outputs = batch_of(logits, F.one_hot(labels).float()), {"local": Output(logits, logits)}

    def loss(name, **arguments):
        part = registry.build("loss", name, arguments, classes=["anger", "b", "c"], class_counts=[10, 30, 20])
        return part(outputs, batch)["local"].mean()

    shares = batch.targets["classes"]
    assert loss("cross_entropy", class_weights="balanced") == pytest.approx(
        F.cross_entropy(logits, shares, torch.tensor([2, 2 / 3, 1]))
    )
    assert loss("cross_entropy", class_weights={"Angry": 5}) == pytest.approx(
        F.cross_entropy(logits, shares, torch.tensor([5.0, 1, 1]))
    )
    right = logits.softmax(1)[range(9), labels]
    assert loss("focal", gamma=1.5) == pytest.approx((-((1 - right) ** 1.5) * right.log()).mean())
    batch.known["classes"][:] = 0
    assert loss("focal") == 0


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.4, 0), (0, 1.0), (0.4, 1.0)])
def test_mixing_gives_each_target_its_share_of_the_pixels(mixup, cutmix):
    labels = torch.arange(4000) % 2
    images = labels.float()[:, None, None, None].expand(-1, 3, 16, 16)
    mixed = Mix(mixup, cutmix)(batch_of(images, F.one_hot(labels).float(), 4))
    torch.testing.assert_close(mixed.targets["classes"][:, 1], mixed.images.mean((1, 2, 3)))
    is_cut = (mixed.images.amax((1, 2, 3)) - mixed.images.amin((1, 2, 3)) == 1).float().mean()
    assert is_cut == pytest.approx(0 if not cutmix else 0.5 if mixup else 1, abs=0.05)
    ratios = mixed.targets["classes"][range(4000), labels].numpy()
    if not cutmix:
        assert stats.kstest(ratios, stats.beta(mixup, mixup).cdf).pvalue > 0.01
    elif not mixup:
        from timm.data.mixup import cutmix_bbox_and_lam

        np.random.seed(0)
        timms = [cutmix_bbox_and_lam((160, 160), np.random.beta(1, 1))[1] for _ in range(4000)]
        assert (ratios.mean(), ratios.std()) == pytest.approx((np.mean(timms), np.std(timms)), abs=0.015)


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_jitter_is_torchvisions(channels):
    batch = batch_of(
        torch.rand(5, channels, 8, 8, generator=torch.Generator().manual_seed(0)), torch.eye(5), 3
    )
    for image, ours, draws in zip(batch.images, ColourJitter(0.6)(batch).images, batch.draws, strict=True):
        brightness, contrast, saturation = (0.4 + 1.2 * draws).tolist()
        image = vision.adjust_contrast(vision.adjust_brightness(image, brightness), contrast)
        torch.testing.assert_close(ours, vision.adjust_saturation(image, saturation))


def test_stochastic_depth_in_a_vit_backbone_is_timms(data, monkeypatch):
    import timm

    learner, _ = learner_and_batches(data, 0, **recipes.RECIPES["drop path"])
    backbone = learner.network.backbone
    reference = timm.create_model("test_vit", img_size=32, drop_path_rate=0.5, num_classes=0)
    reference.load_state_dict(backbone.body.state_dict())
    images, draws = torch.rand(8, 3, 32, 32), torch.rand(8, backbone.draws)
    columns = iter(draws.T[2:])  # timm draws nothing for its first block.
    monkeypatch.setattr(
        torch.Tensor,
        "bernoulli_",
        lambda mask, kept: mask.copy_((next(columns) >= 1 - kept).view(mask.shape)),
    )
    expected = reference.forward_features(images)[:, 1:]
    torch.testing.assert_close(backbone(images, draws).flatten(2).mT, expected)
    torch.testing.assert_close(
        backbone(images, None).flatten(2).mT, reference.eval().forward_features(images)[:, 1:]
    )


def test_distillation_follows_hintons_definition(data, finished_run):
    settings = {
        "train__teacher": str(finished_run),
        "train__teacher_weight": 0.75,
        "train__teacher_temperature": 3,
    }
    learner, (batch,) = learner_and_batches(data, 1, model__drop_path=0, **settings)
    (batch,), teacher = learner.micro_batches(batch), load_model(finished_run).network
    soft, expected = (teacher.fuse(teacher.predict(batch.images)) / 3).softmax(1), 0
    for weight, output in zip((0.4, 0.6), learner.network(batch.images).values(), strict=True):
        divergence = F.kl_div((output.logits / 3).log_softmax(1), soft, reduction="batchmean")
        expected += weight * (
            0.25 * F.cross_entropy(output.logits, batch.targets["classes"]) + 0.75 * 9 * divergence
        )
    assert learner.objective(batch)[0].item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_teacher_takes_one_pass_even_if_it_predicts_from_mirror_images_too(data, tmp_path):
    train(data, tmp_path, train__max_steps=1, model__flip_average=True)
    learner, (batch,) = learner_and_batches(data, 1, train__teacher=str(tmp_path))
    passes = []
    learner.teacher.network.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    learner.micro_batches(batch)
    assert passes == [len(batch.images)]


def test_patience_ends_a_run_that_no_longer_gains_also_when_resumed(data, tmp_path):
    settings = {"train__patience": 3, "eval__every": 1, "train__lr": 1e-12, "train__batch_norm": "frozen"}
    train_until(3, data, tmp_path, train__checkpoint_every=1, **settings)
    events = train(data, tmp_path, **settings)
    assert any(isinstance(event, Notice) and "ends early" in event.text for event in events)
    assert result(tmp_path)["steps"] == len(losses(tmp_path)) == 4
    (tmp_path / "result.json").unlink()
    assert train(data, tmp_path, **settings)[-1].result["steps"] == 4


def test_a_metric_can_pick_the_weights(data, tmp_path):
    outcome = train(data, tmp_path, eval__metrics="macro_f1", eval__select="macro_f1", eval__every=4)[
        -1
    ].result
    best = max(line["val_macro_f1"] for line in metrics(tmp_path) if "val_macro_f1" in line)
    assert outcome["val"]["metrics"]["macro_f1"] == best
    assert best == pytest.approx(np.mean([each["f1"] for each in outcome["val"]["per_class"].values()]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train__optimizer": "sgdw"}, "Choose one of adadelta"),
        (
            {"train__optimizer": "sgd", "train__optimizer__betas": "[0.9,0.9]"},
            "arguments of the optimizer 'sgd' are: momentum",
        ),
        ({"train__optimizer__betas": "[2.0,0.9]"}, "refuses its settings"),
        ({"train__optimizer__eps": "tiny"}, "must be a number"),
        ({"train__loss__gamma": 2}, "There is no setting train.loss.gamma"),
        ({"train__loss": "focal", "train__loss__gamma": -1}, "must be 0 or more"),
        ({"train__loss__class_weights": '{"glee": 2}'}, "wrong for glee"),
        ({"train__freeze": "stme"}, "It has backbone.stem.0"),
        ({"train__freeze": "*"}, "nothing to train"),
        ({"train__sam": 0.05, "train__zero_stage": 1}, "--train.zero_stage 0"),
        ({"model__backbone_drop_path": 0.1}, "is for ViT backbones"),
        ({"train__patience": 2, "train__include_val": True}, "follows the val score"),
        ({"train__teacher_weight": 0.2}, "no --train.teacher"),
        ({"eval__select": "macro_f1"}, "--eval.metrics"),
        ({"augment__extra": "erase"}, "settings of its own"),
        ({"train__batch_size": 1_000_000}, "only 84 training images"),
    ],
)
def test_a_wrong_setting_is_named(data, tmp_path, settings, message):
    assert message in refusal("train", *flags(data, tmp_path, **settings))

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from hla_vit.config import AugmentConfig
from hla_vit.data.augment import Augmenter
from hla_vit.data.batch import Batch, split_draws
from hla_vit.data.index import Pack
from hla_vit.data.loader import TrainingLoader, whole_pairs
from hla_vit.data.order import SampleOrder
from hla_vit.data.transforms import prepare

labellings = st.lists(st.integers(0, 4), min_size=1, max_size=200).map(np.array)
seeds, batches = st.integers(0, 2**32 - 1), st.integers(1, 40)


def epoch_of(order, epoch):
    steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
    return np.concatenate([order.rows(step) for step in steps])


@given(labellings, batches, seeds, st.integers(0, 5))
def test_an_epoch_shows_every_image_in_whole_batches(labels, batch, seed, epoch):
    rows = epoch_of(SampleOrder(labels, batch, seed, balance=False), epoch)
    assert sorted(rows[: len(labels)]) == list(range(len(labels))) and len(rows) % batch == 0


@given(labellings, batches, seeds, st.booleans(), st.lists(st.integers(0, 500), min_size=2, max_size=6))
def test_a_step_does_not_depend_on_earlier_calls(labels, batch, seed, balance, steps):
    used = SampleOrder(labels, batch, seed, balance)
    for step in steps:
        fresh = SampleOrder(labels, batch, seed, balance)
        assert np.array_equal(used.rows(step), fresh.rows(step))
        assert np.array_equal(used.draws(step, {"mine": 9})[:, :4], fresh.draws(step, {"mine": 4}))


@given(st.permutations(["augmentation erase", "stream global", "loss", "stream mine"]), seeds)
def test_each_user_has_its_own_draws_whoever_else_draws(users, seed):
    order, widths = SampleOrder(np.zeros(9, int), 8, seed, False), dict.fromkeys(users, 3)
    together = split_draws(torch.from_numpy(order.draws(4, widths)), widths)
    assert all(np.array_equal(draws, order.draws(4, {name: 3})) for name, draws in together.items())
    assert len({tuple(draws[0].tolist()) for draws in together.values()}) == 4


@given(labellings, batches, seeds)
def test_balancing_evens_out_classes_and_the_images_within_each(labels, batch, seed):
    order = SampleOrder(labels, batch, seed, balance=True)
    rows = np.concatenate([epoch_of(order, epoch) for epoch in range(3)])
    assert np.ptp(np.bincount(labels[rows], minlength=5)[np.unique(labels)]) <= 1
    uses = np.bincount(rows, minlength=len(labels))
    assert all(np.ptp(uses[labels == label]) <= 1 for label in set(labels))


def test_seeds_and_epochs_shuffle_differently_but_share_a_subset():
    labels = np.arange(400) % 4
    first, second = (SampleOrder(labels, 10, seed, False, subset=0.5) for seed in (0, 1))
    epochs = [epoch_of(first, 0), epoch_of(first, 1), epoch_of(second, 0)]
    assert len({tuple(rows) for rows in epochs}) == 3 and len({frozenset(rows) for rows in epochs}) == 1
    assert np.bincount(labels[epochs[0]]).tolist() == [50] * 4


def test_the_order_is_the_same_in_every_release():
    order = SampleOrder(np.arange(20) % 3, 6, 7, balance=False)
    assert order.rows(5).tolist() == [16, 9, 13, 19, 15, 7]
    assert order.draws(5, {"augmentation flip": 1, "augmentation warp": 1})[0].tolist() == [
        0.3481111526489258,
        0.736462414264679,
    ]


def augmented(batch, size, config):
    augmenter = Augmenter(config, size, [])
    widths = {name: step.draws for name, step in augmenter.steps.items()}
    return augmenter(batch, split_draws(batch.draws[:, : sum(widths.values())], widths))


@given(st.sampled_from([(12, 2), (12, 3), (12, 4), (12, 12), (9, 3), (5, 5)]), st.integers(0, 50))
def test_ranks_together_see_what_one_would_mixing_partners_included(data, sizes, step):
    (batch_size, world_size), split = sizes, Pack(data).split("train")
    config = AugmentConfig(rotate=20, zoom=0.1, shift=0.1, colour=0.3, mixup=0.5, cutmix=1)

    def seen(rank, ranks):
        order, count = SampleOrder(split.labels, batch_size, 0, False), batch_size // ranks
        loader = TrainingLoader(split, order, {"all": 17}, torch.device("cpu"), rank=rank, world_size=ranks)
        batch = augmented(loader.read(step), 32, config).rows(
            rank * count - whole_pairs(rank, count).start, count
        )
        return torch.cat([batch.images.flatten(1), batch.targets["classes"]], 1)

    together = torch.cat([seen(rank, world_size) for rank in range(world_size)])
    torch.testing.assert_close(together, seen(0, 1), rtol=0, atol=1e-5)


def test_each_augmentation_does_what_it_says():
    torch.manual_seed(0)
    pixels, draws = torch.randint(256, (200, 48, 48, 1), dtype=torch.uint8), torch.rand(200, 10)

    def augment(pixels, draws, size, config):
        return augmented(Batch(pixels, {}, {}, draws), size, config).images

    plain = prepare(pixels, 96)
    still = augment(pixels, draws, 96, AugmentConfig(flip=False, rotate=1e-9, erase=0))
    torch.testing.assert_close(still, plain, rtol=0, atol=1e-4)
    mirrored = torch.where(draws[:, 0, None, None, None] < 0.5, plain.flip(3), plain)
    torch.testing.assert_close(augment(pixels, draws, 96, AugmentConfig(erase=0)), mirrored)
    erased = (augment(pixels, draws, 96, AugmentConfig(flip=False)) != plain).float().mean((1, 2, 3))
    assert 80 < (erased > 0).sum() < 120 and erased[erased > 0].min() > 0.017 and erased.max() < 0.11
    quarter = augment(pixels, torch.ones_like(draws), 96, AugmentConfig(flip=False, rotate=90, erase=0))
    torch.testing.assert_close(quarter, plain.rot90(1, (2, 3)), rtol=0, atol=1e-3)

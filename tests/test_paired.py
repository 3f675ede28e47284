"""The test of a difference, against scipy and against simulated runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hla_vit.comparison.paired import holm, paired_test

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.integers(2, 300))
def test_two_single_runs_get_mcnemars_exact_test(seed, images):
    first, second = (np.random.default_rng(seed).random((2, 1, images)) < [[[0.8]], [[0.7]]]).astype(float)
    wins, losses = int((first > second).sum()), int((first < second).sum())
    expected = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
    assert paired_test(first, second).p_value == pytest.approx(expected)


@given(seeds, st.integers(3, 300))
def test_without_variation_among_seeds_it_is_the_paired_t_test(seed, images):
    first, second = np.random.default_rng(seed).random((2, images))
    ours, theirs = (
        paired_test(np.tile(first, (3, 1)), np.tile(second, (2, 1))),
        stats.ttest_rel(first, second),
    )
    assert (ours.p_value, ours.low, ours.high) == pytest.approx(
        (theirs.pvalue, *theirs.confidence_interval())
    )


@given(seeds, st.integers(2, 6), st.integers(2, 6))
def test_without_variation_among_images_it_is_welchs_test(seed, first_seeds, second_seeds):
    random = np.random.default_rng(seed)
    first, second, images = random.random(first_seeds), random.random(second_seeds), random.random(20)
    ours = paired_test(first[:, None] + images, second[:, None] + images)
    assert ours.p_value == pytest.approx(stats.ttest_ind(first, second, equal_var=False).pvalue)


@given(seeds, st.integers(2, 10))
def test_folds_get_the_corrected_t_test(seed, folds):
    first, second = np.random.default_rng(seed).random((2, 1, folds))
    t = stats.ttest_rel(first[0], second[0]).statistic / np.sqrt(1 + folds / (folds - 1))
    assert paired_test(first, second, folds=True).p_value == pytest.approx(2 * stats.t.sf(abs(t), folds - 1))


def test_holms_adjustment():
    assert holm([0.04, 0.01, 0.03], 3) == pytest.approx([0.06, 0.03, 0.06])
    assert holm([0.01, 0.4], 6) == pytest.approx([0.06, 1])


def share_called_real(seed_spread, taste, gain, rows=2, trials=400, images=300):
    """`taste` is how far recipes that are equally good differ in which images they find hard."""
    random, found = np.random.default_rng(0), 0
    for _ in range(trials):
        skill = random.normal(1, 1.5, images) + random.normal(0, taste, (rows, 1, images))
        skill = skill + random.normal(0, seed_spread, (rows, 3, 1))
        skill[0] += gain
        correct = (skill + random.normal(0, 0.5, skill.shape) > 0).astype(float)
        p_values = [paired_test(correct[a], correct[b]).p_value for a in range(rows) for b in range(a)]
        found += min(holm(p_values, len(p_values))) < 0.05
    return found / trials


@pytest.mark.parametrize(("seed_spread", "taste"), [(0, 0), (0.1, 0), (0.5, 0), (0, 1), (0.2, 1)])
@pytest.mark.parametrize("rows", [2, 5])
def test_equal_recipes_are_seldom_called_different(seed_spread, taste, rows):
    assert share_called_real(seed_spread, taste, 0, rows) <= 0.07  # 5%, and two standard errors.


def test_a_better_recipe_is_found():
    assert share_called_real(0.05, 0.3, gain=0.6) > 0.9

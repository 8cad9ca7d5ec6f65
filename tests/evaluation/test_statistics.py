import math
import random
from dataclasses import replace
from itertools import combinations

import pytest
from scipy import stats

from teamtape.evaluation.statistics import coin_tails, estimate, holm, paired_difference, t_critical, t_tails


def test_repeating_the_same_answers_adds_no_certainty():
    once = list(enumerate([1, 0, 0, 1]))
    assert estimate(once).stderr == pytest.approx(math.sqrt(1 / 12))
    assert estimate(once * 10) == estimate(once)
    assert estimate([("a", 1), ("b", 0), ("a", 1)]).mean == 0.5


def test_graded_scores_agree_with_scipys_paired_test():
    first, second = [0.1, 0.5, 0.4, 0.9, 0.3], [0.4, 0.6, 0.3, 1.0, 0.8]
    expected = stats.ttest_rel(second, first)
    change = paired_difference(enumerate(first), reversed(list(enumerate([*second, 0.5]))))
    assert (change.p_value, change.low, change.high) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    assert (change.wins, change.losses, change.unpaired) == (4, 1, 1)


@pytest.mark.parametrize("freedom", [1, 2, 3, 10, 59, 1000, 49_999, 5_000_000])
def test_students_t_agrees_with_scipy(freedom):
    for t in (0, 1e-6, 0.3, -1, 1.7, 1.96, 2.5, 6, 30, 1e6, 1e200):
        assert t_tails(t, freedom) == pytest.approx(2 * stats.t.sf(abs(t), freedom), rel=1e-7, abs=1e-190)
    assert t_critical(0.05, freedom) == pytest.approx(stats.t.isf(0.025, freedom), rel=1e-7)


def test_the_sign_test_agrees_with_scipy():
    small = [(wins, losses) for wins in range(12) for losses in range(12) if wins or losses]
    for wins, losses in [*small, (0, 900), (480, 520), (24_700, 25_300), (500_000, 500_002), (10, 1_000_000)]:
        expected = stats.binomtest(wins, wins + losses).pvalue
        assert coin_tails(wins, losses) == pytest.approx(expected, rel=1e-7, abs=1e-300)
    assert coin_tails(0, 0) == 1


@pytest.mark.parametrize("repeats", [1, 4])
def test_for_equal_teams_the_interval_covers_zero_95_times_in_100(repeats):
    chance = random.Random(repeats)

    def team():
        # Each team has its own strong and weak items, so treating repeats as independent would cover too seldom.
        skills = [chance.choice((0.1, 0.9)) for _ in range(60)]
        return [(item, chance.random() < skill) for item, skill in enumerate(skills) for _ in range(repeats)]

    changes = [paired_difference(team(), team()) for _ in range(1000)]
    assert 930 <= sum(change.low <= 0 <= change.high for change in changes) <= 970
    assert sum(change.significant for change in changes) <= 70


def test_the_sentence_says_whether_the_data_can_tell():
    def sentence(wins):
        better = [item < wins for item in range(20)]
        return paired_difference(enumerate([False] * 20), enumerate(better)).sentence("base", "terse")

    assert sentence(5).startswith("The data cannot tell terse from base")
    assert sentence(6).startswith("Scores are higher for terse than for base, by 0.3")


def test_too_little_data_claims_no_certainty():
    same = paired_difference(enumerate([1, 0, 1]), enumerate([1, 0, 1]))
    assert same.p_value == 1
    assert same.low < -0.5 < 0.5 < same.high
    assert paired_difference(enumerate([0.1, 0.2]), enumerate([0.2, 0.3])).p_value == 0.5
    assert not paired_difference([("a", 0.2)], [("a", 0.9)]).significant
    assert math.isnan(estimate([("a", 1)]).stderr)
    with pytest.raises(ValueError, match="no scored item in common"):
        paired_difference([("a", 1)], [("b", 1)])


def test_holm_agrees_with_closed_testing_by_bonferroni():
    """By definition, a hypothesis falls at the highest Bonferroni p-value of any set that holds it."""
    chance, some = random.Random(0), paired_difference([("a", 0)], [("a", 1)])
    for count in [*range(7)] * 5:
        raw = [chance.choice([0.01, 1.0, chance.random() ** 4]) for _ in range(count)]
        sets = [each for size in range(1, count + 1) for each in combinations(range(count), size)]
        expected = [
            min(1, max(len(each) * min(raw[at] for at in each) for each in sets if place in each))
            for place in range(count)
        ]
        found = holm([replace(some, p_value=p) for p in raw])
        assert [each.adjusted_p_value for each in found] == pytest.approx(expected)
        assert [(each.p_value, each.significant) for each in found] == [
            (p, adjusted < 0.05) for p, adjusted in zip(raw, expected, strict=True)
        ]


def test_of_eight_equal_variants_one_is_called_different_5_times_in_100_at_most():
    chance, trials, alone, together = random.Random(0), 400, 0, 0
    for _ in range(trials):
        base, *variants = ([(item, chance.random()) for item in range(20)] for _ in range(9))
        changes = [paired_difference(base, variant) for variant in variants]
        alone += any(change.significant for change in changes)
        together += any(change.significant for change in holm(changes))
    assert together <= 0.05 * trials < 0.2 * trials < alone

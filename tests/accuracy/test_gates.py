"""The statistics, on results made for the purpose."""

import math

import pytest

from orchestrator import UsageError
from orchestrator.accuracy.gates import Gates, paired_p_value
from orchestrator.accuracy.results import Result


def results(correct, count=100, **figures):
    figures = {"tokens": 100, "rounding_flips": 1, "rounding_divergence": 0.1} | figures
    return [Result(path="", item=item, text="", answer="", correct=item in correct, **figures) for item in range(count)]


def failed(gates, own, baseline=None, reference=None):
    return [check.name for check in gates.check(own, baseline or own, reference) if check.failed]


@pytest.mark.parametrize(("reference", "threshold"), [(93.75, 90.547), (92.0, 88.797)])
def test_the_threshold_for_all_of_gsm8k(reference, threshold):
    assert round(Gates(alpha=0.05, sigma=50).threshold(reference, 1319), 3) == threshold
    assert round(Gates().detectable_drop(1319), 3) == 4.841


@pytest.mark.parametrize(("correct", "expected"), [(1195, []), (1194, ["reference"])])
def test_one_item_below_the_threshold_fails(correct, expected):
    assert failed(Gates(), results(range(correct), 1319), reference=93.75) == expected


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (5, 0), (0, 5), (30, 12), (700, 650)])
def test_the_p_value_is_the_binomial_tail(lost, gained):
    ways = sum(math.comb(lost + gained, count) for count in range(gained + 1))
    assert paired_p_value(lost, gained) == pytest.approx(ways / 2 ** (lost + gained))


def test_the_paired_test_sees_a_one_sided_loss_that_the_reference_misses():
    baseline = results(range(80))
    assert failed(Gates(), results(range(75)), baseline, reference=80) == ["accuracy"]
    assert failed(Gates(paths=2), results(range(75)), baseline) == []
    assert failed(Gates(), results(range(15, 90)), baseline) == []
    assert failed(Gates(), results(range(100)), baseline) == []


def test_the_minimum_may_be_met_exactly():
    assert failed(Gates(min_accuracy=0.8), results(range(160), 200)) == []
    assert failed(Gates(min_accuracy=0.8), results(range(159), 200)) == ["minimum"]


def test_the_limits_follow_the_rounding():
    assert failed(Gates(), results([], flips=2, divergence=0.39)) == []
    assert failed(Gates(), results([], flips=3, divergence=0.41)) == ["top token", "divergence"]
    assert failed(Gates(), results([], divergence=1e-6, rounding_divergence=1e-9)) == ["divergence"]


@pytest.mark.parametrize("given", [{"alpha": 0}, {"beta": 0.8}, {"sigma": math.nan}, {"min_accuracy": 80}], ids=str)
def test_settings_without_meaning_are_refused(given):
    with pytest.raises(UsageError, match=next(iter(given)).replace("_", "-")):
        Gates(**given)

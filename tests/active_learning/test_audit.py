from functools import cache

import numpy as np
import pytest
from scipy.stats import beta

from leaqi_torch.active_learning.apple_tasting import Taster
from leaqi_torch.active_learning.audit import MIN_TASTE_COUNT, audit_labels, estimate_errors
from leaqi_torch.training.label_buffer import LabelBuffer, Origin

RUNS = 300

# The chance of a wrong label, by how much of the run has passed.
ERRORS = {
    "very rare": lambda x: 0.002 + 0 * x,
    "rare": lambda x: 0.02 + 0 * x,
    "common": lambda x: 0.2 + 0 * x,
    "rising": lambda x: 0.15 * x,
    "falling": lambda x: 0.15 * (1 - x),
    "early burst": lambda x: np.where(x < 0.1, 0.3, 0.005),
    "late burst": lambda x: np.where(x > 0.8, 0.3, 0.005),
}


def pool_rounds(words):
    """Rounds that grow by a fifth, of which a tenth may be tasted."""
    rounds, so_far = [], 0
    while so_far < words:
        size = min(400, max(6, so_far // 5))
        rounds.append((size, max(1, size // 10)))
        so_far += size
    return rounds


# For each round, the predicted agreements and the most that may be tasted.
SCHEDULES = {
    "short stream": [(25, None)] * 12,
    "long stream": [(250, None)] * 30,
    "short pool": pool_rounds(250),
    "long pool": pool_rounds(3000),
}


def simulate(rounds, error_rate, seed):
    """Which agreements are wrong, which were tasted, and the chance that each had."""
    random = np.random.default_rng(seed)
    taster, n = Taster(1, "stap", random), sum(size for size, _ in rounds)
    wrong = random.random(n) < error_rate(np.linspace(0, 1, n))
    tasted, probabilities, first = np.zeros(n, dtype=bool), np.zeros(n), 0
    for size, at_most in rounds:
        rows, tags = slice(first, first + size), np.zeros(size, dtype=np.int64)
        tasted[rows], probabilities[rows] = taster.draw(tags, at_most)
        taster.count_answers(tags[tasted[rows]], wrong[rows][tasted[rows]])
        first += size
    return wrong, tasted, probabilities


def binomial_width(wrong, size):
    """Of Clopper and Pearson's 95% interval."""
    low = np.nan_to_num(beta.ppf(0.025, wrong, size - wrong + 1), nan=0)
    return np.nan_to_num(beta.ppf(0.975, wrong + 1, size - wrong), nan=1) - low


@cache
def measure(schedule, errors):
    rows = []
    for seed in range(RUNS):
        wrong, tasted, probabilities = simulate(SCHEDULES[schedule], ERRORS[errors], seed)
        trusted = int((~tasted).sum())
        if found := estimate_errors(trusted, wrong[tasted], probabilities[tasted]):
            sample = wrong[tasted].sum(), tasted.sum()
            rows.append(
                (wrong[~tasted].sum(), found.wrong, found.low, found.high, trusted, *sample)
            )
    truth, estimate, low, high, trusted, found_wrong, tastes = np.array(rows).T
    return {
        "known": len(rows) / RUNS,
        "coverage": np.mean((low <= truth) & (truth <= high)),
        "width": np.median(high - low) / np.median(trusted * binomial_width(found_wrong, tastes)),
        "bias": np.mean((estimate - truth) / trusted),
    }


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_interval_covers_the_truth_and_is_narrow(schedule, errors):
    measured = measure(schedule, errors)
    print(f"{schedule}, {errors}:", {name: f"{value:.3f}" for name, value in measured.items()})
    assert measured["known"] > 0.95
    assert measured["coverage"] >= 0.9
    assert measured["width"] <= 2
    assert abs(measured["bias"]) < 0.02


def test_a_taste_stands_for_the_labels_that_its_chance_left_untasted():
    probabilities = np.repeat([1, 0.5, 0.2], 10)  # weights of 0, 1 and 4
    wrong = np.isin(np.arange(30), [0, 1, 2, 10, 20])
    assert estimate_errors(50, wrong, probabilities).wrong == pytest.approx(5)


def test_equal_small_chances_give_the_exact_binomial_interval():
    found = estimate_errors(1_000_000, np.arange(100) < 5, np.full(100, 1e-4))
    assert (found.low, found.wrong, found.high) == pytest.approx(
        (16_432, 50_000, 112_835), rel=1e-3
    )


def test_the_interval_reaches_none_and_all():
    none, every = (estimate_errors(90, np.full(10, w), np.full(10, 0.1)) for w in (False, True))
    assert (none.low, none.wrong, none.high) == (0, 0, 31)
    assert (every.low, every.wrong, every.high) == (59, 90, 90)


@pytest.mark.parametrize(
    "probabilities", [[], [0.1] * (MIN_TASTE_COUNT - 1), [1.0] * 50, [0.001] + [0.9] * 50]
)
def test_too_few_telling_tastes_give_no_estimate(probabilities):
    assert (
        estimate_errors(100, np.zeros(len(probabilities), dtype=bool), np.array(probabilities))
        is None
    )


def test_the_audit_pools_the_tags_and_counts_only_tastes():
    heuristic = np.repeat([0, 1, 2], [120, 7, 3])
    labels = LabelBuffer(len(heuristic))
    assert audit_labels(labels, heuristic) == []
    trusted = np.r_[:90, 120:125]
    labels.add(trusted, heuristic[trusted], Origin.HEURISTIC)
    tastes = np.r_[90:97, 125:127]  # too few of either tag alone
    labels.taste_probabilities[tastes] = 0.1
    labels.add(tastes, np.array([1, 2] + [0] * 5 + [1, 0]), Origin.EXPERT)
    labels.add(np.r_[100:120], np.ones(20, dtype=np.int64), Origin.EXPERT)  # doubted, and wrong
    (row,) = audit_labels(labels, heuristic)
    assert (row.trusted, row.tastes, row.estimate.wrong) == (95, 9, pytest.approx(95 / 3))

import numpy as np
import pytest

from leaqi_torch.active_learning.apple_tasting import Taster


def create_taster(rule, seed=0):
    return Taster(3, rule, np.random.default_rng(seed))


def test_chances_follow_the_formula_per_tag():
    stap = create_taster("stap")
    _, probabilities = stap.draw(np.array([0, 0, 1, 0, 0, 1, 0]))
    assert probabilities == pytest.approx([1, 1, 1, 2**-0.5, 3**-0.5, 1, 0.5])
    stap.count_answers(np.array([0, 0, 1]), np.array([True, True, False]))
    assert stap.draw(np.array([0, 1, 2]))[1] == pytest.approx([(3 / 5) ** 0.5, 2**-0.5, 1])


def test_a_faultless_heuristic_is_tasted_twice_the_root_of_t_times():
    counts = [
        create_taster("stap", s).draw(np.zeros(10_000, dtype=int))[0].sum() for s in range(30)
    ]
    assert np.mean(counts) == pytest.approx(200, rel=0.04)


def test_capped_tasting_keeps_the_cap_and_its_logged_chances():
    draws = [
        create_taster("stap", s).draw(np.zeros(20, dtype=int), max_count=3) for s in range(2000)
    ]
    tasted = np.array([mask for mask, _ in draws])
    assert tasted.sum(1).max() == 3
    assert tasted.mean(0) == pytest.approx(draws[0][1], abs=0.035)


def test_skewed_tasting_equals_drawing_from_the_beta_distribution():
    skewed = create_taster("skewed")
    skewed.count_answers(np.repeat([0, 1], [75, 25]), np.arange(100) < 2)
    r = np.random.default_rng(0).beta(1 - 0.75, 1, 200_000)
    expected = (r <= (3 / 75) ** 0.5).mean()
    assert skewed.draw(np.array([0, 2]))[1] == pytest.approx([expected, 1], abs=0.005)
    only = create_taster("skewed")
    only.count_answers(np.zeros(100, dtype=int), np.zeros(100, dtype=bool))
    assert only.draw(np.array([0]))[1] == pytest.approx([0.1])


def test_no_tasting_never_tastes():
    assert not create_taster("none").draw(np.arange(3))[0].any()

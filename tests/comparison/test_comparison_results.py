import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from leaqi_torch import Comparison, LeaqiError
from leaqi_torch.active_learning.audit import Audit, Estimate
from leaqi_torch.comparison.report import render_svg
from leaqi_torch.comparison.running import METHODS
from leaqi_torch.comparison.trials import Trial, compute_curve, interpolate_queries
from leaqi_torch.evaluation.scores import Counts
from leaqi_torch.metrics import Point


def trial(method, seed, scores, budget=1000, labels=("PER",), **settings):
    choices = METHODS[method].choices if method in METHODS else {}
    curve = [
        Point(expert_queries=n, score=s, heuristic_labels=9, sentences_shown=n // 2, words_seen=999)
        for n, s in scores.items()
    ]
    return Trial(
        method=method,
        seed=seed,
        settings={"budget": budget, "seed": seed, **choices, **settings},
        curve=curve,
        labels={label: Counts(3, 4, 6) for label in labels},
        audit=[Audit(labels[0], 90, 10, Estimate(4.5, 1, 20)), Audit("O", 5, 1, None)],
        wrong_labels={labels[0]: 6},
    )


def comparison(*trials, budgets=(10, 1000)):
    return Comparison(
        about="<b>data</b>", fingerprint="0", metric="f1", budgets=[*budgets], trials=[*trials]
    )


LEAQI = [trial("leaqi", 0, {10: 0.4, 1000: 0.9}), trial("leaqi", 1, {10: 0.6, 1000: 0.9})]
ACTIVE = trial("active", 0, {10: 0.2, 1000: 0.8})


def rows(table):
    return [" ".join(line.split()) for line in str(table).splitlines()]


def test_the_tables_give_means_spreads_and_savings():
    assert rows(comparison(*LEAQI, ACTIVE))[-8:] == [
        "F1 by expert queries (mean ± standard deviation)",
        "method seeds 10 1,000",
        "leaqi 2 50.0 ±14.1 90.0 ±0.0",
        "active 1 20.0 80.0",
        "",
        "Queries needed for the score that leaqi has at each budget",
        "method 10 1,000",
        "active 100 (10.0x) >1,000 (>1.0x)",
    ]
    assert rows(comparison(ACTIVE).audit())[2:] == ["active 0 PER 90 10 about 4 (1 to 20) 6"]


def test_the_result_is_stated_against_the_baseline_with_the_same_heuristic():
    fair = [trial("active+heuristic", s, {10: 0.5, 1000: 0.89 + 0.04 * s}) for s in (0, 1)]
    result = comparison(*LEAQI, ACTIVE, replace(ACTIVE, seed=1), *fair)
    assert result.headline() == (
        "With a budget of 1,000 queries, leaqi has 90.0 F1: 1.0 behind active+heuristic (within "
        "the spread over seeds), and 10.0 ahead of active, which has no heuristic."
    )
    assert " ".join(rows(result)).startswith(result.headline())
    assert [row.split()[0] for row in rows(result)[-2:]] == ["active+heuristic", "active"]


def test_the_result_says_what_it_cannot_show():
    assert (
        comparison(*LEAQI, ACTIVE)
        .headline()
        .endswith("run active+heuristic too. One seed cannot tell a difference from chance.")
    )
    dagger = trial("dagger", 0, {10: 0.1, 1000: 0.8})
    assert (
        comparison(ACTIVE, dagger, budgets=[])
        .headline()
        .startswith("At the end of the runs, active has 80.0 F1: level with dagger. One seed")
    )


def test_the_report_explains_methods_and_bands_and_has_no_empty_parts():
    own = trial("mine", 0, {10: 0.2, 1000: 0.8}, strategy="active", schedule="stream")
    pool, stream = (comparison(*LEAQI, other)._repr_html_() for other in (ACTIVE, own))
    assert "one standard deviation either side" in pool
    assert "mine</dt><dd>Asks about uncertain words. It has no heuristic. Settings: sch" in stream
    assert ("words seen" in pool, "words seen" in stream) == (False, True)


@pytest.mark.parametrize(
    ("scores", "target", "queries", "bound"),
    [
        ({10: 0.2, 1000: 0.8}, 0.65, 10**2.5, ""),
        ({10: 0.2, 1000: 0.8}, 0.1, 10, "≤"),
        ({0: 0.0, 50: 0.8}, 0.4, 50, "≤"),
        ({0: 0.5, 50: 0.8}, 0.4, 0, ""),
        ({10: 0.2, 1000: 0.8}, 0.81, 1000, ">"),
        ({10: 0.2, 40: 0.6, 80: 0.3, 160: 0.9}, 0.4, 20, ""),
    ],
)
def test_queries_needed_interpolates_in_the_log(scores, target, queries, bound):
    needed = interpolate_queries(compute_curve([trial("active", 0, scores)]), target)
    assert needed == (pytest.approx(queries), bound)


def test_a_run_keeps_its_score_only_if_it_had_no_more_to_ask():
    finished = [trial("a", seed, {10: 0.2, 300 + 100 * seed: 0.7}, budget=None) for seed in (0, 1)]
    stopped = trial("b", 0, {10: 0.2, 300: 0.7}, budget=300)
    assert rows(comparison(*finished, stopped))[-3:] == [
        "method seeds 10 1,000 at the end queries",
        "a 2 20.0 ±0.0 70.0 ±0.0 70.0 ±0.0 350",
        "b 1 20.0 - 70.0 300",
    ]


def test_saved_results_load_unchanged_and_are_not_overwritten_unasked(tmp_path):
    first, second = comparison(*LEAQI), comparison(ACTIVE)
    first.save(tmp_path)
    with pytest.raises(LeaqiError, match="--overwrite"):
        second.save(tmp_path)
    assert Comparison.load(tmp_path) == first
    second.save(tmp_path, overwrite=True)
    assert Comparison.load(tmp_path / "comparison.json") == second


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not a saved comparison"),
        ("[]", "not a saved comparison"),
        (json.dumps({"version": 1, "score": 0.5}), "not a saved comparison"),
        (json.dumps({"version": 2}), "has format 2"),
    ],
)
def test_other_files_do_not_load(tmp_path, text, message):
    (tmp_path / "comparison.json").write_text(text)
    with pytest.raises(LeaqiError, match=message):
        Comparison.load(tmp_path)


def test_merging_joins_seeds_methods_and_budgets():
    first = comparison(LEAQI[0], budgets=[10])
    assert first.merge(comparison(LEAQI[1]), comparison(ACTIVE)) == comparison(*LEAQI, ACTIVE)
    with pytest.raises(LeaqiError, match="same seed"):
        first.merge(first)
    with pytest.raises(LeaqiError, match="different settings"):
        first.merge(comparison(trial("leaqi", 1, {10: 0.5}, budget=10)))
    with pytest.raises(LeaqiError, match="differ in their data"):
        first.merge(replace(comparison(ACTIVE), fingerprint="1"))


def test_names_stay_plain_text_in_the_csv_and_the_report(tmp_path):
    labels = ("<script>", "=1+1", "@A", "-LRB-", r"$\nope$", "人名")
    result = comparison(trial(r"+_$\x$ & <i>", 0, {10: 0.2, 1000: 0.8}, labels=labels))
    result.save(tmp_path)
    with (tmp_path / "comparison.csv").open(encoding="utf-8", newline="") as file:
        saved = list(csv.DictReader(file))
    assert {row["method"] for row in saved} == {r"'+_$\x$ & <i>"}
    assert [(row["label"], row["score"]) for row in saved] == [
        ("", "0.2"),
        ("", "0.8"),
        *((name, "0.6") for name in ("<script>", "'=1+1", "'@A", "'-LRB-", r"$\nope$", "人名")),
    ]
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<svg") == 3
    assert "<td>&lt;script&gt;</td>" in page
    assert not any(text in page for text in ("<script", "<i>", "<b>", "src=", 'href="http'))
    drawn = set(ElementTree.fromstring(render_svg(result.figures()["F1 by label"])).itertext())
    assert drawn >= {*labels, r"+_$\x$ & <i>"}


def test_the_curve_is_on_a_log_scale_with_a_band_and_free_methods_are_levels():
    free = trial("heuristic", 0, {0: 0.3})
    (axes,) = comparison(*LEAQI, free).figures()["F1 against queries"].axes
    assert axes.get_xscale() == "log"
    assert axes.lines[0].get_xydata().tolist() == [[10, 50], [1000, 90]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(35.86, abs=0.01)
    assert list(axes.lines[1].get_ydata()) == [30, 30]


def test_a_report_needs_neither_queries_nor_labels():
    bare = replace(trial("heuristic", 0, {0: 0.0}), labels={})
    page = comparison(bare, budgets=[0])._repr_html_()
    assert "heuristic has 0.0 F1." in page
    assert not any(text in page for text in ("<svg", "audit"))

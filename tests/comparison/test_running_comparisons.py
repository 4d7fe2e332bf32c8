import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from leaqi_torch import Comparison, LeaqiError, Method, compare, train
from leaqi_torch.cli import main
from leaqi_torch.comparison.running import METHODS

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture(scope="module")
def given(example_corpus, gazetteer, encoder):
    return {
        "data": example_corpus.select(range(30)),
        "test": example_corpus.select(range(30, 60)),
        "heuristics": [gazetteer],
        "encoder": encoder,
    }


def test_a_trial_is_the_run_that_train_makes(given):
    options = {"budget": 24, "eval_at": [12], **given}
    result = compare(methods=["leaqi"], seeds=2, seed=4, **options)
    assert ([trial.seed for trial in result.trials], result.budgets) == ([4, 5], [12, 24])
    metrics = train(seed=5, **options).metrics
    assert result.trials[1].curve == metrics.curve
    assert result.trials[1].labels == metrics.scores["test"].labels
    mean = (result.trials[0].curve[-1].score + metrics.score) / 2
    assert result.at("leaqi", 24).score == pytest.approx(mean)


def test_every_named_method_runs(given):
    result = compare(methods=list(METHODS), seeds=1, eval_at=[8], **given)
    queries = {trial.method: trial.curve[-1].expert_queries for trial in result.trials}
    corpus = given["data"]
    assert queries == dict.fromkeys(METHODS, 8) | {"heuristic": 0, "every-label": len(corpus)}
    assert result.at("leaqi-grouped", 8).sentences_shown < result.at("leaqi", 8).sentences_shown


def test_the_real_number_of_wrong_labels_stands_beside_the_audit(given):
    methods = {
        "rules": Method({"strategy": "heuristic"}),
        "chance": Method({"strategy": "heuristic"}, random_heuristic=True),
    }
    rules, chance = compare(methods=methods, seeds=1, **given).trials
    words = len(given["data"])
    assert sum(row.trusted for row in rules.audit) == words
    assert 0 < sum(rules.wrong_labels.values()) < 0.2 * words
    assert sum(chance.wrong_labels.values()) == pytest.approx(6 / 7 * words, rel=0.05)


def test_comparisons_merge_only_on_the_same_problem(given):
    def run(method, **changes):
        return compare(methods=method, seeds=1, budget=6, **given | changes)

    active = run("active")
    assert list(active.merge(run("dagger")).methods) == ["active", "dagger"]
    with pytest.raises(LeaqiError, match="differ"):
        active.merge(run("dagger", test=given["data"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": "leaqi,best"}, "no method 'best'"),
        ({"methods": []}, "at least one method"),
        ({"methods": "heuristic", "heuristics": []}, "needs a heuristic"),
        ({"methods": "sentence", "schedule": "stream"}, "--schedule pool"),
        ({"strategy": "active"}, "as methods"),
        ({"test": None}, "--test or --dev"),
        ({"seeds": 0}, "one seed"),
        ({"budget": -1}, "0 or more"),
    ],
)
def test_mistakes_are_refused_before_the_encoder_loads(given, tmp_path, changes, message):
    with pytest.raises(LeaqiError, match=message):
        compare(**given | changes | {"encoder": tmp_path})


def test_the_command_prints_the_table_and_keeps_earlier_output(example, tiny_encoder, tmp_path):
    data = example / "test.tsv"
    arguments = ["compare", "--train", data, "--test", data, "--encoder", tiny_encoder]
    arguments += ["--seeds", 1, "--budget", 6, "--out", tmp_path]
    first, second = (CliRunner().invoke(main, list(map(str, arguments))) for _ in range(2))
    saved = Comparison.load(tmp_path)
    assert list(saved.methods) == ["leaqi", "active", "dagger"]
    assert (first.exit_code, first.stdout) == (0, f"{saved}\n")
    assert second.exit_code == 1
    assert "--overwrite" in second.stderr


def test_the_papers_experiments_run(given, tiny_encoder, tmp_path, monkeypatch):
    (tmp_path / "conll2003").mkdir()
    corpus = given["data"].select(range(12))
    lines = [
        f"{word} {'O' if tag.endswith('PER') else tag} {tag}\n"
        + "\n" * (at in corpus.sentence_offsets)
        for at, (word, tag) in enumerate(zip(corpus.words, corpus.tags, strict=True), 1)
    ]
    for split in ("train", "test"):
        (tmp_path / "conll2003" / f"{split}.txt").write_text("".join(lines), "utf-8")
    arguments = [tmp_path, "--out", tmp_path / "out", "--tasks", "conll2003", "--seeds", 1]
    monkeypatch.setattr("sys.argv", ["", *map(str, [*arguments, "--encoder", tiny_encoder])])
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.syspath_prepend(SCRIPTS)
    runpy.run_path(SCRIPTS / "reproduce_paper.py", run_name="__main__")
    trials = {trial.method: trial for trial in Comparison.load(tmp_path / "out/conll2003").trials}
    assert len(trials) == 9
    assert trials["dagger+feat"].curve[-1].expert_queries == len(corpus)
    for name, trial in trials.items():
        assert trial.settings["schedule"] == "stream"
        assert trial.settings["heuristic_feature"] == ("all" if "+feat" in name else "none")

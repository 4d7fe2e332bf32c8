"""``leaqi labels``: renaming, merging and dropping."""

import itertools
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from leaqi_torch import Corpus, LeaqiError, Tagger, TagSet, project_labels, train
from leaqi_torch.cli import main
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.experts import AnswerLog
from leaqi_torch.heuristics import (
    FunctionHeuristic,
    Lexicon,
    Regexes,
    SpacyPatterns,
    heuristic_ids,
    relabelled,
)
from leaqi_torch.storage.annotation_store import AnnotationStore

SWAP = {"LOC": "ORG", "ORG": "LOC"}


@pytest.fixture
def directory(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "run")


def answers(directory, **changes):
    return {row.name: row.answers for row in project_labels(directory, **changes)}


def probabilities(tagger, corpus):
    scores = tagger.policy(tagger.words(corpus)).softmax(1).detach()
    return dict(zip(tagger.tagset.tags, scores.T, strict=True))


def test_a_rename_changes_no_prediction(directory, trained, small_corpus, gazetteer):
    before, texts = answers(directory), small_corpus.texts
    result = CliRunner().invoke(main, ["labels", str(directory), "--rename", "LOC=Zone"])
    assert result.stdout.split()[:5] == ["label", "answers", "words", "Zone", str(before["LOC"])]
    expected = [
        [s._replace(label=s.label.replace("LOC", "Zone")) for s in p.spans]
        for p in trained[0].tagger(texts)
    ]
    assert [p.spans for p in Tagger.load(directory, device="cpu")(texts)] == expected
    assert answers(directory / "earlier-1") == before

    options = {"test": small_corpus, "heuristics": [gazetteer]}  # both still say LOC
    resumed = train(small_corpus, out=directory, resume=True, **options)
    assert resumed.tagger.tagset.labels == ("Zone", "ORG", "PER")
    assert resumed.metrics.expert_queries == 60
    assert resumed.metrics.scores["test"].labels["Zone"].f1 > 0.6


def test_a_merge_adds_answers_and_probabilities(directory, trained, small_corpus):
    before = answers(directory)
    assert answers(directory, rename={"PER": "LOC"}) == {
        "LOC": before["LOC"] + before["PER"],
        "ORG": before["ORG"],
    }
    merged = Tagger.load(directory, device="cpu")
    assert merged.heuristics[0].labels == ("LOC", "ORG")
    unhinted = Corpus.from_sentences([["Then", "Zuzu", "Qix", "left"]])
    old, new = probabilities(trained[0].tagger, unhinted), probabilities(merged, unhinted)
    torch.testing.assert_close(new["B-LOC"], old["B-LOC"] + old["B-PER"])
    assert train(small_corpus, out=directory, resume=True).tagger.tagset.labels == ("LOC", "ORG")


def test_a_dropped_labels_answers_stay_and_can_come_back(directory, small_corpus):
    before = answers(directory)
    assert list(answers(directory, drop=["ORG"])) == ["LOC", "PER"]
    found = Tagger.load(directory, device="cpu")(small_corpus.texts)
    assert {span.label for prediction in found for span in prediction.spans} == {"LOC", "PER"}
    assert train(small_corpus, out=directory, resume=True).metrics.expert_queries == 60
    assert answers(directory, rename={"ORG": "ORG"}) == before


def test_a_restored_label_has_its_description(encoder, small_corpus, tmp_path):
    labels = {"LOC": "", "ORG": "A company or a club", "PER": ""}
    train(small_corpus, labels=labels, out=tmp_path, encoder=encoder, budget=5)
    project_labels(tmp_path, drop=["ORG"])
    restored = project_labels(tmp_path, rename={"ORG": "ORG"})
    assert {row.name: row.description for row in restored} == labels


def test_a_dropped_plain_tag_still_counts_against_the_budget(encoder, tmp_path):
    data = Corpus.from_sentences([["dogs", "bark", "often"]] * 3, [["N", "V", "ADV"]] * 3)
    train(data, out=tmp_path, encoder=encoder)
    project_labels(tmp_path, drop=["ADV"])
    assert Tagger.load(tmp_path, device="cpu")("dogs bark").tags == ["N", "V"]
    assert train(data, out=tmp_path, resume=True).metrics.expert_queries == 9


@pytest.mark.parametrize(
    "heuristic",
    [
        Regexes([("a", "A"), ("b", "B")]),
        Lexicon({"a": "B-A", "b": "B-B"}),
        SpacyPatterns([{"label": "A", "pattern": "a"}, {"label": "B", "pattern": "b"}]),
        FunctionHeuristic(lambda words: ["S-A", "B"]),
    ],
)
def test_every_kind_of_heuristic_follows(heuristic):
    changed = relabelled(heuristic, Relabelling({"A": "C", "B": None}), TagSet(("A", "B")))
    assert heuristic_ids(
        [changed], Corpus.from_sentences([["a", "b"]]), TagSet(("C",))
    ).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rename": {"PLACE": "X"}}, "no label PLACE"),
        ({"rename": {"LOC": "O"}}, "is a tag"),
        ({"rename": {"LOC": "ORG"}, "drop": ["ORG"]}, "dropped label"),
        ({"drop": ["LOC", "ORG", "PER"]}, "At least one"),
    ],
)
def test_a_mistake_changes_nothing(directory, changes, message):
    before = {path: path.read_bytes() for path in directory.glob("*.*")}
    with pytest.raises(LeaqiError, match=message):
        project_labels(directory, **changes)
    assert {path: path.read_bytes() for path in directory.glob("*.*")} == before


@pytest.mark.parametrize("kind", [str, Path])
def test_labels_may_be_a_file(kind, small_corpus, encoder, tmp_path):
    (path := tmp_path / "labels.tsv").write_text("PER\tA person\nLOC\nORG\nSHIP\n")
    run = train(small_corpus, labels=kind(path), encoder=encoder, budget=2, strategy="active")
    assert run.tagger.tagset.labels == ("LOC", "ORG", "PER", "SHIP")


def read_answers(directory, corpus, labels):
    with AnswerLog(directory / "answers.sqlite") as log:
        answers = log.answers(corpus, tagset := TagSet(labels))
    return dict(zip(answers.positions.tolist(), tagset.names(answers.tags), strict=True))


@pytest.mark.parametrize("renames", [SWAP, {"LOC": "ORG", "ORG": "Company"}], ids=["swap", "chain"])
@pytest.mark.parametrize("data_kind", ["same", "longer", "renamed"])
def test_answers_stay_consistent_after_names_pass_between_labels(
    directory, example, example_corpus, gazetteer, renames, data_kind
):
    labels = tuple(row.name for row in project_labels(directory, rename=renames))
    data = example_corpus.select(range(120 if data_kind == "same" else 130))
    expected = Relabelling(renames).corpus(data)
    options = {"test": example / "test.tsv", "heuristics": [gazetteer], "budget": 90}
    run = train(expected if data_kind == "renamed" else data, out=directory, resume=True, **options)
    stored = read_answers(directory, data, labels)
    assert stored == {position: expected.tags[position] for position in stored}
    assert (len(stored), run.tagger.tagset.labels) == (90, labels)
    assert run.metrics.scores["test"].labels[renames["LOC"]].f1 > 0.6


class Killed(BaseException):
    pass


def test_a_swap_that_is_killed_and_repeated_applies_once(trained, tmp_path, monkeypatch):
    """Each attempt is stopped at a later one of the calls that write."""
    remaining = 0

    def count_down(function):
        def call(*arguments, **options):
            nonlocal remaining
            if (remaining := remaining - 1) == 0:
                raise Killed
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(os, "replace", count_down(os.replace))
    monkeypatch.setattr(AnnotationStore, "set_setting", count_down(AnnotationStore.set_setting))
    expected = {SWAP.get(name, name): count for name, count in answers(trained[1]).items()}
    for kill_point in itertools.count(1):
        directory, remaining = shutil.copytree(trained[1], tmp_path / str(kill_point)), kill_point
        with suppress(Killed):
            project_labels(directory, rename=SWAP)
            break
        assert answers(directory, rename=SWAP) == expected
        assert Tagger.load(directory).tagset.labels == ("ORG", "LOC", "PER")
    assert kill_point > 6


def test_a_label_list_overrides_an_edited_description_only_if_it_changed(
    small_corpus, encoder, tmp_path
):
    def run_with(description):
        labels = {"LOC": description, "ORG": "", "PER": "A person"}
        train(small_corpus, labels=labels, encoder=encoder, budget=0, out=tmp_path, resume=True)
        return [row.description for row in project_labels(tmp_path)]

    run_with("A place")
    with AnnotationStore(tmp_path / "answers.sqlite") as store:
        store.write_schema(store.read_schema().add_labels({"LOC": "A town", "PER": "A name"}))
    assert run_with("A place") == ["A town", "", "A name"]
    assert run_with("A region") == ["A region", "", "A name"]


def test_a_change_names_the_files_that_are_out_of_date(directory, small_corpus, caplog):
    options = {"out": directory, "resume": True, "test": small_corpus}
    train(small_corpus, label_formats=["jsonl"], **options)
    before = (directory / "labels.jsonl").read_text()
    project_labels(directory, drop=["ORG"])
    metrics = json.loads((directory / "metrics.json").read_text())
    assert "metrics.json, labels.jsonl. To renew" in metrics["outdated"] in caplog.text
    assert (metrics["score"], (directory / "labels.jsonl").read_text()) == (None, before)
    train(small_corpus, **options)
    assert "outdated" not in (directory / "metrics.json").read_text()
    assert "B-ORG" in before and "B-ORG" not in (directory / "labels.jsonl").read_text()

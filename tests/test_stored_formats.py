"""What earlier releases stored must open whole. Never regenerate these fixtures: add new ones."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from leaqi_torch import Comparison, Corpus, ReadOptions, Tagger, project_labels, read_corpus, train
from leaqi_torch.annotate.annotation import open_page
from leaqi_torch.corpus import WordSplitter
from leaqi_torch.experts import AnswerLog, Kind
from leaqi_torch.heuristics import to_json
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.annotation_store import Author
from leaqi_torch.storage.run_directory import ProjectState
from leaqi_torch.training_data import append_stored_records

FIXTURES = Path(__file__).parent / "fixtures"
RUNS = pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("run-v*")))


@pytest.mark.parametrize("name", [*RUNS.args[1], "fast-v2", "project-v2"])
def test_a_checkpoint_predicts_what_it_did(name):
    tagger = Tagger.load(FIXTURES / name, device="cpu", precision="full")
    for expected in json.loads((FIXTURES / name / "expected.json").read_text())["predictions"]:
        prediction = tagger(expected["text"])
        assert (prediction.words, prediction.tags) == (expected["words"], expected["tags"])
        scores = [span["score"] for span in expected["spans"]]
        assert [span.score for span in prediction.spans] == pytest.approx(scores, abs=0.01)


@RUNS
def test_a_log_gives_every_answer_and_resumes(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / name)
    expected = json.loads((run / "expected.json").read_text())["answers"]
    corpus, tagger = read_corpus(run / "train.tsv"), Tagger.load(run, device="cpu")
    with AnswerLog(run / "answers.sqlite") as log:
        answers = log.answers(corpus, tagger.tagset)
    rows = zip(answers.positions, tagger.tagset.names(answers.tags), answers.kinds, strict=True)
    assert list(map(list, rows)) == expected

    class FailingExpert:
        def answer(self, *_):
            pytest.fail("an answered question was asked again")

    options = {
        "heuristics": tagger.heuristics,
        "encoder": tagger.encoder,
        "expert": FailingExpert(),
    }
    resumed = train(corpus.unlabelled(), out=run, resume=True, **options)
    assert resumed.metrics.expert_queries == sum(kind == "asked" for *_, kind in expected)


@pytest.fixture
def encoder_v1():
    return next((FIXTURES / "run-v1").glob("encoder-*"))


@RUNS
def test_a_run_resumes_on_other_text_with_nothing_given_again(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / name)
    before, metrics = Tagger.load(run, device="cpu"), json.loads((run / "metrics.json").read_text())
    new = Corpus.from_sentences([["Oban", "again"]], [["B-LOC", "O"]])
    resumed = train(new, out=run, resume=True, test=run / "train.tsv")
    assert resumed.metrics.expert_queries == metrics["expert_queries"]
    assert resumed.tagger.tagset == before.tagset
    assert list(map(to_json, resumed.tagger.heuristics)) == list(map(to_json, before.heuristics))
    corpus = read_corpus(run / "train.tsv")
    with AnswerLog(run / "answers.sqlite") as log:
        answers = log.answers(corpus, before.tagset)
    told = answers.tags >= 0
    found = before.tagset.ids(resumed.tagger.tag(corpus).corpus.tags)[answers.positions[told]]
    assert (found == answers.tags[told]).mean() > 0.8
    assert json.loads((run / "earlier-1" / "metrics.json").read_text()) == metrics


def test_an_annotation_of_version_1_opens_whole(tmp_path, encoder_v1):
    run = shutil.copytree(FIXTURES / "annotation-v1", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    with AnswerLog(run / "answers.sqlite") as store:
        splitter = WordSplitter.from_json(ProjectState.read(store).splitter)
        corpus = read_corpus(run / "text.txt", ReadOptions(splitter=splitter))
        index = AnnotationIndex(store, corpus, store.read_schema())
    assert [[*answer[:5]] for answer in index.answers.values()] == expected["answers"]
    assert index.schema.descriptions == expected["labels"]
    assert index.check_sentences.tolist() == expected["reserved"]
    assert [[*answer[:2]] for answer in index.trusted.values()] == expected["trusted"]
    with open_page(run / "text.txt", out=run, encoder=encoder_v1) as page:
        assert page.index.labels.answers == index.answers


@pytest.fixture
def project_v2(tmp_path):
    """Its labels were renamed, added and dropped on the page, by two authors who used undo."""
    run = shutil.copytree(FIXTURES / "project-v2", tmp_path / "run")
    return run, json.loads((run / "expected.json").read_text())


def test_a_project_of_version_2_opens_whole(project_v2):
    run, expected = project_v2
    text = read_corpus(run / "train.tsv").unlabelled()
    with AnswerLog(run / "answers.sqlite") as store:
        schema = store.read_schema()
        corpus = append_stored_records(text, store, schema, WordSplitter())
        index = AnnotationIndex(store, corpus, schema)
        replies = [answer.tag for answer in index.decode(store.read_annotations(Kind.REPLY))]
        authors = Author("first annotator", "one"), Author("second annotator", "two")
        assert [list(store.read_undo_stacks(author)) for author in authors] == expected["steps"]
    rows = [[*a[:3], a.author, *a[3:5], a.first_tag] for a in index.answers.values()]
    assert rows == expected["answers"]
    assert (index.query_count, schema.descriptions) == (expected["query_count"], expected["labels"])
    assert schema.tagset.names(index.given_tags[len(text) :]) == expected["given"]
    assert index.check_sentences.tolist() == expected["reserved"]
    assert [[*answer[:2]] for answer in index.trusted.values()] == expected["trusted"]
    assert Counter(replies) == Counter(tag for _, tags in expected["replies"] for tag in tags)
    assert list(map(list, project_labels(run))) == expected["table"]
    assert list(project_labels(run, rename={"ORG": "ORG"})[-1]) == expected["dropped"][0]


def test_a_project_of_version_2_resumes_on_data_with_the_former_names(project_v2):
    run, expected = project_v2
    budget = expected["query_count"] + 3
    resumed = train(run / "train.tsv", out=run, resume=True, budget=budget)
    assert resumed.metrics.expert_queries == budget
    assert resumed.tagger.tagset.labels == tuple(expected["labels"])
    assert resumed.label_files[0] == run / "labels.jsonl"
    tags = read_corpus(run / "labels.jsonl").tags
    assert all(tags[row[0]] == row[1] for row in expected["answers"] if row[1] == "B-Place")


def test_a_comparison_of_version_1_opens():
    comparison = Comparison.load(FIXTURES / "comparison-v1.json")
    assert comparison.at("leaqi", 20).expert_queries == 20
    assert "active" in str(comparison)

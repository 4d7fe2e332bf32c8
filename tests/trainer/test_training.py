import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from leaqi_torch import Corpus, Gazetteer, LeaqiError, Tagger, TagSet, evaluate, read_corpus, train
from leaqi_torch.experts import Answers, CallableExpert, GoldExpert
from leaqi_torch.modeling.encoder import choose_encoder

LABELS = ["LOC", "ORG", "PER"]


class Interrupted(Exception):
    pass


class RecordingExpert(GoldExpert):
    """Answers from gold tags word by word, backwards, and raises after ``max_answer_count``."""

    def __init__(self, corpus, max_answer_count=None):
        self.tags, self.max_answer_count, self.asked = corpus.tags, max_answer_count, []

    def answer(self, corpus, tagset, positions):
        assert corpus.tags is None
        for position in positions.tolist()[::-1]:
            if len(self.asked) == self.max_answer_count:
                raise Interrupted
            self.asked.append(position)
            yield Answers(np.array([position]), tagset.ids([self.tags[position]]))


@pytest.fixture
def run(small_corpus, encoder, gazetteer):
    def run(data=small_corpus, **options):
        return train(data, **{"encoder": encoder, "heuristics": [gazetteer]} | options)

    return run


def same_model(first, second):
    a, b = first.tagger.policy.state_dict(), second.tagger.policy.state_dict()
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize("schedule", ["pool", "stream"])
def test_it_really_learns_on_the_example(run, example, schedule):
    budget = 700 if schedule == "pool" else 4000
    options = {"budget": budget, "eval_at": [0], "schedule": schedule, "heuristics": []}
    before, after = run(example / "train.tsv", test=example / "test.tsv", **options).metrics.curve
    assert before.score < 0.05
    assert after.score > 0.3  # with random weights, the encoder knows little of unseen names


def test_with_no_answers_the_tagger_is_about_as_good_as_its_heuristic(run, example):
    metrics = run(example / "train.tsv", test=example / "test.tsv", budget=0).metrics
    assert metrics.score == pytest.approx(0.68, abs=0.04)  # the gazetteer's own F1


def test_a_good_heuristics_labels_save_answers(run, example_corpus):
    data = replace(example_corpus, heuristic_tags=example_corpus.tags)
    trusting, wary = (run(data, test=data, heuristics=[], budget=60, trust=t) for t in (0.9, 1))
    assert trusting.metrics.score > wary.metrics.score + 0.1


@pytest.mark.parametrize("schedule", ["pool", "stream"])
def test_gold_labels_that_were_not_asked_for_change_nothing(run, small_corpus, schedule):
    options = {"schedule": schedule, "budget": 50, "labels": LABELS}
    witness = RecordingExpert(small_corpus)
    honest = run(expert=witness, dev=small_corpus, **options)
    asked = set(witness.asked)
    tags = [tag if i in asked else "B-ORG" for i, tag in enumerate(small_corpus.tags)]
    corrupted = replace(small_corpus, tags=tags)
    assert same_model(honest, run(corrupted, dev=corrupted, test=corrupted, eval_at=[7], **options))


def test_a_point_of_the_curve_is_the_run_with_that_budget(run, small_corpus):
    curve = run(test=small_corpus, budget=40, eval_at=[17, 40, 99]).metrics.curve
    assert [point.expert_queries for point in curve] == [17, 40]
    assert curve[0] == run(test=small_corpus, budget=17).metrics.curve[-1]


@pytest.mark.parametrize("schedule", ["pool", "stream"])
def test_a_resumed_run_equals_an_uninterrupted_one(run, small_corpus, tmp_path, schedule):
    whole, first, second, third = (RecordingExpert(small_corpus, n) for n in (None, 21, None, None))
    uninterrupted = run(expert=whole, budget=70, schedule=schedule, seed=3)
    with pytest.raises(Interrupted):
        run(expert=first, budget=40, schedule=schedule, seed=3, out=tmp_path)
    assert run(expert=second, out=tmp_path, resume=True).metrics.expert_queries == 40
    assert same_model(uninterrupted, run(expert=third, out=tmp_path, resume=True, budget=70))
    assert sorted(first.asked + second.asked + third.asked) == sorted(whole.asked)


def test_answers_outlive_a_change_of_text_and_seed(run, example_corpus, small_corpus, tmp_path):
    run(expert=RecordingExpert(small_corpus), budget=30, out=tmp_path)
    more = example_corpus.select(range(140, -1, -1))
    later = RecordingExpert(more)
    resumed = run(more, expert=later, budget=40, seed=5, out=tmp_path, resume=True)
    assert (resumed.metrics.expert_queries, len(later.asked)) == (40, 10)


def test_a_run_is_replaced_only_on_request_and_its_answers_are_kept(run, tmp_path):
    run(budget=5, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with pytest.raises(LeaqiError, match="already holds a run"):
        run(budget=9, out=tmp_path)
    with pytest.raises(LeaqiError, match=r"missing\.tsv"):
        run(budget=9, out=tmp_path, overwrite=True, test=tmp_path / "missing.tsv")
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
    run(budget=9, out=tmp_path, overwrite=True)
    assert json.loads((tmp_path / "metrics.json").read_text())["expert_queries"] == 9
    assert (tmp_path / "answers-1.sqlite").read_bytes() == before[tmp_path / "answers.sqlite"]


def test_what_was_left_open_is_decided_aloud(run, small_corpus, caplog):
    caplog.set_level(logging.INFO)
    few = small_corpus.select(range(4))
    assert run(few, heuristics=[]).metrics.expert_queries == len(few)
    assert "using every label" in caplog.text
    assert run(few, heuristics=[], budget=3).metrics.settings["strategy"] == "leaqi"
    assert "the labels' names" in caplog.text
    assert run(few).metrics.settings["budget"] == 1000
    assert "at most 1,000" in caplog.text


def test_the_choose_encoder_suits_the_language(small_corpus):
    german = "Nora fuhr am Montag mit dem Rad in die Stadt und war so früh da"
    assert "roberta" in choose_encoder(small_corpus)
    assert "multilingual" in choose_encoder(Corpus.from_sentences([german.split()] * 10))


def test_every_spelling_of_the_spans_gives_one_model(run, tmp_path):
    words = ["Ana", "Vale", "Tom", "met", "Oban", "Rowing", "Club"]
    spellings = [
        "B-PER I-PER B-PER O B-ORG I-ORG I-ORG",
        "I-PER I-PER B-PER O I-ORG I-ORG I-ORG",
        "B-PER E-PER S-PER O B-ORG I-ORG E-ORG",
        "B-PER L-PER U-PER O B-ORG I-ORG L-ORG",
        "I-PER I-PER I-PER O I-ORG I-ORG I-ORG",
    ]
    runs = []
    for i, tags in enumerate(spellings):
        path = tmp_path / f"{i}.tsv"
        path.write_text("".join(f"{w}\t{t}\n" for w, t in zip(words, tags.split(), strict=True)))
        runs.append(run(path, test=path, heuristics=[]))
    assert [same_model(runs[0], other) for other in runs] == [True] * 4 + [False]
    assert [r.metrics.score for r in runs] == [1] * 5
    assert [len(r.tagger([words])[0].spans) for r in runs] == [3, 3, 3, 3, 2]


def test_a_data_set_with_class_labels_and_its_own_splits(run, small_corpus, tmp_path):
    import datasets

    def split(names):
        bounds = small_corpus.sentence_offsets
        rows = [slice(bounds[i], bounds[i + 1]) for i in range(40)]
        tags = [[names.index(tag) for tag in small_corpus.tags[row]] for row in rows]
        tags[0][0] = -100
        data = {"tokens": [small_corpus.words[row] for row in rows], "ner_tags": tags}
        kind = datasets.List(datasets.ClassLabel(names=names))
        return datasets.Dataset.from_dict(data).cast_column("ner_tags", kind)

    names = list(TagSet(("LOC", "ORG", "PER", "UNUSED")).tags)
    datasets.DatasetDict(train=split(names), test=split(names)).save_to_disk(tmp_path / "set")
    done = run(tmp_path / "set", heuristics=[], out=tmp_path / "run")
    assert done.metrics.expert_queries == small_corpus.sentence_offsets[40] - 1
    assert Tagger.load(tmp_path / "run").tagset.labels == ("LOC", "ORG", "PER", "UNUSED")
    assert evaluate(tmp_path / "run", split(names[::-1])).score == done.metrics.score > 0.9


def test_plain_tags_are_learnt_and_scored_by_accuracy(run, small_corpus):
    tags = [
        "NAME" if w.istitle() else "WORD" if w.isalpha() else "MARK" for w in small_corpus.words
    ]
    data = Corpus.from_sentences([small_corpus.words], [tags])
    metrics = run(data, test=data, heuristics=[], budget=60).metrics
    assert metrics.metric == "accuracy"
    assert metrics.score > 0.9


@pytest.mark.parametrize("schedule", ["pool", "stream"])
def test_no_entity_and_a_silent_heuristic_still_finish(run, small_corpus, caplog, schedule):
    empty = replace(small_corpus, tags=["O"] * len(small_corpus))
    silent = Gazetteer([("zzyzx", "LOC")])
    options = {"heuristics": [silent], "budget": 150, "schedule": schedule}
    assert "no spans" in str(run(empty, test=empty, **options))
    assert "no spans at all" in caplog.text
    assert run(test=small_corpus, **options).metrics.score > 0.3
    assert "Nothing in" in caplog.text


def test_the_heuristic_strategy_takes_its_labels_on_a_budget_of_zero(run, small_corpus):
    data = replace(small_corpus, heuristic_tags=small_corpus.tags)
    end = run(data, heuristics=[], strategy="heuristic", budget=0).metrics.curve[-1]
    assert (end.expert_queries, end.heuristic_labels) == (0, len(data))


def test_a_heuristic_column_is_needed_at_prediction_only_on_request(run, small_corpus, tmp_path):
    data = replace(small_corpus, heuristic_tags=small_corpus.tags)
    assert run(data, heuristics=[], budget=10).tagger("in London").words == ["in", "London"]
    run(data, heuristics=[], budget=10, heuristic_feature="all", out=tmp_path)
    assert evaluate(tmp_path, data).score > 0.95
    with pytest.raises(LeaqiError, match="heuristic column"):
        Tagger.load(tmp_path)("in London")


def test_a_function_teaches_on_unlabelled_text(run, small_corpus, tmp_path):
    def capitals(question):
        return ["CAP" if question.words[i].istitle() else "LOW" for i in question.asked]

    (tmp_path / "raw.txt").write_text("\n".join(small_corpus.texts))
    options = {"labels": TagSet(("CAP", "LOW"), spans=False), "heuristics": [], "budget": 30}
    tagger = run(tmp_path / "raw.txt", expert=CallableExpert(capitals), **options).tagger
    assert tagger("The ferry to London").tags == ["CAP", "LOW", "LOW", "CAP"]
    with pytest.raises(LeaqiError, match="no labels to answer from"):
        run(read_corpus(tmp_path / "raw.txt"), **options)

"""Whole runs: starting, restarting, the check, and what finishing leaves behind."""

import json
import threading

import datasets
import numpy as np
import pytest

from leaqi_torch import Corpus, FeatureCache, Gazetteer, LeaqiError, Tagger, read_corpus, train
from leaqi_torch.annotate.page_expert import PageConfig, PageExpert
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.corpus.excerpts import get_sentence_range
from leaqi_torch.evaluation.scores import score
from leaqi_torch.text_pool import PoolConfig

LABELS = ["LOC", "ORG", "PER"]


def test_a_run_restarts_finishes_and_passes_to_train(
    open_project, small_corpus, complete_gazetteer, tmp_path
):
    text, directory = small_corpus.unlabelled(), tmp_path / "run"
    heuristics = [complete_gazetteer]
    with open_project(text, labels=LABELS, heuristics=heuristics, trust=0.5, answers="span") as tab:
        asked = []
        for _ in range(40):  # one at a time, so that no question depends on the worker's pace
            asked += tab.answer_from_gold(small_corpus, 1)
            before = tab.wait_until_idle()
        reserved, audit = tab.index.check_sentences.tolist(), tab.expert.audit
    assert "without a question" in before["heuristic"]
    assert sum(row.tastes for row in audit) > 0
    assert " to 30 changed" in before["trend"]

    with open_project(text, heuristics=heuristics) as tab:
        after = tab.wait_until_idle()
        assert (after["answerCount"], after["totals"]) == (40, before["totals"])
        assert " to 40 changed" in after["trend"]
        rows = {row.tag: row for row in tab.expert.audit}
        for row in audit:
            assert rows[row.tag].tastes == row.tastes
            assert rows[row.tag].trusted >= row.trusted
        assert tab.index.check_sentences.tolist() == reserved
        asked += tab.answer_from_gold(small_corpus, 10)
        run = tab.finish("columns")
        assert "finished" in tab.post("skip", 409, start=0, isSentence=False)["error"]
    assert len(set(asked)) == 50
    assert len(reserved) == small_corpus.sentence_count // 10
    assert not set(text.find_sentences(np.array(asked)).tolist()) & set(reserved)

    metrics = json.loads((directory / "metrics.json").read_text())
    assert (metrics["expert_queries"], metrics["check"]["score"]) == (50, None)
    assert Tagger.load(directory)(text.texts[0]).tags == run.tagger(text.texts[0]).tags
    labels = datasets.load_from_disk(directory / "labels")
    sources = [source for row in labels["sources"] for source in row]
    tags = read_corpus(directory / "labels").tags
    assert tags == read_corpus(directory / "labels.conll").tags
    assert set(sources) == {"expert", "heuristic", "model"}
    assert sources.count("heuristic") == metrics["heuristic_labels"]
    human = [position for position, source in enumerate(sources) if source == "expert"]
    assert set(asked) < set(human)
    assert [tags[position] for position in asked] == [
        small_corpus.tags[position] for position in asked
    ]

    resumed = train(small_corpus, out=directory, resume=True, budget=80, heuristics=heuristics)
    assert resumed.metrics.expert_queries == 80
    with pytest.raises(LeaqiError, match="--resume"), open_project(text, labels=LABELS):
        pass
    with open_project(text, labels=LABELS, resume=True) as tab:
        assert tab.wait_until_idle()["answerCount"] == 80


def test_the_check_is_apart_from_training_and_scores_the_model(open_project, example_corpus):
    gold = example_corpus.select(range(400))
    with open_project(gold.unlabelled(), labels=LABELS) as tab:
        tab.answer_from_gold(gold, 15)
        tab.wait_until_idle()
        weight = tab.expert.offer.tagger.policy.weight
        tab.mode = "check"
        question = tab.get_question()
        assert (question["kind"], question["spans"], question["likelihoods"]) == ("check", [], [])
        assert "bias" in tab.skip(question, 400)["error"]
        starts = tab.answer_from_gold(gold, 3)
        assert (tab.expert.check.sentences, tab.wait_until_idle()["quality"]) == (3, "")
        starts += tab.answer_from_gold(gold, len(tab.index.check_sentences) - 3)
        status = tab.wait_until_idle()
        assert tab.post("state")["question"] is None
        assert status["answerCount"] == 15
        assert tab.expert.offer.tagger.policy.weight.equal(weight)

        held = gold.select(gold.find_records(np.array(starts)))
        assert len(held) == sum(len(get_sentence_range(gold, start)) for start in starts)
        expected = score(held, tab.expert.offer.tagger.tag(held.unlabelled()))
    check = tab.expert.check
    assert check.spans == expected.overall.gold >= 30
    assert check.low < check.score == pytest.approx(expected.score)
    assert check.score < check.high
    assert status["quality"].startswith("The model gets")


def test_questions_begin_before_the_corpus_is_encoded(open_project, example_corpus, monkeypatch):
    gold, may_encode = example_corpus.select(range(200, 330)), threading.Event()
    encode = PageExpert._encode_corpus
    monkeypatch.setattr(
        PageExpert, "_encode_corpus", lambda *args: may_encode.wait(120) and encode(*args)
    )
    with open_project(gold.unlabelled(), labels=LABELS, config=PageConfig(sample_size=200)) as tab:
        try:
            asked = tab.answer_from_gold(gold, 8)
            assert len(tab.expert.session.excerpt.corpus) < len(gold) / 2
            assert (
                tab.post("finish", format="dataset", finetune=False)["status"]["phase"]
                == "finishing"
            )
        finally:
            may_encode.set()
        run = tab.wait_until(lambda: tab.expert.run)
        assert FeatureCache().contains(tab.expert.session.encoder, gold, context=False)
    assert (run.metrics.expert_queries, run.metrics.words) == (8, len(gold))
    tags = read_corpus(run.label_files[0]).tags
    assert [tags[position] for position in asked] == [gold.tags[position] for position in asked]


def test_answers_and_the_check_survive_more_text(open_project, ferries):
    path, options = ferries
    with open_project(path, **options) as tab:
        question = tab.get_question()
        tab.answer(question, (0, 8, "PER"))
        reserved = tab.index.check_sentences
    path.write_text("A new first line.\n" + path.read_text())
    with open_project(path, **options) as tab:
        earlier = tab.add_positions(tab.take_step("undo")["question"])
        assert earlier["position"] == question["position"] + 5
        assert earlier["text"] == question["text"]
        assert tab.index.check_sentences.tolist() == (reserved + 1).tolist()


def test_labels_that_the_user_brings_cost_nothing(open_project, ferries):
    words = ["Then", "Ada", "Norason", "sailed", "to", "Oban", "again", "."]
    tags = ["O", "B-PER", "I-PER", "O", "O", "B-LOC", "O", None]
    labelled = Corpus.from_sentences([words], [tags])
    with open_project(ferries[0], labelled=labelled, test=labelled) as tab:
        assert [label["name"] for label in tab.wait_until_idle()["labels"]] == ["LOC", "PER"]
        run = tab.finish("jsonl")
    assert (run.metrics.expert_queries, run.metrics.score) == (0, 1)
    assert run.tagger([words])[0].tags[:7] == tags[:7]
    last = json.loads(run.label_files[1].read_text().splitlines()[-1])
    assert last["sources"] == ["expert"] * 7 + ["model"]
    assert [(span["text"], span["score"]) for span in last["spans"]][:2] == [
        ("Ada Norason", 1),
        ("Oban", 1),
    ]


def test_a_finish_that_fails_says_why_and_the_run_continues(open_project, ferries, tmp_path):
    with open_project(ferries[0], **ferries[1]) as tab:
        (tmp_path / "run" / "metrics.json").mkdir()
        tab.post("finish", format="dataset", finetune=False)
        assert "Cannot write" in tab.wait_until(lambda: tab.get_status()["finishError"])
        tab.answer(tab.get_question(), (0, 8, "PER"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no labels. Name them"),
        ({"labels": ["O"]}, "is a tag"),
        ({"labels": ["A"], "trust": 2}, "trust must be"),
        ({"labels": ["A"], "check_sentences": -1}, "0 or more"),
        ({"labels": ["A"], "labelled": Corpus.from_sentences([["a"]], [["B-X"]])}, "do not cover"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(open_project, ferries, options, message):
    with pytest.raises(LeaqiError, match=message), open_project(ferries[0], **options):
        pass
    assert not ferries[0].with_name("run").exists()


def test_finish_labels_all_of_a_large_text(open_project, tmp_path):
    book = " ".join(f"Ship {n} left Oban." for n in range(60))
    texts = [*(f"Boat {n} left Oban today." for n in range(100)), "", book]
    options = {"labels": ["LOC"], "heuristics": [Gazetteer({"Oban": "LOC"})]}
    with open_project(corpus_from_texts(["Earlier text."]), **options) as tab:
        tab.answer_word(None)
    config = PoolConfig(max_unpooled_size=300, min_size=200, size_per_query=0, max_record_size=50)
    with open_project(corpus := corpus_from_texts(texts), pool=config, **options) as tab:
        status = tab.wait_until_idle()
        pool = tab.expert.session.data.pool.find_in_source(tab.index.corpus, corpus)
        assert [corpus.words[i] for i in pool] == tab.index.corpus.words[: len(pool)]
        assert len(tab.index.corpus) < 300
        assert status["activity"].endswith(f" from {len(corpus) + 3} words")
        question = tab.answer_word("LOC")
        run = tab.finish("jsonl")
    rows = [json.loads(line) for line in run.label_files[1].read_text().splitlines()]
    assert [row["text"] for row in rows] == [*texts, "Earlier text."]
    tags, sources = ([value for row in rows for value in row[name]] for name in ("tags", "sources"))
    position = pool[question["position"]]
    assert (tags[position], sources.index("expert"), sources.count("expert")) == (
        "B-LOC",
        position,
        2,
    )
    rest, guessed = np.setdiff1d(range(600), pool), run.tagger.tag(corpus).corpus.tags
    assert [tags[position] for position in rest] == [guessed[position] for position in rest]


def test_finish_with_no_answers_saves_a_tagger(open_project, ferries, tmp_path):
    with open_project(ferries[0], labels=ferries[1]["labels"]) as tab:
        run = tab.finish("jsonl", finetune=True)
        summary = dict(tab.get_status()["summary"])
    assert run.metrics.expert_queries == 0
    assert "Of 240 words, 0 were labelled by you" in summary["Guesses"]
    assert Tagger.load(tmp_path / "run").tagset.labels == ("PER", "LOC")
    rows = [json.loads(line) for line in run.label_files[1].read_text().splitlines()]
    assert {source for row in rows for source in row["sources"]} == {"model"}


def test_a_second_finish_reuses_the_finetuned_tagger(open_project, ferries, tmp_path):
    step_counts = []
    for _ in range(2):
        with open_project(ferries[0], **ferries[1], epoch_count=2) as tab:
            if not step_counts:
                tab.answer(tab.get_question(), (0, 1, None), (1, 3, "PER"), (3, 8, None))
            assert tab.get_status()["shouldFinetune"]
            tab.finish(finetune=True)
            assert "Fine-tuned tagger" in dict(tab.get_status()["summary"])
            step_counts.append(len(tab.expert.step_times))
    assert step_counts[0] > step_counts[1] == 0


def test_a_restart_shows_a_question_before_the_first_fit(open_project, ferries, monkeypatch):
    with open_project(ferries[0], **ferries[1]) as tab:
        answered = tab.answer_word("PER")["position"]
    may_fit, publish = threading.Event(), PageExpert._publish
    monkeypatch.setattr(PageExpert, "_publish", lambda page: may_fit.wait(120) and publish(page))
    with open_project(ferries[0], waits=False) as tab:
        try:
            assert tab.answer_word("LOC")["position"] != answered
            assert not tab.get_status()["hasModel"]
        finally:
            may_fit.set()
        assert tab.wait_until_idle()["answerCount"] == 2

import logging
import shutil
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from leaqi_torch import (
    Corpus,
    FeatureCache,
    LeaqiError,
    Trainer,
    TrainingArguments,
    api,
    read_corpus,
)
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.corpus.excerpts import get_text
from leaqi_torch.experts import CallableExpert, GoldExpert
from leaqi_torch.heuristics import Regexes
from leaqi_torch.text_pool import PoolConfig, split_long_records
from leaqi_torch.zero_shot.prompts import Prompter

POOL = PoolConfig(max_unpooled_size=300, min_size=200, size_per_query=0, max_record_size=50)
train = partial(api.train, pool=POOL)


@contextmanager
def open_session(text, encoder, heuristics=(), labels=None):
    args = TrainingArguments(labels=labels, pool=POOL)
    trainer = Trainer(encoder, args, train_dataset=text, expert=Recorder(), heuristics=heuristics)
    with trainer.open():
        yield trainer.session


def lines(first=0, stop=400):
    return [f"boat {n} left Oban today" for n in range(first, stop)]


class Recorder(CallableExpert):
    def __init__(self):
        super().__init__(self.ask)
        self.asked = []

    def ask(self, question):
        self.asked += [(question.text, index) for index in question.asked]
        return ["B-LOC" if question.words[i] == "Oban" else "O" for i in question.asked]


def test_a_pool_favours_retrieved_records_and_its_check_does_not(encoder, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(
        Prompter, "find_instances", lambda _, nouns, __: [["gout"] * ("diseases" in nouns)]
    )
    rare = ["he took 20 mg", "a disease of kings", "Gout came back"]
    text = corpus_from_texts([*lines(), *rare, *lines(400, 800)])
    with open_session(text, encoder, [Regexes([(r"\d+ mg", "Dose")])], "Disease,Dose") as session:
        corpus, pool = session.corpus, session.data.pool
        assert set(rare) <= set(corpus.texts)
        assert 200 <= len(corpus) < 205
        session.reserve_sentences(99)
        assert (len(session.index.check_sentences), pool.is_random.sum()) == (10, 20)
        assert pool.is_random[session.index.check_sentences].all()
        position = pool.find_in_source(corpus, text)[corpus.words.index("kings")]
        assert text.words[position : position + 2] == ["kings", "Gout"]
    assert "has 4,011 words. Working on a pool of 20" in caplog.text


def test_a_resumed_pool_asks_as_an_uninterrupted_one_and_keeps_answers_in_new_text(
    encoder, tmp_path
):
    def run(text, expert, **options):
        return train(
            corpus_from_texts(text), labels="LOC", expert=expert, encoder=encoder, **options
        )

    uninterrupted, resumed, directory = Recorder(), Recorder(), {"out": tmp_path, "resume": True}
    run(lines(), uninterrupted, budget=24)
    for budget in 8, 24:
        assert run(lines(), resumed, budget=budget, **directory).metrics.words == 200
    assert sorted(resumed.asked) == sorted(uninterrupted.asked)
    later = run([*lines(400, 900), *lines(0, 200)], resumed, budget=30, **directory)
    assert later.metrics.expert_queries == len(set(resumed.asked)) == len(resumed.asked) == 30
    labelled = read_corpus(tmp_path / "labels").texts
    assert {text for text, _ in resumed.asked} <= set(labelled)
    assert len(labelled) == len(set(labelled)) < 100


def test_gold_labels_follow_their_words_into_the_pool(small_corpus, encoder, tmp_path):
    options = {"encoder": encoder, "budget": 20, "test": small_corpus}
    own = train(small_corpus, **options).metrics
    given = train(small_corpus, expert=GoldExpert(small_corpus.tags), **options).metrics
    assert (given.curve, given.answers) == (own.curve, own.answers)
    assert own.words < 250 < len(small_corpus) == train(small_corpus, encoder=encoder).metrics.words


def test_gold_labels_on_a_few_records_can_all_be_asked_for(encoder):
    tags = [[None] * 5] * 397 + [["O", "O", "O", "B-LOC", "O"]] * 3
    corpus = Corpus.from_sentences([line.split() for line in lines()], tags)
    assert train(corpus, encoder=encoder, budget=99).metrics.expert_queries == 15


def test_labels_in_the_text_are_all_in_the_pool(encoder):
    sentences = [line.split() for line in [*lines(), *lines(7, 8)]]
    tags = [[None] * 5] * 400 + [["O", "O", "O", "B-LOC", None]]
    with open_session(text := Corpus.from_sentences(sentences, tags), encoder) as session:
        positions = session.data.pool.find_in_source(session.corpus, text)
        assert positions[session.index.given_tags >= 0].tolist() == [2000, 2001, 2002, 2003]


@pytest.mark.parametrize("raw", [True, False])
def test_long_records_are_cut_between_sentences(raw):
    book = "  ".join(f"Boat {n} left Oban." for n in range(30))
    corpus = corpus_from_texts(["", book, "Short. Too.", f"Again: {book}"])
    corpus = corpus if raw else replace(corpus, raw_texts=None, raw_offsets=None)
    pieces = split_long_records(corpus, 50, {corpus.texts[3]})
    assert np.diff(pieces.record_word_offsets).tolist() == [0, 50, 50, 50, 4, 152]
    assert [get_text(pieces, range(at, at + 1)) for at in range(len(corpus))] == corpus.words


def test_identical_sentences_are_asked_about_once(encoder, tmp_path):
    options = {"labels": "LOC", "expert": Recorder(), "encoder": encoder, "out": tmp_path}
    train(corpus_from_texts(["To Oban. It rained.", "It rained."] * 3), budget=99, **options)
    train(corpus_from_texts(["So. To Oban.", "It rained."]), resume=True, **options)
    assert len(options["expert"].asked) == len(set(options["expert"].asked)) == 8


def test_a_full_disk_is_found_before_any_work(small_corpus, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("LEAQI_CACHE", str(tmp_path / "cache"))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=250_000))
    with pytest.raises(LeaqiError, match=r"GB in .*cache for features.*leaqi cache --clear"):
        train(small_corpus, encoder=encoder)
    with pytest.raises(LeaqiError, match="the disk is full"):
        FeatureCache().get_features(encoder, small_corpus)
    assert FeatureCache().list_entries() == []
    assert train(small_corpus, encoder=encoder, budget=2).metrics.expert_queries == 2

import json
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leaqi_torch.corpus import (
    Corpus,
    Span,
    Tagged,
    TagSet,
    WordSplitter,
    corpus_from_texts,
    read_corpus,
    records_of,
    resplit,
    split_at_spans,
    write_tagged,
)
from leaqi_torch.corpus.excerpts import make_excerpt
from leaqi_torch.corpus.relabelling import Relabelling

DOSE = "Take 250mg at Oban Bay Clinic. Ward Two opens."
DOSE_SPANS = [(5, 8, "AMOUNT"), (8, 10, "UNIT"), (14, 18, "LOC"), (14, 39, "ORG")]


@pytest.fixture
def doses(read):
    spans = [{"start": a, "end": b, "label": name, "text": DOSE[a:b]} for a, b, name in DOSE_SPANS]
    return read("a.jsonl", [{"text": "No dose.", "spans": []}, {"text": DOSE, "spans": spans}])


def test_gold_spans_are_kept_as_written(doses):
    assert doses.gold_spans == [[], [Span(a, b, name, DOSE[a:b]) for a, b, name in DOSE_SPANS]]
    assert TagSet.of(doses).labels == ("AMOUNT", "LOC", "ORG", "UNIT")
    assert doses.select([1]).gold_spans == doses.gold_spans[1:]
    assert doses.unlabelled().gold_spans == [[], []]
    relabelled = Relabelling({"LOC": None, "UNIT": "U"}).corpus(doses)
    assert [span.label for span in relabelled.gold_spans[1]] == ["AMOUNT", "U", "ORG"]


def test_gold_spans_follow_the_tags_that_were_given_or_replaced(doses):
    corpus = Corpus.from_sentences([["to", "New", "Perth"]], [["O", "B-LOC", "I-LOC"]])
    assert corpus.gold_spans == [[Span(3, 12, "LOC", "New Perth")]]
    assert replace(doses, tags=["O"] * len(doses)).gold_spans == [[], []]


def test_gold_spans_decide_neither_words_nor_sentences(doses):
    bare = corpus_from_texts(doses.texts)
    assert doses.words == bare.words
    assert doses.sentence_offsets.tolist() == bare.sentence_offsets.tolist() == [0, 3, 10, 14]
    assert doses.sequence_offsets.tolist() == bare.sequence_offsets.tolist() == [0, 3, 14]
    assert make_excerpt(doses, np.array([1, 2])).corpus.sequence_offsets.tolist() == [0, 11]


def test_given_sentence_ends_are_sequence_ends(read):
    corpus = read("a.conll", "-DOCSTART- O\n\nOban I-LOC\n\nPerth I-LOC\n")
    assert (corpus.record_count, corpus.sequence_offsets.tolist()) == (1, [0, 1, 2])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "a.label-studio.json"])
def test_given_spans_are_written_as_they_are(doses, tmp_path, name):
    tagged = Tagged(doses, TagSet.of(doses), spans=doses.gold_spans)
    write_tagged([tagged], tmp_path / "out" / name)
    assert read_corpus(tmp_path / "out" / name).gold_spans == doses.gold_spans


def test_a_column_file_keeps_a_span_that_crosses_a_sentence_end(doses, tmp_path):
    write_tagged([Tagged(doses, TagSet.of(doses))], tmp_path / "a.conll")
    assert read_corpus(tmp_path / "a.conll").tags == doses.tags


def test_resplit_makes_sub_word_spans_taggable(doses):
    hints = ["B-X" if word == "250mg" else None for word in doses.words]
    splitter = WordSplitter().learn_boundaries(doses.texts, doses.gold_spans)
    finer = resplit(replace(doses, heuristic_tags=hints), splitter)
    assert finer.words[4:6] == ["250", "mg"]
    assert finer.tags[3:7] == ["O", "B-AMOUNT", "B-UNIT", "O"]
    assert finer.heuristic_tags[3:7] == [None, "B-X", "I-X", None]
    assert (finer.texts, finer.gold_spans) == (doses.texts, doses.gold_spans)
    assert WordSplitter.fit(finer) == splitter
    assert resplit(finer, splitter) is finer
    given = Corpus.from_sentences([["250mg"]])
    assert resplit(given, WordSplitter(joiners="-")) is given
    assert resplit(given, splitter).words == ["250", "mg"]


def test_split_at_spans_cuts_only_the_given_offsets():
    corpus = Corpus.from_sentences([["5kg", "5kg"], ["a", "abc"]], [["O", "B-A"], ["O", None]])
    finer = split_at_spans(corpus, [[(4, 5)], [(3, 4), (0, 1)]])
    assert list(finer.sentences()) == [("5kg", "5", "kg"), ("a", "a", "b", "c")]
    assert finer.tags == ["O", "B-A", "I-A", "O", None, None, None]
    assert finer.texts == corpus.texts
    assert records_of(Tagged(finer, TagSet(("A",))))[0].spans == corpus.gold_spans[0]
    assert split_at_spans(corpus, [[(0, 3)], []]) is corpus


@pytest.mark.parametrize(
    ("examples", "text", "expected"),
    [
        (["[250][mg]"], "1/2cup 40ML B12", "1 / 2 cup 40 ML B12"),
        (["[부산]에서"], "서울은 KT와", "서 울 은 KT 와"),
        (["و[بيروت]"], "بدمشق عمان", "ب دمشق عمان"),
        (["[Tartu]sse"], "Pärnusse passes", "Pärnu sse passes"),
        (["[Berlin]s"], "Bonns cats Dublins", "Bonns cats Dublin s"),
        (["[Berlin]s", "[Ulm]s"], "Bonns", "Bonn s"),
        (["[Acme Inc]."], "Vale Ltd. 2.5", "Vale Ltd . 2.5"),
        (["[Ana]Orr"], "BoVale", "Bo Vale"),
        (["[1],[2]"], "7,8 Dr. X", "7 , 8 Dr. X"),
    ],
)
def test_a_learned_cut_generalises(examples, text, expected):
    splitter = WordSplitter()
    for example in examples:
        brackets = [i for i, character in enumerate(example) if character in "[]"]
        offsets = [index - count for count, index in enumerate(brackets)]
        spans = list(zip(offsets[::2], offsets[1::2], strict=True))
        splitter = splitter.learn_boundaries([example.replace("[", "").replace("]", "")], [spans])
    assert corpus_from_texts(text, splitter).words == expected.split()


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text("abN12.,-'^$|\\ 부산وب東\u0301½", min_size=1, max_size=20), st.data())
def test_learning_only_adds_boundaries_and_reaches_every_span(text, data):
    indices = [i for i, character in enumerate(text) if character != " "] or [0]
    pairs = data.draw(st.lists(st.tuples(*[st.sampled_from(indices)] * 2), max_size=3))
    spans = [(min(pair), max(pair) + 1) for pair in pairs if text.strip()]
    before = WordSplitter(joiners="-")
    after = before.learn_boundaries([text], [spans])
    offsets = after.split(text)[1]
    assert {*before.split(text)[1], *(offset for span in spans for offset in span)} <= {*offsets}
    assert after.learn_boundaries([text], [spans]) == after
    assert WordSplitter.from_json(json.loads(json.dumps(after.to_json()))) == after
    words = [unicodedata.normalize("NFC", word) for word in after.split(text)[0]]
    assert corpus_from_texts([text], after).words == words


def test_an_address_may_cross_an_abbreviation_that_ends_a_guessed_sentence(read, list_tag_spans):
    text = "Write to 12 Mill Road Apt. 4 Leeds or EE. UU."
    corpus = read("a.jsonl", [{"text": text, "spans": [[9, 34, "ADDRESS"], [38, 45, "LOC"]]}])
    assert corpus.sentence_count == 3
    assert list_tag_spans(corpus) == [(text[9:34], "ADDRESS"), ("EE. UU.", "LOC")]

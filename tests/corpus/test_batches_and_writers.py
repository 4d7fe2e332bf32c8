import io
import json
import sys
from dataclasses import replace
from itertools import islice

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leaqi_torch.corpus import (
    FORMATS,
    Corpus,
    Prediction,
    ReadOptions,
    Span,
    Tagged,
    TagSet,
    corpus_from_texts,
    read_batches,
    read_corpus,
    records_of,
    write_tagged,
)
from leaqi_torch.corpus.schemes import to_bio
from leaqi_torch.errors import LeaqiError

TAGSET = TagSet(("LOC", "PER"))
NAMES = {"columns": "a.conll.gz", "csv": "a.csv", "parquet": "a.parquet"}


@pytest.fixture
def tagged():
    corpus = corpus_from_texts(["🚲 Nora  Vance left. Oslo!", "", "Hi"])
    tags = ["O", "B-PER", "I-PER", "O", "O", "B-LOC", "O", "O"]
    return Tagged(replace(corpus, tags=tags), TAGSET, np.arange(8, dtype=np.float32) / 10)


@pytest.mark.parametrize(
    "lines",
    [
        ["Paris", "", "Rome", "Oslo"],
        ["Hello world", "Vitamin B", "", "Good night"],
        ["Type O"],
        ["Vitamin B-12", "Highway I-95"],
        ["\tHello", "\tGood night"],
        ["PARIS FRANCE", "ROME ITALY"],
        ["MADE IN ITALY", "LOST IN SPACE"],
        ["Plan B", "Send E-mail", "An I-beam fell down"],
        ["# A heading", "Some text, label and more", "#tag"],
        ["text, label", "Well, that is that.", "No commas here"],
        ["1\tThe first text is here", "2\tThe second text is here"],
        ["[1] A reference", '{"not json'],
        ["a\u2028b\x0cc d"],
        ["A title", "word\tlabel and more prose", "and so on it goes"],
    ],
)
def test_plain_text_is_one_record_a_line(write, lines):
    (batch,) = read_batches(write("a.txt", "\n".join(lines) + "\n"))
    assert batch.texts == lines


def test_column_files_named_txt(write):
    for rows in "Al B-PER\nran O\n\n", "la da0\ngata nc0\nva vm0\n\n" * 5, "Al\nran\n.\n\n" * 5:
        (batch,) = read_batches(write("a.txt", rows))
        assert batch.words == [row.split()[0] for row in rows.split("\n") if row]
        assert (batch.reading.format, batch.tags) == ("columns", None)
    (batch,) = read_batches(write("a.txt", "Al B-PER\n"), ReadOptions(columns="text"))
    assert batch.texts == ["Al B-PER"]


def test_batches_keep_records_whole_and_ignore_labels(write):
    path = write("a.conll", "-DOCSTART-\n\na x 7\nb y 8\n\nc z 9\n\n" * 3)
    assert [(len(b), b.record_count) for b in read_batches(path, words=4)] == [(6, 2), (3, 1)]
    (batch,) = read_batches(write("a.jsonl", [{"text": "a b", "spans": [[0, 99, "X"]]}]))
    assert (batch.words, batch.tags) == (["a", "b"], None)
    corpus = Corpus.from_sentences([["a"], [], ["b", "c"], ["d"], []])
    assert [b.texts for b in read_batches(corpus, words=2)] == [["a", "", "b c"], ["d", ""]]


def test_standard_input_is_streamed(monkeypatch):
    stream = io.BytesIO(b"One more line of text\n" * 200_000)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(stream))
    batches = read_batches("-", words=10)
    assert [batch.record_count for batch in islice(batches, 2)] == [2, 2]
    assert stream.tell() < 10**6


def test_records(tagged):
    first, empty, last = records_of(tagged)
    assert first.spans == [Span(2, 13, "PER", "Nora  Vance", 0.1), Span(20, 24, "LOC", "Oslo", 0.5)]
    assert (empty, last) == (Prediction("", [], [], []), Prediction("Hi", ["Hi"], ["O"], []))
    plain = Tagged(
        Corpus.from_sentences([["a", "cat"]], [["DT", "NN"]]), TagSet(("DT", "NN"), False)
    )
    assert records_of(plain)[0].spans == [Span(0, 1, "DT", "a"), Span(2, 5, "NN", "cat")]


def test_json_lines_on_standard_output(tagged, capsys):
    write_tagged([tagged], None, None)
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert rows[0]["spans"][1] == {
        "start": 20,
        "end": 24,
        "label": "LOC",
        "text": "Oslo",
        "score": 0.5,
    }
    assert rows[1:] == [
        {"text": "", "words": [], "tags": [], "spans": []},
        {"text": "Hi", "words": ["Hi"], "tags": ["O"], "spans": []},
    ]


def test_formats_follow_the_name(tagged, tmp_path):
    def write_and_read(name):
        write_tagged([tagged], tmp_path / name)
        return (tmp_path / name).read_text("utf-8")

    assert write_and_read("a.conll").startswith("-DOCSTART-\tO\n\n🚲\tO\nNora\tB-PER\n")
    assert json.loads(write_and_read("a.doccano.jsonl").split("\n")[0])["label"][0] == [
        3,
        14,
        "PER",
    ]
    assert (
        len({tuple(json.loads(row)) for row in write_and_read("a.doccano.jsonl").splitlines()}) == 1
    )
    assert write_and_read("a.doccano.jsonl").isascii()
    task = json.loads(write_and_read("a.label-studio.json"))[0]
    assert task["predictions"][0]["result"][1]["value"] == {
        "start": 20, "end": 24, "text": "Oslo", "labels": ["LOC"],
    }  # fmt: skip
    with pytest.raises(LeaqiError, match=r"Cannot write \.xlsx"):
        write_and_read("a.xlsx")


def test_dataset_with_sources(tagged, tmp_path):
    sources = ["expert"] * 7 + ["model"]
    for _ in range(2):
        write_tagged([replace(tagged, sources=sources)], tmp_path / "out", "dataset")
    saved = datasets.load_from_disk(tmp_path / "out")
    assert (saved[2]["sources"], saved[0]["tags"][:3]) == (["model"], [0, 3, 4])
    assert read_corpus(tmp_path / "out").sentence_offsets.tolist() == [0, 5, 7, 8]
    with pytest.raises(LeaqiError, match="is not a saved data set"):
        write_tagged([tagged], tmp_path, "dataset", overwrite=True)


@pytest.mark.parametrize("format", FORMATS)
def test_a_failure_leaves_earlier_output(tagged, tmp_path, format):
    def generate_failing_batches():
        yield tagged
        raise LeaqiError("bad row")

    def read_contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    write_tagged([tagged, tagged], tmp_path / "out", format)
    before = read_contents()
    with pytest.raises(LeaqiError, match="bad row"):
        write_tagged(generate_failing_batches(), tmp_path / "out", format)
    assert read_contents() == before


@st.composite
def corpora(draw):
    pieces = ["Al", "bo", "e\u0301", "東", "🚲", ".", '"', "#", "-", "1", " ", " ", "\n", "\r\n"]
    texts = st.lists(st.sampled_from(pieces), max_size=12).map("".join)
    corpus = corpus_from_texts([*draw(st.lists(texts, max_size=3)), "So it goes"])
    tags = draw(st.lists(st.sampled_from(TAGSET.tags), min_size=len(corpus), max_size=len(corpus)))
    return replace(corpus, tags=to_bio(tags, corpus.sequence_offsets).tags)


@pytest.mark.parametrize("format", FORMATS)
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(corpus=corpora())
def test_reading_back_gives_the_same_spans(tmp_path_factory, format, corpus):
    path = tmp_path_factory.mktemp("out") / NAMES.get(format, "a")
    write_tagged([Tagged(corpus, TAGSET)], path, format)
    again = read_corpus(path)
    assert (again.words, again.tags) == (corpus.words, corpus.tags)
    if format != "columns":
        assert again.sentence_offsets.tolist() == corpus.sentence_offsets.tolist()
        assert records_of(Tagged(again, TAGSET)) == records_of(Tagged(corpus, TAGSET))


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.sampled_from("OXY"), st.integers(1, 3)), min_size=1))
def test_every_scheme_encodes_the_same_spans(runs):
    def encode_tags(single, first, last, only_when_needed=False):
        tags, previous = [], "O"
        for label, n in runs:
            parts = [single] if n == 1 else [first, *"I" * (n - 2), last]
            if only_when_needed and label != previous:
                parts[0] = "I"
            tags += ["O" if label == "O" else f"{part}-{label}" for part in parts]
            previous = label
        return tags

    bio = encode_tags(*"BBI")
    for tags in (
        bio,
        encode_tags(*"SBE"),
        encode_tags(*"UBL"),
        encode_tags(*"BBI", only_when_needed=True),
    ):
        assert to_bio(tags, np.array([0, len(tags)])).tags == bio

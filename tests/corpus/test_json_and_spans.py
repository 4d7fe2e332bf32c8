import json
import unicodedata

import pytest

from leaqi_torch.corpus import read_corpus
from leaqi_torch.errors import LeaqiError

TEXT = "Nora Vance left Oslo."
WORDS = ["Nora", "Vance", "left", "Oslo", "."]
TAGS = ["B-PER", "I-PER", "O", "B-LOC", "O"]
TRIPLES = [[0, 10, "PER"], [16, 20, "LOC"]]
SPANS = [{"start": a, "end": b, "label": label} for a, b, label in TRIPLES]
BOUNDS = [{"start": a, "end": b} for a, b in [(0, 4), (5, 10), (11, 15), (16, 20), (20, 21)]]
VALUES = [{"start": a, "end": b, "text": TEXT[a:b], "labels": [label]} for a, b, label in TRIPLES]
RESULT = [{"from_name": "label", "type": "labels", "value": value} for value in VALUES]
BILUO = ["B-PER", "L-PER", "O", "U-LOC", "O"]

RECORDS = {
    "tokens": {"id": 1, "tokens": WORDS, "pos_tags": ["X"] * 5, "ner_tags": TAGS},
    "other case": {"Words": WORDS, "Labels": BILUO},
    "spaced": {"text": " ".join(WORDS), "tags": " ".join(TAGS)},
    "doccano": {"id": 1, "text": TEXT, "label": TRIPLES, "Comments": []},
    "doccano relations": {
        "text": TEXT,
        "entities": [{"start_offset": a, "end_offset": b, "label": x} for a, b, x in TRIPLES],
        "tags": ["news"],
    },
    "prodigy": {
        "text": TEXT,
        "tokens": [b | {"text": word} for b, word in zip(BOUNDS, WORDS, strict=True)],
        "spans": SPANS,
        "answer": "accept",
    },
    "label studio": {
        "data": {"body": TEXT},
        "annotations": [{"result": RESULT}, {"result": [], "was_cancelled": True}],
        "predictions": [{"result": []}],
    },
    "pandas": {"text": TEXT, "spans": [[0.0, 10.0, "PER"], [16.0, 20.0, "LOC"]]},
    "label studio min": {"text": TEXT, "ner": VALUES, "annotator": 1},
    "spacy pair": [TEXT, {"entities": TRIPLES}],
    "spacy doc": {"text": TEXT, "ents": SPANS, "tokens": [b | {"tag": "X"} for b in BOUNDS]},
    "spacy 2": {
        "paragraphs": [{"raw": TEXT, "sentences": [{"tokens": [
            {"orth": word, "tag": "X", "ner": tag} for word, tag in zip(WORDS, BILUO, strict=True)
        ]}]}]
    },
}  # fmt: skip


@pytest.mark.parametrize("record", RECORDS.values(), ids=RECORDS)
def test_exports_give_the_same_corpus(read, record):
    for name, content in [
        ("a.jsonl", [record, record]),
        ("a.json", [record, record]),
        ("a.json", json.dumps([record, record])),
        ("a.json", json.dumps({"data": [record, record]}, indent=2)),
    ]:
        corpus = read(name, content)
        assert (corpus.words, corpus.tags) == (WORDS * 2, TAGS * 2)
        assert corpus.record_offsets.tolist() == [0, 1, 2]


def test_unannotated_tasks_are_unlabelled_not_empty(read):
    tasks = [
        {"data": {"text": TEXT}, "annotations": [], "predictions": [{"result": RESULT}]},
        {"data": {"text": TEXT}, "annotations": [{"result": []}]},
    ]
    corpus = read("a.json", json.dumps(tasks))
    assert corpus.tags == [None] * 5 + ["O"] * 5
    assert corpus.reading.adjustments == {"records without labels": 1}
    rows = [{"text": TEXT, "spans": SPANS, "answer": answer} for answer in ("accept", "reject")]
    assert read("a.jsonl", rows).tags == TAGS + [None] * 5


def test_integer_tags(read):
    rows = [{"tokens": ["a", "b", "c", "d"], "tags": [1, 0, -1, -100]}]
    corpus = read("a.jsonl", rows, label_names="O,B-PER,B-LOC")
    assert corpus.tags == ["B-PER", "O", None, None]
    assert corpus.reading.declared_labels == ("LOC", "PER")
    with pytest.raises(LeaqiError, match=r"line 1: the tag 1 .*--label-names"):
        read("a.jsonl", rows)


def test_plain_tags_beside_a_text(read):
    corpus = read("a.jsonl", [{"text": "an all-rounder", "pos": "DT NN"}], label_column="pos")
    assert (corpus.words, corpus.tags) == (["an", "all-rounder"], ["DT", "NN"])


def test_heuristic_field(read):
    rows = [{"tokens": ["a", "b"], "tags": ["B-X", "O"], "guess": ["S-X", "?"]}]
    corpus = read("a.jsonl", rows, heuristic_column="guess", abstain="?")
    assert corpus.heuristic_tags == ["B-X", None]


@pytest.mark.parametrize(
    "span", [[3, 7, "P"], [2, 6, "P"], {"start": 3, "end": 7, "label": "P", "text": "Nora"}]
)
def test_offset_units(read, list_tag_spans, span):
    assert list_tag_spans(read("a.jsonl", [{"text": "🚲 Nora rode home", "label": [span]}])) == [
        ("Nora", "P")
    ]


def test_an_ambiguous_offset_unit(read, list_tag_spans):
    rows = [{"text": "🚲東京都庁", "label": [[2, 4, "LOC"]]}]
    with pytest.raises(LeaqiError, match=r"line 1: .*UTF-16.*--offset-unit"):
        read("a.jsonl", rows)
    assert list_tag_spans(read("a.jsonl", rows, offset_unit="utf-16")) == [("東京", "LOC")]
    assert list_tag_spans(read("a.jsonl", rows, offset_unit="characters")) == [("京都", "LOC")]


def test_text_decomposed_after_annotation(read):
    text = unicodedata.normalize("NFD", "Zoë é Åsa ran")
    corpus = read("a.jsonl", [{"text": text, "label": [[6, 9, "PER"]]}])
    assert corpus.words == ["Zoë", "é", "Åsa", "ran"]
    assert corpus.tags == ["O", "O", "B-PER", "O"]


def test_changes_to_spans_are_counted(read, list_tag_spans):
    spans = [[0, 3, "A"], [10, 26, "B"], [18, 22, "C"], [9, 10, "D"]]
    rows = [{"text": "Norwegian Yahoo. Japan Corp fell", "spans": spans}]
    corpus = read("a.jsonl", rows, offset_unit="characters")
    assert list_tag_spans(corpus) == [("Norwegian", "A"), ("Yahoo. Japan Corp", "B")]
    assert corpus.reading.adjustments == {
        "spans that start or end inside a word": 3,
        "spans without text or a label, left out": 1,
        "spans that share a word with another, kept as spans only": 1,
    }


def test_keyphrases(read, write, list_tag_spans):
    text = "Graph cuts beat graph search; graph cuts win."
    found = [("Graph cuts", "KEYPHRASE"), ("graph cuts", "KEYPHRASE")]
    assert (
        list_tag_spans(read("a.jsonl", [{"abstract": text, "keywords": ["graph cuts"]}])) == found
    )
    write("papers/1.txt", text)
    assert list_tag_spans(read_corpus(write("papers/1.key", "graph cuts\n").parent)) == found


@pytest.mark.parametrize("start", [10, 11])
def test_brat(write, list_tag_spans, start):
    write("brat/a.txt", "Nora ran.\r\nOslo is far.")
    write("brat/a.ann", f"T1\tPER 0 4\tNora\nT2\tLOC {start} {start + 4}\tOslo\nR1\tIn A:T1 B:T2\n")
    write("brat/b.txt", "left and right ear")
    write("brat/b.ann", "T1\tPART 0 4;15 18\tleft ear\n")
    corpus = read_corpus(write("brat/c.txt", "Not done").parent)
    assert list_tag_spans(corpus) == [
        ("Nora", "PER"),
        ("Oslo", "LOC"),
        ("left", "PART"),
        ("ear", "PART"),
    ]
    assert corpus.tags[-3:] == ["B-PART", None, None]
    assert corpus.reading.adjustments["discontinuous spans, read as one span a piece"] == 1


def test_brat_errors(write):
    write("a.txt", "Nora ran")
    with pytest.raises(
        LeaqiError, match=r"a\.ann, line 2: .*covers 'ran', but its own text is 'Oslo'"
    ):
        read_corpus(write("a.ann", "T1\tPER 0 4\tNora\nT2\tLOC 5 8\tOslo\n"))
    with pytest.raises(LeaqiError, match="needs its text beside it"):
        read_corpus(write("b.ann", ""))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ('{"text": "a \\ud83d"}', "half of an emoji"),
        ("[" * 100_000, "nested too deeply"),
        ([{"tokens": ["a", "b"], "tags": ["O"]}], "2 words, but 1 items"),
        ([{"tokens": ["a", 7]}], "list of strings"),
        ([{"text": "a"}, {"title": "b"}], "line 2: found no words or text"),
        ([{"text": "a", "label": [[0, 9, "X"]]}], "does not lie within"),
        ([{"text": "a", "label": [[0, 1, 7]]}], "--label-names"),
        ([{"tokens": ["a"], "spans": [[0, 3, "X"]]}], "need a text"),
        ([{"tokens": ["a"], "pos_tags": ["DT"], "chunk_tags": ["B-NP"]}], "--label-column"),
        ([{"label": "X", "pattern": "a"}], "--patterns"),
        ([{"text": "a", "tokens": ["a"], "ner_tags": []}], "1 words, but 0 items"),
    ],
    ids=range(12),
)
def test_errors_name_their_cause(read, content, message):
    with pytest.raises(LeaqiError, match=message):
        read("a.jsonl", content)

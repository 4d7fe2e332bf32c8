"""What the offsets of spans count."""

import pytest

from leaqi_torch.corpus import read_corpus
from leaqi_torch.errors import LeaqiError

TEXT = "Later Nora Vance left Oslo"
WORDS = TEXT.split()
TAGS = ["O", "B-PER", "I-PER", "O", "B-LOC"]


@pytest.mark.parametrize("text", [{"text": TEXT}, {}])
@pytest.mark.parametrize("spans", [[[1, 3, "PER"], [4, 5, "LOC"]], [[1, 2, "PER"], [4, 4, "LOC"]]])
def test_word_offsets(read, text, spans):
    entities = [{"start": a, "end": b, "type": label} for a, b, label in spans]
    assert read("a.jsonl", [{**text, "tokens": WORDS, "entities": entities}]).tags == TAGS


def test_the_whole_source_settles_word_offsets(read, list_tag_spans):
    rows = [
        {"text": "Al Bo ran far", "tokens": ["Al", "Bo", "ran", "far"], "spans": [[0, 2, "PER"]]},
        {"text": TEXT, "tokens": WORDS, "spans": [[1, 3, "PER"]]},
    ]
    assert list_tag_spans(read("a.jsonl", rows)) == [("Al Bo", "PER"), ("Nora Vance", "PER")]
    rows[1]["spans"] = [[6, 16, "PER"]]
    assert list_tag_spans(read("a.jsonl", rows)) == [("Al", "PER"), ("Nora Vance", "PER")]


def test_gliner_includes_the_last_word(read):
    rows = [{"tokenized_text": WORDS, "ner": ner} for ner in ([], [[1, 2, "first name"]])]
    assert read("a.jsonl", rows).tags == ["O"] * 6 + ["B-first name", "I-first name", "O", "O"]


@pytest.mark.parametrize(
    "spans",
    [[[1, 3, "PER"]], [[7, 17, "PER"], [23, 26, "LOC"]], [[0, 4, "A"], [6, 9, "B"], [22, 25, "C"]]],
)
def test_offsets_that_miss_the_words_are_refused(read, spans):
    rows = [{"text": TEXT, "spans": spans}]
    with pytest.raises(LeaqiError, match=r"line 1: .*seem to count something else.*--offset-unit"):
        read("a.jsonl", rows)
    corpus = read("a.jsonl", rows, offset_unit="characters")
    assert corpus.reading.adjustments["spans that start or end inside a word"] == len(spans)


def test_a_few_spans_are_widened_and_quoted_ones_always(read, list_tag_spans):
    rows = [{"text": TEXT, "spans": [[6, 16, "PER"]]}] * 9 + [
        {"text": TEXT, "spans": [[7, 9, "X"]]}
    ]
    assert list_tag_spans(read("a.jsonl", rows))[-1] == ("Nora", "X")
    row = {
        "text": "서울에서 왔다",
        "spans": [{"start": 0, "end": 2, "label": "LOC", "text": "서울"}],
    }
    assert list_tag_spans(read("a.jsonl", [row] * 5)) == [("서울에서", "LOC")] * 5


@pytest.mark.parametrize(
    ("text", "start", "end", "found"),
    [("👩‍👩‍👧 🇳🇴 👍🏽 Nora left", 6, 10, "Nora"), ("मैं दिल्ली में हूँ", 2, 5, "दिल्ली")],
)
def test_graphemes(read, list_tag_spans, text, start, end, found):
    assert list_tag_spans(read("a.jsonl", [{"text": text, "label": [[start, end, "X"]]}])) == [
        (found, "X")
    ]


def test_a_later_record_settles_the_unit(read, list_tag_spans):
    rows = [
        {"text": "🚲東京都庁", "label": [[2, 4, "LOC"]]},
        {"text": "🚲 Nora rode", "label": [[3, 7, "PER"]]},
    ]
    assert list_tag_spans(read("a.jsonl", rows)) == [("東京", "LOC"), ("Nora", "PER")]


@pytest.mark.parametrize("quote", ["Port\\nEllis", "Port\\r\\nEllis", "Port\nEllis"])
@pytest.mark.parametrize(("emoji", "start"), [("x", 7), ("🚲", 7), ("🚲", 8)])
def test_crlf_counted_as_one(read, list_tag_spans, quote, emoji, start):
    value = {"start": start, "end": start + 10, "text": quote, "labels": ["LOC"]}
    task = {
        "data": {"text": f"{emoji}\r\n\r\nSee Port\r\nEllis now"},
        "annotations": [{"result": [{"type": "labels", "value": value}]}],
    }
    assert list_tag_spans(read("a.jsonl", [task])) == [("Port\r\nEllis", "LOC")]


@pytest.mark.parametrize(
    ("text", "annotation", "found"),
    [
        ("Port\nEllis is far", "LOC 0 4;5 10\tPort Ellis", "Port\nEllis"),
        ("Port\r\nEllis is far", "LOC 0 4;6 11\tPort Ellis", "Port\r\nEllis"),
        ("Port\r\nEllis is far", "LOC 0 4;5 10\tPort Ellis", "Port\r\nEllis"),
        ("Port\nEllis is far", "LOC 0 10\tPort\nEllis", "Port\nEllis"),
        ("Port\n\nEllis is far", "LOC 0 11\tPort\n\nEllis", "Port\n\nEllis"),
        ("\ufeffTo Oslo", "LOC 4 8\tOslo", "Oslo"),
        ("\ufeffTo Oslo", "LOC 3 7\tOslo", "Oslo"),
        ("\ufeffGo\r\n\r\nto Oslo", "LOC 8 12\tOslo", "Oslo"),
    ],
)
def test_brat_over_line_breaks_and_a_bom(write, list_tag_spans, text, annotation, found):
    write("a.txt", text)
    corpus = read_corpus(write("a.ann", f"T1\t{annotation}\n#1\tAnnotatorNotes T1\tsure\n"))
    assert list_tag_spans(corpus) == [(found, "LOC")]

"""A guess must look like what it is taken for, and labels are never ignored silently."""

import json

import pytest

from leaqi_torch.corpus import ReadOptions, corpus_from_texts, read_batches, read_corpus
from leaqi_torch.errors import LeaqiError

TEXT = "Nora left Oslo"
WORDS, TAGS = TEXT.split(), ["B-PER", "O", "B-LOC"]
TRIPLES = [[0, 4, "PER"], [10, 14, "LOC"]]
SPANS = [{"start": a, "end": b, "label": label} for a, b, label in TRIPLES]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,remark\n1,It was very good\n2,Not for me\n"),
        ("a.csv", "id,remark,label\n1,It was very good,0\n2,Not for me,0\n"),
        ("a.csv", "user;remark;mood\nal;It was very good;POS\nbo;Not for me;NEG\n"),
        ("a.csv", "id,remark\n1,这部电影非常好看\n2,我一点也不喜欢它\n"),
        ("a.tsv", "id\tremark\n1\tIt was very good\n2\tNot for me\n"),
        ("a.csv", "document,remark\nd1,It was very good\nd2,Not for me\n"),
        ("a.csv", "words,remark\n4,It was very good\n3,Not for me\n"),
        ("a.csv", "remark\nIt was very good\nNot for me\n"),
        ("a.jsonl", [{"document": f"d{i}", "remark": "It was very good"} for i in (1, 2)]),
    ],
)
def test_the_only_prose_field_is_read_and_named(write, caplog, name, content):
    with caplog.at_level("INFO", "leaqi_torch"):
        (batch,) = read_batches(write(name, content))
    assert batch.texts == [fields["remark"] for fields in batch.fields]
    assert batch.record_count == 2
    assert "'remark'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,remark\n1,Good\n2,Bad\n"),
        ("a.csv", "id,remark,label\na7,Very good,POS\nb9,Too long,NEG\n"),
        ("a.tsv", "user\tremark\nal\tVery good\nbo\tToo long\n"),
        ("a.csv", "ask,remark\nHow was it?,It was good\nAnd for you?,Not for me\n"),
    ],
)
def test_an_ambiguous_text_field_must_be_named(write, name, content):
    path = write(name, content)
    with pytest.raises(LeaqiError, match="--word-column"):
        list(read_batches(path))
    (batch,) = read_batches(path, ReadOptions(word_column="remark"))
    assert batch.texts == [fields["remark"] for fields in batch.fields]
    assert batch.record_count == 2


def test_short_texts_with_ids_are_a_record_each(read):
    assert read("a.csv", "id,text,label\n1,Good,yes\n2,Bad,no\n").texts == ["Good", "Bad"]


def test_paths_are_not_taken_for_the_text(read):
    with pytest.raises(LeaqiError, match="'text' holds paths"):
        read("a.jsonl", [{"text": f"https://example.org/notes/{i}"} for i in range(3)])


def test_a_column_of_notes_is_not_taken_for_tags(read):
    with pytest.raises(LeaqiError, match="cannot tell which column"):
        read("a.csv", "word,remark\nNora,first name\nleft,a verb\n")


def test_tags_before_the_words_are_found(read):
    assert read("a.csv", "kind,word\nB-PER,Nora\nO,left\nB-LOC,Oslo\n").tags == TAGS


@pytest.mark.parametrize(
    "fields",
    [
        {"annotation": SPANS},
        {"marks": TRIPLES},
        {"marks": json.dumps(TRIPLES)},
        {"result": {"found": SPANS}},
        {"spans": {"sc": SPANS}},
        {"ents": [], "spans": {"sc": SPANS}},
        {"gold_standard": TAGS},
        {"answer": " ".join(TAGS)},
        {"entities": [{"span": [a, b], "type": label} for a, b, label in TRIPLES]},
        {
            "annotation": [
                {"label": [label], "points": [{"start": a, "end": b - 1, "text": TEXT[a:b]}]}
                for a, b, label in TRIPLES
            ]
        },
        {"spans": SPANS, "data": {"origin": "web"}},
        {"spans": SPANS, "data": {"text": "another one"}},
    ],
)
def test_labels_are_found_under_any_name(read, fields):
    corpus = read("a.jsonl", [{"text": TEXT, **fields}])
    assert (corpus.words, corpus.tags) == (WORDS, TAGS)


def test_an_unusual_field_may_begin_empty(read):
    rows = [{"text": "Nobody", "marks": []}] * 1_500 + [{"text": TEXT, "marks": TRIPLES}]
    assert read("a.jsonl", rows).tags == ["O"] * 1_500 + TAGS
    assert read("a.csv", f'text,marks\nNobody,[]\n{TEXT},"{TRIPLES}"\n').tags == ["O", *TAGS]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"spans": {"sc": SPANS, "old": SPANS[:1]}}, "spans.sc, spans.old"),
        ({"spans": [], "marks": SPANS}, "marks, spans"),
        ({"predictions": SPANS}, "may be in predictions"),
        ({"entities": {"hashtags": [{"start": 0, "end": 4, "tag": "Nora"}]}}, "entities.hashtags"),
        ({"entities": ["Nora", "Oslo"]}, "'entities'"),
        ({"entities": {"PER": ["Nora"]}}, "'entities'"),
        ({"found": [{"text": "Nora", "type": "PER"}]}, "'found'"),
        ({"found": [["Nora", "PER"]]}, "'found'"),
        ({"found": [{"from": 0, "to": 4, "kind": "PER"}]}, "'found'"),
        ({"ner_tags": [*TAGS, "O"]}, "'ner_tags'"),
        ({"start": 0, "end": 4, "label": "PER"}, "one span"),
    ],
)
def test_labels_that_cannot_be_read_are_named(read, fields, named):
    rows = [{"text": TEXT, **fields}]
    with pytest.raises(LeaqiError, match=f"line 1: .*{named}.*--label-column _"):
        read("a.jsonl", rows)
    corpus = read("a.jsonl", rows, label_column="_")
    assert (corpus.words, corpus.tags) == (WORDS, None)


def test_labels_under_two_names(read):
    with pytest.raises(LeaqiError, match=r"line 2: .*in 'entities', and others in 'spans'"):
        read("a.jsonl", [{"text": TEXT, "spans": SPANS}, {"text": TEXT, "entities": SPANS}])


def test_a_span_group_can_be_chosen(read):
    rows = [{"text": TEXT, "spans": {"sc": SPANS[:1], "all": SPANS}}]
    assert read("a.jsonl", rows, label_column="spans.all").tags == TAGS


def test_other_fields_are_not_labels(read):
    row = {"text": TEXT, "tags": ["news"], "sents": [{"start": 0, "end": 14}], "meta": {"n": [1]}}
    assert read("a.jsonl", [row | {"tags": []}, row]).tags is None


@pytest.mark.parametrize(
    "text",
    [
        '<ENAMEX TYPE="PERSON">Nora</ENAMEX> left',
        "<DRUG>Aspirin</DRUG> helps",
        "<START:person> Nora <END> left",
        "[Nora](person) left",
        "[PER Nora] left",
        "Rain hit Perth <S-LOC> today",
        "[LOC]Perth[/LOC] is far",
        "Nora/PERSON left for a long walk",
    ],
)
def test_markup_is_named(read, text):
    for name, content in ("a.txt", f"{text}\nNobody came\n"), ("a.jsonl", [{"text": text}]):
        with pytest.raises(LeaqiError, match=r"seems to hold labels.*--label-column _"):
            read(name, content)
        assert read(name, content, label_column="_").texts[0] == text


@pytest.mark.parametrize(
    "text", ["<B>Bold</B> and <DIV>so</DIV>", "[a link](https://a.org)", "TCP/IP and/or I/O", "A/B"]
)
def test_ordinary_text_is_no_markup(read, text):
    assert read("a.txt", text).texts == [text]


def test_a_missing_text_is_an_empty_record(write):
    assert corpus_from_texts(["a", None, float("nan"), "b"]).texts == ["a", "", "", "b"]
    with pytest.raises(LeaqiError, match="must be a string, not the int 7"):
        corpus_from_texts([7])
    rows = [{"text": None, "document": "d1"}, {"text": "a"}, {"text": float("nan")}, None]
    for path in write("a.jsonl", rows), write("a.json", json.dumps(rows)):
        (batch,) = read_batches(path)
        assert (batch.texts, batch.record_offsets.tolist()) == (["", "a", "", ""], [0, 0, 1, 1, 1])


def test_a_missing_text_in_a_table(read):
    assert read("a.csv", 'text\nOne here\n""\n\nTwo\n').texts == ["One here", "", "Two"]
    assert read("a.csv", "id,text\n1,One here\n2,\n").texts == ["One here", ""]


def test_a_missing_text_among_labelled_ones(read):
    rows = [{"tokens": None, "tags": None}, {"tokens": WORDS, "tags": TAGS}]
    assert read("a.jsonl", rows).record_offsets.tolist() == [0, 0, 1]
    rows = [{"text": None, "spans": []}, {"text": TEXT, "spans": SPANS}]
    assert read("a.jsonl", rows).tags == TAGS


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        (
            "a.conll",
            "Nora B-PER B-PER\nleft O O\n",
            "columns: text from column 1, labels from column 3 (BIO), heuristic from column 2",
        ),
        (
            "a.jsonl",
            [{"body": TEXT, "marks": SPANS}],
            "JSON Lines: text from 'body', labels from 'marks' (offsets)",
        ),
        ("a.csv", "Word,Tag\nNora,NNP\n", "table: text from 'Word', labels from 'Tag' (plain)"),
        ("a.txt", TEXT, "text: text from each line, no labels"),
    ],
)
def test_a_reading_says_what_was_taken(read, name, content, line):
    assert str(read(name, content).reading).endswith(f"{name}, read as {line}")


def test_integer_tags_under_any_name_are_not_ignored(write):
    row = {"tokens": [*WORDS, "."], "coded": [1, 0, 2, 0], "special_tokens_mask": [1, 0, 0, 1]}
    with pytest.raises(LeaqiError, match="--label-names"):
        read_corpus(write("a.jsonl", [row]))
    named = read_corpus(write("a.jsonl", [row]), ReadOptions(label_names="O,B-PER,B-LOC"))
    assert named.tags == [*TAGS, "O"]


def test_spans_in_a_field_named_as_a_mask_are_read(write):
    assert read_corpus(write("a.jsonl", [{"text": TEXT, "privacy_mask": SPANS}])).tags == TAGS

"""Other tools' layouts of spans, in every container."""

import json

import datasets
import pandas as pd
import pytest

from leaqi_torch.corpus import ReadOptions, read_batches, read_corpus
from leaqi_torch.errors import LeaqiError

TEXT = "Rain hit Perth today"
SPAN = {"start": 9, "end": 14, "label": "LOC"}
ANSWER = {"status": "submitted", "user_id": "u", "value": [SPAN]}
BIOC = {"infons": {"type": "LOC"}, "text": "Perth", "locations": [{"offset": 59, "length": 5}]}
ROWS = {
    "presidio": {"full_text": TEXT, "masked": "Rain hit {{LOC}} today", "spans": [
        {"entity_type": "LOC", "entity_value": "Perth", "start_position": 9, "end_position": 14}]},
    "vertex": {"textContent": TEXT, "textSegmentAnnotations": [
        {"startOffset": "9", "endOffset": "14", "displayName": "LOC"}]},
    "comprehend": {"Text": TEXT, "Entities": [
        {"BeginOffset": 9, "EndOffset": 14, "Type": "LOC", "Text": "Perth", "Score": 0.9}]},
    "ground truth": {"source": TEXT, "job": {"annotations": {"labels": [{"label": "LOC"}],
        "entities": [{"startOffset": 9, "endOffset": 14, "label": "LOC"}]}}},
    "azure": {"text": TEXT, "entities": [
        {"offset": 9, "length": 5, "category": "LOC", "text": "Perth", "confidenceScore": 1}]},
    "bioc": {"id": "1", "passages": [
        {"infons": {"type": "title"}, "offset": 50, "text": TEXT, "annotations": [BIOC]}]},
    "argilla": {"text": TEXT, "status": "completed", "span_label.responses": [[SPAN]],
        "span_label.suggestion": [SPAN | {"label": "PER"}]},
    "argilla without status": {"text": TEXT, "span_label.responses": [[SPAN]]},
    "nested argilla": {"fields": {"text": TEXT}, "responses": {"span_label": [
        ANSWER, {"status": "discarded", "user_id": "v", "value": []}]}},
    "label first": {"text": TEXT, "annotation": [["LOC", 9, 14]]},
    "cluener": {"text": TEXT, "label": {"LOC": {"Perth": [[9, 13]]}}},
    "entity quotes": {"text": TEXT, "entities": [
        {"start": 9, "end": 14, "entity": "Perth", "entity_type": "LOC"}]},
    "inclusive": {"text": TEXT, "entities": [
        {"start_idx": 9, "end_idx": 13, "type": "LOC", "entity": "Perth"}]},
    "rasa": {"text": TEXT, "entities": [{"start": 9, "end": 14, "entity": "LOC", "value": "Rain"}]},
    "from one": {"text": TEXT, "spans": [
        {"start": 10, "end": 14, "label": "LOC", "text": "Perth"}]},
    "moved": {"text": TEXT, "spans": [{"start": 2, "end": 7, "label": "LOC", "text": "Perth"}]},
    "uncased": {"text": TEXT, "entities": [
        {"entity_group": "LOC", "word": "perth", "start": 9, "end": 14}]},
    "sentencepiece": {"text": TEXT, "entities": [
        {"entity": "B-LOC", "word": "▁Perth", "start": 8, "end": 14}]},
    "sub-words": {"text": TEXT, "entities": [
        {"entity": "B-LOC", "word": "Per", "start": 9, "end": 12},
        {"entity": "B-LOC", "word": "##th", "start": 12, "end": 14}]},
}  # fmt: skip


def list_spans(corpus):
    return [[(span.text, span.label) for span in spans] for spans in corpus.gold_spans]


@pytest.mark.parametrize("name", ROWS)
def test_a_layout_reads_alike_in_every_container(write, tmp_path, name):
    rows = [ROWS[name]] * 2
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    sources = [write("a.jsonl", rows), write("a.json", json.dumps(rows)), tmp_path / "a.csv"]
    if name != "label first":  # an Arrow list has one type
        pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
        sources.append(tmp_path / "a.parquet")
    for source in sources:
        corpus = read_corpus(source)
        assert (corpus.texts, list_spans(corpus)) == ([TEXT] * 2, [[("Perth", "LOC")]] * 2), source


def test_a_quote_settles_an_inclusive_end_without_word_boundaries(read):
    span = {"start_idx": 2, "end_idx": 3, "type": "LOC", "entity": "杭州"}
    corpus = read("a.jsonl", [{"text": "今天杭州下雨", "entities": [span]}])
    assert list_spans(corpus) == [[("杭州", "LOC")]]


def test_a_pipelines_tokens_are_merged_but_a_label_with_a_dash_is_kept(read):
    spans = [[0, 3, "B-LOC"], [4, 9, "I-LOC"], [10, 14, "B-LOC"]]
    corpus = read("a.jsonl", [{"text": "New Perth Oban", "spans": spans}])
    assert list_spans(corpus) == [[("New Perth", "LOC"), ("Oban", "LOC")]]
    corpus = read("a.jsonl", [{"text": "Raji", "spans": [[0, 4, "B-cell"]]}])
    assert list_spans(corpus) == [[("Raji", "B-cell")]]


@pytest.mark.parametrize(
    ("text", "quote"),
    [
        ("부산에서 왔다", "부산"),
        ("وبيروت جميلة", "بيروت"),
        ("add 350g", "g"),
        ("Tartusse", "Tartu"),
    ],
)
def test_unquoted_sub_word_spans_are_exact(read, text, quote):
    span = [text.index(quote), text.index(quote) + len(quote), "X"]
    corpus = read("a.jsonl", [{"text": text, "spans": [span]}] * 30)
    assert list_spans(corpus) == [[(quote, "X")]] * 30


def test_unquoted_ends_that_are_all_one_short_are_refused(read):
    with pytest.raises(LeaqiError, match="--offset-unit"):
        read("a.jsonl", [{"text": "부산 여행", "spans": [[0, 1, "LOC"]]}] * 30)


def test_byte_offsets(read):
    corpus = read("a.jsonl", [{"text": "Привет Анна", "spans": [[13, 21, "PER"]]}])
    assert list_spans(corpus) == [[("Анна", "PER")]]


def make_region(to_name, text, **value):
    start = {"start": 0, "end": len(text), "text": text}
    return {"from_name": f"{to_name}_label", "to_name": to_name, "value": start | value}


def test_label_studio_regions_follow_to_name(write):
    results = [
        make_region("ask", "Perth", labels=["LOC"]),
        make_region("reply", "Perth", labels=["PER"]),
    ]
    data = {"ask": "Perth is far", "reply": "Perth is my name"}
    path = write("a.jsonl", [{"data": data, "annotations": [{"result": results}]}])
    corpus = read_corpus(path)
    assert corpus.texts == list(data.values())
    assert list_spans(corpus) == [[("Perth", "LOC")], [("Perth", "PER")]]
    assert list_spans(read_corpus(path, ReadOptions(word_column="reply"))) == [[("Perth", "PER")]]
    with pytest.raises(LeaqiError, match=r"ask, reply.*--word-column"):
        list(read_batches(path))


def test_label_studio_taxonomies_and_several_controls(read):
    result = make_region("text", "Rain", taxonomy=[["Nature", "Weather"]])
    task = {"data": {"text": TEXT}, "annotations": [{"result": [result]}]}
    assert list_spans(read("a.jsonl", [task])) == [[("Rain", "Weather")]]
    row = {"id": 1, "text": TEXT, "annotator": 1, "annotation_id": 1}
    row |= {"label": [result["value"]], "label2": [{"start": 9, "end": 14, "labels": ["LOC"]}]}
    assert list_spans(read("a.jsonl", [row])) == [[("Rain", "Weather"), ("Perth", "LOC")]]
    assert list_spans(read("a.jsonl", [row], label_column="label2")) == [[("Perth", "LOC")]]
    corpus = read("a.jsonl", [row], heuristic_column="label2")
    assert (corpus.tags[2], corpus.heuristic_tags[2]) == ("O", "B-LOC")
    with pytest.raises(LeaqiError, match="no control named 'label3'"):
        read("a.jsonl", [row], label_column="label3")


def test_lists_saved_as_strings(read, tmp_path):
    words, tags = ["Rain", "isn't", "Perth"], ["O", "O", "B-LOC"]
    corpus = read("a.jsonl", [{"tokens": str(words), "ner_tags": str(tags)}])
    assert (corpus.words, corpus.tags) == (words, tags)
    datasets.Dataset.from_dict({"tokens": [words], "ner_tags": [[0, 0, 1]]}).to_csv(
        tmp_path / "b.csv"
    )
    corpus = read_corpus(tmp_path / "b.csv", ReadOptions(label_names="O,B-LOC"))
    assert (corpus.words, corpus.tags) == (words, tags)


def test_a_word_table_reads_alike_in_every_container(write, tmp_path):
    table = pd.DataFrame({"sentence_id": [1, 1, 2], "word": ["to", "Perth", "Hi"]})
    table["tag"] = ["O", "B-LOC", "O"]
    table.to_parquet(tmp_path / "a.parquet")
    rows = table.to_dict("records")
    for source in tmp_path / "a.parquet", write("a.jsonl", rows), datasets.Dataset.from_list(rows):
        corpus = read_corpus(source)
        assert (corpus.texts, corpus.tags) == (["to Perth", "Hi"], ["O", "B-LOC", "O"])


@pytest.mark.parametrize(("name", "header"), [("a.csv", "word,tag\n"), ("a.conll", "")])
def test_words_without_sentence_ends_are_refused(read, name, header):
    with pytest.raises(LeaqiError, match="nothing says where sentences end"):
        read(name, header + ("w,O\n" if header else "w O\n") * 6_000)


@pytest.mark.parametrize("comment", ["# text = Rain\tPerth", "# source\twiki", "#\tweb\t[2009]"])
def test_a_comment_may_hold_a_tab(read, comment):
    assert read("a.tsv", f"{comment}\nRain\tO\n#\tO\nPerth\tB-LOC\n").texts == ["Rain # Perth"]


LABEL = datasets.ClassLabel(names=["PER", "LOC"])
INTEGER = datasets.Value("int64")


@pytest.mark.parametrize(
    ("feature", "value"),
    [
        (datasets.Json(), [SPAN]),
        (datasets.List(datasets.Json()), [SPAN]),
        (
            datasets.List({"start": INTEGER, "end": INTEGER, "type": LABEL}),
            [{"start": 9, "end": 14, "type": 1}],
        ),
        (
            datasets.Sequence({"start": INTEGER, "end": INTEGER, "label": LABEL}),
            {"start": [9], "end": [14], "label": [1]},
        ),
    ],
)
def test_nested_features(tmp_path, feature, value):
    features = datasets.Features(text=datasets.Value("string"), spans=feature)
    dataset = datasets.Dataset.from_dict({"text": [TEXT], "spans": [value]}, features)
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in dataset, tmp_path / "a.parquet":
        assert list_spans(read_corpus(source)) == [[("Perth", "LOC")]]

"""A record's id and other fields reach the output, beside its prediction."""

import csv
import json
from dataclasses import replace
from datetime import datetime
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leaqi_torch import LeaqiError
from leaqi_torch.corpus import ReadOptions, Tagged, TagSet, read_batches, read_corpus, write_tagged
from leaqi_torch.corpus.tables import escape_cell, unescape_cell


@pytest.fixture
def predict(tmp_path):
    """Tag each Oban as LOC, one record per batch, and return the output's path."""

    def tag(corpus):
        tags = ["B-LOC" if word == "Oban" else "O" for word in corpus.words]
        return Tagged(replace(corpus, tags=tags), TagSet(("LOC",)))

    def predict(source, name, format=None, words=1, keyphrases=None, **read):
        batches = map(tag, read_batches(source, ReadOptions(**read), words=words))
        write_tagged(batches, tmp_path / name, format, keyphrases=keyphrases)
        return tmp_path / name

    return predict


def read_json_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


def read_csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


RAGGED = [
    {"id": 1, "text": "Hi", "rating": None, "meta": {}, "empty": {}},
    {"id": 2, "text": "to Oban", "rating": 4, "meta": {"a": 1}, "code": 7},
    {"id": 3, "text": None, "rating": 2.5, "meta": {"b": ["x"]}, "code": "x7"},
]
OBAN = {"start": 3, "end": 7, "label": "LOC", "text": "Oban", "score": None}


def test_json_lines_keep_every_field(write, predict):
    rows = read_json_lines(predict(write("in.jsonl", RAGGED), "out.jsonl"))
    assert rows[1] == RAGGED[1] | {"words": ["to", "Oban"], "tags": ["O", "B-LOC"], "spans": [OBAN]}
    assert rows[2] == RAGGED[2] | {"text": "", "words": [], "tags": [], "spans": []}


@pytest.mark.parametrize("words", [1, 100])
@pytest.mark.parametrize("format", ["parquet", "dataset"])
def test_columns_widen_to_hold_every_record(write, predict, format, words):
    path = predict(write("in.jsonl", RAGGED), "out", format, words)
    table = pq.read_table(path) if format == "parquet" else datasets.load_from_disk(path).data
    found = table.to_pydict()
    assert (found["id"], found["rating"]) == ([1, 2, 3], [None, 4.0, 2.5])
    assert (found["code"], found["empty"]) == ([None, "7", "x7"], ["{}", None, None])
    assert found["meta"][1:] == [{"a": 1, "b": None}, {"a": None, "b": ["x"]}]
    assert found["spans"] == [[], [OBAN], []]


def test_csv_has_a_column_for_a_field_that_comes_late(write, predict):
    table = pd.read_csv(predict(write("in.jsonl", RAGGED), "out.csv"), keep_default_na=False)
    assert list(table) == ["id", "rating", "meta", "empty", "code", "text", "spans", "mentions"]
    assert table["code"].tolist() == ["", "7", "x7"]
    assert (json.loads(table["spans"][1]), table["mentions"][1]) == ([OBAN], "Oban (LOC)")


def test_cells_stay_as_they_were(write, predict):
    source = write("in.csv", "id,body,seen,change\n007,to Oban,\"['a','b']\",-1.5\n008,Hi,[1],+3\n")
    for before, after in zip(
        read_csv_rows(source), read_csv_rows(predict(source, "out.csv")), strict=True
    ):
        assert before.items() <= after.items() and after["text"] == before["body"]


def test_parquet_keeps_its_types_and_json_encodes_them(tmp_path, predict):
    table = pa.table({
        "id": pa.array([1, 2], pa.int16()),
        "text": ["Hi", "to Oban"],
        "when": pa.array([datetime(2020, 1, 2, 3), None], pa.timestamp("ms")),
        "price": [Decimal("1.50"), None],
        "share": pa.array([float("nan"), 0.5], pa.float32()),
        "blob": [b"\xff", None],
    })  # fmt: skip
    pq.write_table(table, source := tmp_path / "in.parquet")
    again = pq.read_table(predict(source, "out.parquet")).select(table.column_names)
    assert again.schema == table.schema and again["when"] == table["when"]
    row = read_json_lines(predict(source, "out.jsonl"))[0]
    expected = ["2020-01-02T03:00:00", "1.50", None, "/w=="]
    assert [row[name] for name in ("when", "price", "share", "blob")] == expected
    assert read_csv_rows(predict(source, "out.csv"))[0]["when"] == expected[0]


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "＝1"])
def test_no_cell_is_a_formula(write, predict, list_tag_spans, formula):
    text = f"{formula} in Oban"
    path = predict(write("in.jsonl", [{"text": text, "note": formula, formula: -5}]), "out.csv")
    [row] = read_csv_rows(path)
    assert (row["text"], row["note"], row[f"'{formula}"]) == (f"'{text}", f"'{formula}", "-5")
    again = read_corpus(path)
    assert (again.texts, list_tag_spans(again)) == ([text], [("Oban", "LOC")])


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("'=-1a \t", max_size=5))
def test_escaping_can_be_undone(text):
    assert unescape_cell(escape_cell(text)) == text


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv", "out.parquet", "out.doccano.jsonl"])
def test_gold_labels_are_kept_but_never_read_back_as_predictions(
    write, predict, list_tag_spans, name
):
    row = {
        "tokens": ["Al", "of", "Oban"],
        "ner_tags": ["B-PER", "O", "O"],
        "spans": [[0, 2, "PER"]],
    }
    path = predict(write("in.jsonl", [row | {"answer": "reject"}]), name)
    assert list_tag_spans(read_corpus(path)) == [("Oban", "LOC")]
    if "doccano" not in name:
        assert list_tag_spans(read_corpus(path, ReadOptions(label_column="ner_tags"))) == [
            ("Al", "PER")
        ]


def test_a_field_whose_name_is_taken_is_renamed(write, predict):
    row = {"body": "to Oban", "text": "other", "tags": ["travel"], "input_tags": 1}
    [found] = read_json_lines(predict(write("in.jsonl", [row]), "out.jsonl", word_column="body"))
    assert (found["text"], found["input_text"]) == ("to Oban", "other")
    assert (found["input_tags"], found["input_input_tags"]) == (1, ["travel"])


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.json", '[{"id": 5, "data": {"text": "Hi", "n": 2}}]', {"id": 5, "text": "Hi", "n": 2}),
        ("a.pubtator", "42|t|Hi\n42|a|Ho\n", {"id": "42"}),
        ("a.csv", "sentence,word,label\n9,Al,B-PER\n9,ran,O\n", {"sentence_id": "9"}),
        ("texts/inner/a.txt", "Hi there", {"file": "inner/a.txt"}),
        ("a.txt", "Hi there", None),
    ],
)
def test_each_source_gives_its_ids(write, tmp_path, name, content, fields):
    write(name, content)
    [batch] = read_batches(tmp_path / name.split("/")[0])
    assert batch.fields == (fields and [fields])


def test_annotation_tools_get_the_fields(write, predict):
    source = write("in.jsonl", RAGGED[:2])
    assert json.loads(predict(source, "a.label-studio.json").read_text())[1]["data"] == RAGGED[1]
    rows = read_json_lines(predict(source, "a.doccano.jsonl"))
    assert list(rows[0]) == list(rows[1]) and rows[1]["meta"]["code"] == 7


def test_keyphrases_are_one_more_field(write, predict):
    source = write("in.jsonl", [{"text": "Hi", "keyphrases": ["a"]}, {"text": "Oban and Oban"}])
    found = pq.read_table(predict(source, "out.parquet", keyphrases=3)).to_pydict()
    assert found["keyphrases"] == [
        [],
        [{"text": "Oban", "label": "LOC", "mentions": 2, "score": 2}],
    ]
    assert found["input_keyphrases"] == [["a"], None]
    with pytest.raises(LeaqiError, match="cannot hold keyphrases"):
        predict(source, "out.conll", keyphrases=3)


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_too_many_fields_for_a_table(write, predict, name):
    source = write("in.jsonl", [{"text": "Hi"} | dict.fromkeys(map(str, range(1001)))])
    with pytest.raises(LeaqiError, match="over 1,000 different fields"):
        predict(source, name)


def test_no_records_give_a_table_without_rows(tmp_path):
    for name, read in {"a.csv": pd.read_csv, "a.parquet": pd.read_parquet}.items():
        write_tagged([], tmp_path / name)
        assert read(tmp_path / name)["spans"].empty


@pytest.mark.parametrize("name", ["tags", "ner_tags"])
def test_class_labels_keep_their_names_and_ids(predict, name):
    feature = datasets.List(datasets.ClassLabel(names=["B-PER", "B-LOC", "O"]))
    features = datasets.Features({"tokens": datasets.List(datasets.Value("string")), name: feature})
    source = datasets.Dataset.from_dict({"tokens": [["Al", "Oban"]], name: [[0, 1]]}, features)
    saved = datasets.load_from_disk(predict(source, "out", "dataset"))
    own = "input_tags" if name == "tags" else name
    assert (saved.features[own], saved[0][own], saved[0]["tags"]) == (feature, [0, 1], [2, 1])
    assert saved.features["tags"].feature.names == ["B-PER", "B-LOC", "O", "I-LOC"]
    schema = pq.read_schema(predict(source, "out.parquet"))
    assert datasets.Features.from_arrow_schema(schema)[own] == feature


@pytest.mark.parametrize("words", [1, 100])
@pytest.mark.parametrize(
    "values",
    [["1.5", "true"], ["[1.5]", "[true]"], ["[" * 70 + "]" * 70], ["[" * 5000 + "]" * 5000]],
    ids=["mixed", "mixed inside", "deep", "very deep"],
)
def test_parquet_holds_mixed_and_deep_values_as_text(write, predict, values, words):
    source = write("in.jsonl", "".join(f'{{"text": "Hi", "x": {value}}}\n' for value in values))
    assert pq.read_table(predict(source, "out.parquet", words=words))["x"].to_pylist() == values

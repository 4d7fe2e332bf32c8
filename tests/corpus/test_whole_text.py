"""No guess about a source's format may lose its text."""

import csv
import io
import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from leaqi_torch.corpus import read_batches, tables
from leaqi_torch.errors import LeaqiError

PLAIN_WORDS = "Nora took the train to Bonn and then went home with a text or word".split()  # noqa: SIM905
TAG_LIKE_WORDS = ["S-Bahn", "B-cell", "L-DOPA", "I-95", "O", "NOUN", "IN", "and/or", "I/O", "7"]
PUNCTUATION = [",", ";", '"', "'", "|", "#", "[1]", "{x}", "=", "é", "杭州", "🚲", "-", "."]


def generate_text(rng, separators):
    words = rng.choices(PLAIN_WORDS, k=rng.randint(3, 9))
    for _ in range(rng.randint(0, 3)):
        words.insert(rng.randint(0, len(words)), rng.choice(TAG_LIKE_WORDS + PUNCTUATION))
    return "".join(word + rng.choice(separators) for word in words[:-1]) + words[-1]


def write_csv(path, rows, delimiter):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    path.write_bytes(text.getvalue().encode())


WRITERS = {
    "a.csv": lambda path, rows: write_csv(path, rows, ","),
    "semicolons.csv": lambda path, rows: write_csv(path, rows, ";"),
    "a.tsv": lambda path, rows: write_csv(path, rows, "\t"),
    "a.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "a.jsonl": lambda path, rows: path.write_text("\n".join(map(json.dumps, rows))),
    "a.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "dataset": None,
}


def read_texts(source):
    return [text for batch in read_batches(source) for text in batch.texts]


@pytest.mark.parametrize("name", ["a.txt", "a"])
def test_any_lines_of_prose_come_back_whole(write, name):
    rng = random.Random(0)
    for _ in range(400):
        lines = [generate_text(rng, " ") for _ in range(rng.choice([1, 1, 2, 3, 20]))]
        assert read_texts(write(name, "\n".join(lines))) == lines


@pytest.mark.parametrize("name", WRITERS)
def test_any_text_in_any_container_comes_back_whole(tmp_path, name):
    rng = random.Random(0)
    others = {"words": 5, "form": "contact us", "word": "bank", "tokens": 12, "label": "yes"}
    for _ in range(100):
        key = rng.choice(["text", "body", "review"])
        separators = [" "] * 12 + ["  ", "\n", "\r\n"]
        texts = [generate_text(rng, separators) for _ in range(rng.randint(1, 5))]
        extra = {field: others[field] for field in rng.sample(list(others), rng.randint(0, 2))}
        rows = [{"id": i, key: text, **extra} for i, text in enumerate(texts)]
        if write_rows := WRITERS[name]:
            write_rows(tmp_path / name, rows)
        (batch,) = read_batches(tmp_path / name if write_rows else datasets.Dataset.from_list(rows))
        assert batch.texts == texts
        assert list(batch.fields[-1]) == list(rows[-1])


@pytest.mark.parametrize(
    "lines",
    [
        ["Nora took the S-Bahn to Bonn."],
        ["Take L-DOPA"],
        ["Mature B-cell", "Naive B-cell"],
        ["NORA TOOK THE S-BAHN"],
        ["Blood group O is common", "Blood group O is useful"],
        ["# newdoc", "It starts with a marker of sorts", "and goes on as prose does"],
    ],
)
def test_prose_is_not_a_column_file(write, lines):
    assert read_texts(write("a.txt", "\n".join(lines))) == lines
    assert read_texts(write("texts/a.txt", "\n".join(lines)).parent) == ["\n".join(lines)]


def test_a_list_of_keywords_is_not_the_text(write):
    row = {"text": "Nora took the train", "words": ["travel", "rail"]}
    assert read_texts(write("a.jsonl", [row])) == [row["text"]]


def test_unpaired_quotes_in_a_tsv_are_text(write, monkeypatch):
    texts = ["It began well", '"Go, she said', "and he went", 'about 12"']
    path = write("a.tsv", "id\ttext\n" + "".join(f"{i}\t{t}\n" for i, t in enumerate(texts)))
    assert read_texts(path) == texts
    monkeypatch.setattr(tables, "SAMPLE_ROWS", 2)
    with pytest.raises(LeaqiError, match=r"line 3: .*holds further rows"):
        read_texts(path)


def test_repeated_column_names_are_numbered(write):
    (batch,) = read_batches(write("a.csv", "id,text,note,note\n1,Hi there,a,b\n"))
    assert batch.fields == [{"id": "1", "text": "Hi there", "note": "a", "note.1": "b"}]


def test_a_first_row_of_prose_is_not_a_header(write):
    with pytest.raises(LeaqiError, match="no header"):
        read_texts(write("a.csv", "al,It was good\nbo,Not for me\n"))

"""Redaction of batches, and through the command, the Python function and the server."""

import json
import random
import re
import string
from dataclasses import replace

import datasets
import pandas as pd
import pytest
from click.testing import CliRunner

from leaqi_torch import LeaqiError, TagSet, write_tagged
from leaqi_torch.cli import main
from leaqi_torch.corpus import (
    FORMATS,
    Corpus,
    Span,
    Tagged,
    corpus_from_texts,
    read_batches,
    records_of,
)
from leaqi_torch.redaction import redact, redact_batches
from leaqi_torch.serving.server import create_app

TAGSET = TagSet(("LOC", "PER"))
TEXT = "We met in London."


def redact_record(text, phrases, labels=None, **fields):
    """Only the first mention of each phrase is a span."""
    spans = [
        Span(text.index(p), text.index(p) + len(p), label, p, 0.9) for p, label in phrases.items()
    ]
    corpus = replace(corpus_from_texts([text]), fields=[fields])
    (tagged,) = redact_batches([Tagged(corpus, TAGSET, spans=[spans])], labels)
    return records_of(tagged)[0], tagged.corpus.fields[0]


def test_chosen_labels_are_replaced_and_other_spans_shift():
    phrases = {"Ana K. Orr": "PER", "St Ives": "LOC"}
    record, _ = redact_record("🚲 Ana K. Orr left St Ives.", phrases, ["PER"])
    assert record.text == "🚲 [PER] left St Ives."
    assert record.words == ["🚲", "[PER]", "left", "St", "Ives", "."]
    assert record.tags == ["O", "B-PER", "O", "B-LOC", "I-LOC", "O"]
    assert record.spans == [Span(2, 7, "PER", "[PER]", 0.9), Span(13, 20, "LOC", "St Ives", 0.9)]


@pytest.mark.parametrize(
    ("text", "phrases", "expected"),
    [
        ("Mark marks MARK_1", {"Mark": "PER"}, "[PER] marks [PER]_1"),
        ("US or us", {"US": "LOC"}, "[LOC] or us"),
        ("부산에서 부산까지", {"부산": "LOC"}, "[LOC]에서 [LOC]까지"),
        ("Ana Orr Hill now", {"Ana Orr": "PER", "Orr Hill": "LOC"}, "[PER] now"),
    ],
)
def test_further_mentions_and_overlaps_are_redacted(text, phrases, expected):
    assert redact_record(text, phrases)[0].text == expected


def test_other_fields_are_scrubbed_and_named(caplog):
    text = "Ana Orr is 63"
    fields = {"id": 63, "age": 63, "rating": 5, "body": text, "tokens": text.split()}
    fields |= {"meta": {"file": "orr.txt", "Ana": "PER"}, "gold": '[{"text": "An"}]'}
    _, result = redact_record(text, {"Ana Orr": "PER", "63": "PER"}, **fields)
    expected = {"id": 63, "age": None, "rating": 5, "body": "[PER] is [PER]"}
    assert result == expected | {"meta": {"file": "[PER].txt"}}
    assert re.findall(r"field (\w+) (?:is|are) (\w+)", caplog.text) == [
        ("gold", "omitted"),
        ("tokens", "omitted"),
        ("meta", "passed"),
    ]


def test_a_corpus_of_words_under_plain_tags():
    corpus = Corpus.from_sentences([["Ana", "can't"], [], ["go"]], [["N", "V"], [], ["V"]])
    (tagged,) = redact_batches([Tagged(corpus, TagSet(("N", "V"), spans=False))], ["N"])
    assert [record.words for record in records_of(tagged)] == [["[N]", "can't"], [], ["go"]]
    assert tagged.corpus.tags == ["N", "V", "V"]


def test_an_unknown_label_is_refused():
    with pytest.raises(LeaqiError, match=r"\['per'\]: the labels are LOC, PER"):
        redact_record("Ana", {}, ["per"])


def generate_record(generator, secrets):
    """A row that quotes its spans in every way, its spans, and the expected redacted text."""
    text, expected, spans = "", "", []
    for _ in range(generator.randint(0, 6)):
        gap = generator.choice([" ", ". So ", "\n\n", " (", " 🚲 ", "-", " 12 ", "在"])
        words = [
            "Q" + "".join(generator.choices(string.ascii_lowercase + "é", k=6))
            for _ in range(generator.randint(1, 3))
        ]
        secret, label = (
            generator.choice([" ", ". ", "@"]).join(words),
            generator.choice(TAGSET.labels),
        )
        spans.append(Span(len(text + gap), len(text + gap + secret), label, secret, 0.5))
        repeats = generator.randint(1, 2)
        text, expected = text + (gap + secret) * repeats, expected + f"{gap}[{label}]" * repeats
        secrets += words
    gold = [span._asdict() for span in spans]
    row = {"text": text, "spans": gold, "copy": text, "mentions": "; ".join(s.text for s in spans)}
    meta = {
        "pieces": text.split(),
        "first": text[:4] and spans[0].text[:7].upper(),
        "gold": json.dumps(gold),
    }
    return row | {"meta": meta}, spans, expected


@pytest.mark.parametrize("output_format", FORMATS)
def test_no_word_of_a_span_survives_in_any_format(output_format, tmp_path):
    generator, secrets = random.Random(output_format), []
    rows, spans, expected = zip(
        *(generate_record(generator, secrets) for _ in range(60)), strict=True
    )
    source, output = tmp_path / "input.jsonl", tmp_path / "output"
    source.write_text("\n".join(map(json.dumps, rows)))
    (corpus,) = read_batches(source)
    (tagged,) = redact_batches([Tagged(corpus, TAGSET, spans=list(spans))])
    assert tagged.corpus.texts == list(expected)
    for record in records_of(tagged):
        assert "".join(record.words) == "".join(record.text.split())
        assert all(record.text[s.start : s.end] == s.text for s in record.spans)
        assert len(record.tags) - record.tags.count("O") == record.text.count("[")
    keyphrases = None if output_format == "columns" else 3
    write_tagged([tagged], output, output_format, keyphrases=keyphrases)
    if output_format == "parquet":
        written = str(pd.read_parquet(output).to_dict("list"))
    elif output_format == "dataset":
        written = str(datasets.load_from_disk(output).to_list())
    else:
        written = output.read_text(encoding="utf-8").replace("\\u00e9", "é")
    assert "[PER]" in written
    assert [word for word in secrets if word.casefold() in written.casefold()] == []


def test_the_command_the_function_and_the_server_agree(trained):
    tagger, directory = trained[0].tagger, str(trained[1])
    expected = redact(tagger, TEXT).to_json()
    assert "[LOC]" in expected["text"] and "London" not in str(expected)
    result = CliRunner().invoke(main, ["predict", directory, "-", "--redact"], input=TEXT)
    assert json.loads(result.stdout) == expected
    for on_server, in_request in (True, False), (False, True):
        client = create_app(tagger, redact=on_server).test_client()
        assert client.post("/predict", json={"text": TEXT, "redact": in_request}).json == expected
    for invalid in ["CITY"], [], 1, None:
        assert client.post("/predict", json={"text": TEXT, "redact": invalid}).status_code == 400
    arguments = ["predict", directory, "-", "--redact-labels", "PER"]
    assert "London" in json.loads(CliRunner().invoke(main, arguments, input=TEXT).stdout)["words"]

import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest

from leaqi_torch.cli.labeller_options import expert_options, heuristic_options, label_options
from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import heuristic_ids, to_json

CORPUS = Corpus.from_sentences([["Zoë", "gave", "Oslo", "20", "mg"]])
TAGSET = TagSet(("DOSE", "LOC", "PER"))


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_options(decorator, *arguments):
    command = click.command("run")(click.option("--encoding")(decorator(lambda **given: given)))
    given = command.main(list(arguments), standalone_mode=False)
    del given["encoding"]
    return given


def test_nothing_given():
    assert parse_options(heuristic_options) == {"heuristics": []}
    assert parse_options(expert_options) == {"expert": None, "labels": None}


def test_heuristics_are_combined_rules_first():
    Path("a=b.tsv").write_text("Zoë\tPER\n20\tLOC\n", encoding="latin-1")
    Path("places.txt").write_text("Oslo\nZoë\n", encoding="latin-1")
    Path("own.py").write_text("def abstain(words):\n    return [None] * len(words)\n")
    heuristics = parse_options(
        heuristic_options,
        *["--gazetteer", "a=b.tsv", "--gazetteer", "LOC=places.txt", "--encoding", "latin-1"],
        *["--regex", r"DOSE=\d+(?= ) mg", "--heuristic-function", "own.py:abstain"],
    )["heuristics"]
    assert len(heuristics) == 4
    tags = TAGSET.names(heuristic_ids(heuristics, CORPUS, TAGSET))
    assert tags == ["B-PER", "O", "B-LOC", "B-DOSE", "I-DOSE"]


def test_binding_rules_precede_all_other_heuristics():
    arguments = ["--regex", "LOC=20", "--rule", r"DOSE=\d+ mg", "--rule", "PER=builtin:email"]
    heuristics = parse_options(heuristic_options, *arguments)["heuristics"]
    assert to_json(heuristics[0])["rules"] == [[r"\d+ mg", "DOSE"], ["builtin:email", "PER"]]
    assert TAGSET.names(heuristic_ids(heuristics, CORPUS, TAGSET))[3:] == ["B-DOSE", "I-DOSE"]


def test_labels_by_name_or_file():
    assert parse_options(label_options, "--labels", "PER, LOC") == {
        "labels": {"PER": "", "LOC": ""}
    }
    Path("labels").write_bytes(b"\xef\xbb\xbfName\tDescription\r\nPER\tPeople, pets\r\n\t\r\nLOC")
    labels = parse_options(label_options, "--labels", "labels")["labels"]
    assert labels == {"PER": "People, pets", "LOC": ""}
    many = ",".join(f"LABEL{i}" for i in range(99))
    assert len(parse_options(label_options, "--labels", many)["labels"]) == 99


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("PER,PER", "given twice"),
        ("O,B-PER", "O is a tag"),
        (",", "names no label"),
        ("titled.tsv", "titled.tsv, line 1: 'Labels' looks like a title"),
        ("missing.tsv", "no such file"),
        ("labels.csv", "labels.csv, line 2: 'LOC;Places' is not a label name"),
    ],
)
def test_bad_labels(value, message):
    Path("titled.tsv").write_text("Labels\nPER\tPeople\nLOC\tPlaces\n")
    Path("labels.csv").write_text("PER\nLOC;Places\n")
    with pytest.raises(LeaqiError, match=message):
        parse_options(label_options, "--labels", value)


def test_language_model_gets_descriptions_and_options():
    Path("labels.tsv").write_text("PER\tPeople\n")
    expert = parse_options(
        expert_options,
        *["--expert-url", "http://localhost:8080/v1", "--expert-model", "small"],
        *["--labels", "labels.tsv", "--expert-concurrency", "2"],
        *["--expert-option", "temperature=null", "--expert-option", "reasoning_effort=low"],
    )["expert"]
    assert (expert.model, expert.concurrency) == ("small", 2)
    assert expert.descriptions == {"PER": "People"}
    assert expert.options == {"temperature": None, "reasoning_effort": "low"}


def test_function_as_expert():
    Path("own.py").write_text("TAG = 'B-LOC'\ndef ask(question):\n    return [TAG]\n")
    expert = parse_options(expert_options, "--expert-function", "own.py:ask")["expert"]
    assert next(expert.answer(CORPUS, TAGSET, np.array([2]))).tags.tolist() == [3]


@pytest.mark.parametrize(
    ("decorator", "arguments", "message"),
    [
        (expert_options, ["--expert-model", "small"], "both --expert-url and"),
        (expert_options, ["--expert-function", "missing.py:ask"], "existing file"),
        (heuristic_options, ["--heuristic-function", "own.py:tag"], "no function named 'tag'"),
        (heuristic_options, ["--regex", r"\d+"], "LABEL=PATTERN"),
        (heuristic_options, ["--heuristic-model", "model,PER"], "FROM=TO"),
    ],
)
def test_usage_mistakes(decorator, arguments, message):
    Path("own.py").touch()
    with pytest.raises(click.UsageError, match=message):
        parse_options(decorator, *arguments)


def test_imports_stay_light():
    code = """
import sys, leaqi_torch.cli.labeller_options
assert "numpy" not in sys.modules
import leaqi_torch.experts, leaqi_torch.heuristics
heavy = {"gliner", "openai", "phonenumbers", "spacy", "torch", "transformers", "yake"}
assert not heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)

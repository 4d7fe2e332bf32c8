import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from leaqi_torch import LeaqiError, TagSet, review_labels, train, write_tagged
from leaqi_torch.cli import main
from leaqi_torch.corpus import Tagged
from leaqi_torch.experts import AnswerLog


@pytest.fixture(scope="module")
def corrupted(small_corpus):
    """A corpus that repeats some sentences, and the position of a span that a copy lacks."""
    corpus = small_corpus.select([*range(120), *[*range(5, 15)] * 6])
    tags = list(corpus.tags)
    at = max(i for i, tag in enumerate(tags[:-1]) if tag == "B-LOC" and tags[i + 1] == "O")
    tags[at] = "O"
    return replace(corpus, tags=tags), at


def locate_word(corpus, at):
    return int(corpus.find_records(at)), *corpus.char_offsets[at].tolist()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_deleted_span_is_listed_with_its_location(corrupted, tiny_encoder, tmp_path):
    (corpus, at), path = corrupted, tmp_path / "data.conll"
    write_tagged([Tagged(corpus, TagSet.of(corpus))], path, "columns")
    command = ["review", str(path), "--encoder", str(tiny_encoder)]
    rows = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    (row,) = (r for r in rows[:3] if (r["record"], r["start"], r["end"]) == locate_word(corpus, at))
    assert (row["text"], row["given"], row["suggested"]) == (corpus.words[at], None, "LOC")
    shown = CliRunner().invoke(main, [*command, "--top", "3"]).stdout.splitlines()
    assert f"given -, suggested LOC: {row['context']}" in shown[rows.index(row)]


def test_a_project_in_use_is_reviewed_and_stays_as_it_was(corrupted, encoder, tmp_path):
    corpus, at = corrupted
    labelled = corpus.select(range(5, corpus.record_count))
    train(corpus.select(range(5)), labelled=labelled, encoder=encoder, budget=5, out=tmp_path)
    with AnswerLog(tmp_path / "answers.sqlite"):
        before = read_files(tmp_path)
        alone, numbered = (review_labels(tmp_path, data=data)[:3] for data in (None, corpus))
        assert read_files(tmp_path) == before
    assert locate_word(corpus, at) in [(one.record, one.start, one.end) for one in numbered]
    assert (corpus.words[at], None) in [(one.text, one.given) for one in alone]


def test_a_project_of_version_1_is_not_migrated(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "fixtures/run-v1", tmp_path / "run")
    before = read_files(directory)
    assert all(one.text in one.context for one in review_labels(directory))
    assert read_files(directory) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Nora rode to Oban.\n", "no labels to review"),
        ("a.conll", "Nora B-PER\nrode O\n", "at least two"),
        ("run/answers.sqlite", "not a database" * 20, "not an answer log"),
        ("run/answers.sqlite", "", "0 sentences have labels"),
        ("run/tagger.json", "{}", "no answers.sqlite"),
    ],
)
def test_what_cannot_be_reviewed(tmp_path, name, content, message):
    (tmp_path / "run").mkdir()
    (tmp_path / name).write_text(content)
    with pytest.raises(LeaqiError, match=message):
        review_labels(tmp_path / Path(name).parts[0])

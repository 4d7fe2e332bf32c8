"""`leaqi tag` and `tag_source`: no project and no answers."""

import json

import pytest
from click.testing import CliRunner

from leaqi_torch import Gazetteer, LeaqiError, api
from leaqi_torch.cli import main
from leaqi_torch.corpus import records_of

SENTENCE = "Nora wrote to Ana.Orr@Example.COM from Oban."


@pytest.fixture
def run_tag(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, text=SENTENCE):
        command = ["tag", "-", "--encoder", str(tiny_encoder), *arguments]
        result = CliRunner().invoke(main, command, input=text, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout), result.stderr

    return run


def test_one_sentence_from_standard_input_with_a_rule_and_a_gazetteer(run_tag, tmp_path):
    (tmp_path / "places.txt").write_text("Oban\n")
    options = ["--rule", "EMAIL=builtin:email", "--gazetteer", "LOC=places.txt"]
    row, messages = run_tag("--labels", "LOC", *options)
    spans = {(span["text"].rstrip("."), span["label"]) for span in row["spans"]}  # a random encoder
    assert spans >= {("Ana.Orr@Example.COM", "EMAIL"), ("Oban", "LOC")}
    assert "rough" in messages and "leaqi annotate" in messages
    assert [path.name for path in tmp_path.iterdir()] == ["places.txt"]


def test_rules_alone_name_the_labels_and_redact(run_tag):
    row, _ = run_tag("--rule", "EMAIL=builtin:email", "--redact")
    assert row["text"] == "Nora wrote to [EMAIL] from Oban."


def test_a_large_source_is_fitted_on_a_sample_and_tagged_whole(encoder, monkeypatch):
    sample_sizes, train = [], api.train

    def record_sample_size(sample, **options):
        sample_sizes.append(len(sample))
        return train(sample, **options)

    monkeypatch.setattr(api, "train", record_sample_size)
    monkeypatch.setattr(api, "SAMPLE_WORDS", 100)
    texts = [f"bus {number} went to Oban" for number in range(40)]
    batches = api.tag_source(texts, ["LOC"], [Gazetteer(["Oban"])], encoder=encoder)
    records = [record for batch in batches for record in records_of(batch)]
    assert sample_sizes == [100]
    assert [record.text for record in records] == texts
    assert all(record.tags == ["O", "O", "O", "O", "B-LOC"] for record in records)


def test_one_sentence_is_tagged_from_label_names_alone(run_tag):
    row, _ = run_tag("--labels", "name", text="we went to Oban")
    assert "Oban" in [span["text"] for span in row["spans"]]


def test_a_source_without_words_is_refused():
    with pytest.raises(LeaqiError, match="no words"):
        next(api.tag_source([" "], ["LOC"]))

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from leaqi_torch import LeaqiError
from leaqi_torch.cli import main


def leaqi(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def test_train_evaluate_and_predict(example, tiny_encoder, tmp_path):
    test, out = example / "test.tsv", tmp_path / "run"
    options = ["--encoder", tiny_encoder, "--gazetteer", example / "gazetteer.tsv", "--out", out]
    result = leaqi(
        "train", "--train", test, "--test", test, "--budget", 30, "--eval-at", "7,20", *options
    )
    assert "expert queries    30 (1.54% of 1,945 words)" in result.stdout
    metrics = json.loads((out / "metrics.json").read_text())
    assert (metrics["metric"], metrics["expert_queries"]) == ("f1", 30)
    assert [point["expert_queries"] for point in metrics["curve"]] == [7, 20, 30]
    assert 0 < metrics["sentences_shown"] <= 30
    assert metrics["heuristic_labels"] == sum(row["trusted"] for row in metrics["audit"])

    scores = json.loads(leaqi("evaluate", out, "--data", test, "--json").stdout)
    assert scores["score"] == metrics["score"]
    assert "gold PER, predicted" in leaqi("evaluate", out, "--data", test, "--mistakes").stdout

    (tmp_path / "in.txt").write_text("We met in London.\n\nThanks\n")
    lines = leaqi("predict", out, tmp_path / "in.txt").stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == ["We met in London.", "", "Thanks"]
    assert {"start": 10, "end": 16, "label": "LOC"}.items() < json.loads(lines[0])["spans"][
        -1
    ].items()
    leaqi("predict", out, tmp_path / "in.txt", "--output", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().splitlines() == lines


@pytest.mark.parametrize(
    "variant",
    ["--tasting none", "--tasting skewed", "--random-heuristic", "--heuristic-feature all"],
)
def test_the_papers_variants_each_change_the_run(example, tiny_encoder, tmp_path, variant):
    def queries(*options):
        leaqi(
            *("train", "--train", example / "test.tsv", "--gazetteer", example / "gazetteer.tsv"),
            *("--encoder", tiny_encoder, "--out", tmp_path, "--overwrite", "--schedule", "stream"),
            *("--heuristic-feature", "none", *options),
        )
        return json.loads((tmp_path / "metrics.json").read_text())["expert_queries"]

    assert queries(*variant.split()) != queries()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "data.tsv"),
        ("", [], "holds no words"),
        ("a\tO\nb\tO\nc\nd\tO\n", [], "line 3"),
        ("a\tB-X\n", ["--encoder", "no-such/encoder"], "Cannot find the encoder"),
        ("a\tB-X\n", ["--columns", "word,tags"], "--columns"),
        ("a\tB-X\n", ["--strategy", "heuristic"], "needs one"),
        ("a\tB-X\n", ["--eval-at", "ten"], "whole numbers"),
        ("a\tB-X\n", ["--schedule", "stream", "--b", "0"], "above 0"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "data.tsv").write_text(content)
    result = leaqi("train", "--train", tmp_path / "data.tsv", "--out", tmp_path / "run", *options)
    assert result.exit_code != 0
    assert message in result.stderr
    assert not (tmp_path / "run").exists()


def test_inspect_judges_a_gazetteer(tmp_path):
    (tmp_path / "data.tsv").write_text("Ana\tB-PER\nmet\tO\nTom\tB-PER\nin\tO\nMay\tO\n")
    (tmp_path / "names.txt").write_text("Ana\nMay\n")
    result = leaqi(
        "inspect", tmp_path / "data.tsv", "--gazetteer", tmp_path / "names.txt", "--json"
    )
    heuristic = json.loads(result.stdout)["heuristic"]
    assert (heuristic["precision"], heuristic["recall"]) == (0.5, 0.5)


def test_predict_does_not_replace_its_input(trained, tmp_path):
    (path := tmp_path / "texts.jsonl").write_text('{"text": "Oban"}\n')
    assert "would replace" in leaqi("predict", trained[1], path, "--output", path).stderr


def test_predict_replaces_only_its_own_unchanged_output(trained, tmp_path):
    import datasets

    def predict(output, *options):
        return leaqi("predict", run, tmp_path / "fold", "--output", output, *options)

    run = shutil.copytree(trained[1], tmp_path / "run")
    (tmp_path / "fold").mkdir()
    for split in "train", "test":
        (tmp_path / "fold" / f"{split}.conll").write_text("Ana\tB-PER\nleft\tO\n")
    datasets.Dataset.from_dict({"n": [1]}).save_to_disk(tmp_path / "set")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    for theirs in tmp_path / "fold" / "train.conll", run / "answers.sqlite", tmp_path / "set":
        assert "--overwrite" in predict(theirs).stderr
    assert {path: path.read_bytes() for path in before} == before

    ours = tmp_path / "tagged.jsonl"
    assert [predict(ours).exit_code, predict(ours).exit_code] == [0, 0]
    ours.write_text(ours.read_text().replace("Ana", "Ann"))
    assert [predict(ours).exit_code, predict(ours, "--overwrite").exit_code] == [1, 0]


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
@pytest.mark.parametrize("unbuffered", ["1", ""])
def test_output_that_does_not_fit_is_a_failure(example, tmp_path, unbuffered):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"
    code = f"from leaqi_torch.cli import main; {limit}; main()"
    with (tmp_path / "out").open("w") as file:
        done = subprocess.run(
            [sys.executable, "-B", "-c", code, "inspect", example / "test.tsv"],
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=file,
            stderr=subprocess.PIPE,
            text=True,
            timeout=120,
        )
    assert (done.returncode, done.stderr) == (
        1,
        "Error: Cannot write the output: File too large.\n",
    )


def test_an_encoder_that_cannot_be_saved_is_a_message(encoder, tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(LeaqiError, match="Cannot save the encoder"):
        encoder.backbones[0].save(tmp_path)


def test_predict_finds_a_full_disk_before_it_starts(trained, tmp_path, monkeypatch):
    usage, source = shutil.disk_usage(tmp_path), tmp_path / "in.txt"
    source.write_text("We met in London.\n" * 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2000))
    result = leaqi("predict", trained[1], source, "--output", tmp_path / "out.jsonl")
    assert result.exit_code and "for the output, but the disk has" in result.stderr
    assert list(tmp_path.iterdir()) == [source]


def test_demo_and_cache(tiny_encoder, tmp_path):
    env = {"LEAQI_CACHE": str(tmp_path)}
    assert "test F1" in leaqi("demo", "--encoder", tiny_encoder, env=env).stdout
    assert re.search(r"corpora  [1-9]", leaqi("cache", env=env).stdout)
    assert "corpora  0" in leaqi("cache", "--clear", env=env).stdout


def test_help_imports_no_heavy_library():
    code = "import sys, leaqi_torch.cli; print({'numpy', 'torch'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip()
        == "set()"
    )


@pytest.mark.parametrize("name", ["train", "evaluate"])
def test_the_launcher_scripts_are_the_commands(name):
    script = Path(__file__).parents[2] / "scripts" / f"{name}.py"
    output = subprocess.check_output([sys.executable, script, "--help"], text=True, timeout=120)
    assert output.startswith(f"Usage: leaqi {name}")


def test_help_leads_with_the_options_that_matter_and_omits_none():
    shown = re.findall(r"^  (--[\w-]+)", CliRunner().invoke(main, ["train", "--help"]).output, re.M)
    assert shown[:5] == ["--train", "--out", "--labels", "--budget", "--test"]
    expected = {option.opts[0] for option in main.commands["train"].params}
    assert set(shown) - {"--help"} == expected

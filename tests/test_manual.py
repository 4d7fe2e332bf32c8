"""The manual's Python examples run, its links resolve, and its commands and options exist."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import leaqi_torch
from leaqi_torch.cli import main
from leaqi_torch.modeling.encoder import ENGLISH_ENCODER, MULTILINGUAL_ENCODER

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
OPTION = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
SCRIPT_CALL = re.compile(r"scripts/|^(curl|git|pip|torchrun) ")


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def find_code_blocks(page, *languages):
    return [code for name, code in CODE_BLOCK.findall(read_page(page)) if name in languages]


def find_inline_code(page):
    prose = CODE_BLOCK.sub("", read_page(page))
    return [" ".join(code.split()) for code in re.findall(r"`([^`]+)`", prose)]


def find_command_lines(page):
    """Return the arguments of each `leaqi` command in the page's shell blocks."""
    script = "".join(find_code_blocks(page, "sh", "")).replace("\\\n", " ")
    lines = re.findall(r"(?m)(?:^|\| |--module )leaqi(?:_torch)? (.*)", script)
    return [shlex.split(line, comments=True) for line in lines]


def find_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", CODE_BLOCK.sub("", read_page(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_options(*commands):
    parameters = [parameter for command in commands for parameter in command.params]
    names = {name for parameter in parameters for name in parameter.opts + parameter.secondary_opts}
    return {"--help", *filter(OPTION.fullmatch, names)}


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def working_directory(tmp_path, monkeypatch, tiny_encoder, small_corpus, example, trained):
    """The files that the examples name. Each Hub id is a directory with a small substitute."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ENGLISH_ENCODER.split(","):
        shutil.copytree(tiny_encoder, name.partition(":")[0])
    shutil.copytree(trained[1], "runs/first")
    shutil.copytree(trained[1], "runs/tickets")
    Path("notes.txt").write_text("\n".join(small_corpus.texts), encoding="utf-8")
    for name in "reviews.csv", "tickets.csv":
        Path(name).write_text("id,text\n1,Nora Vance rode to Oban.\n2,\n")

    sentences = (example / "train.tsv").read_text(encoding="utf-8").split("\n\n")
    Path("example").mkdir()
    shutil.copy(example / "gazetteer.tsv", "example")
    for split, part in ("train", sentences[:80]), ("test", sentences[80:110]):
        Path(f"example/{split}.tsv").write_text("\n\n".join(part), encoding="utf-8")
    monkeypatch.setattr(leaqi_torch, "example_folder", lambda: Path("example"))
    write_dataset(Path("unimelb-nlp/wikiann"), small_corpus, monkeypatch)
    yield
    sys.modules.pop("onnx_tagger", None)


def write_dataset(directory, corpus, monkeypatch):
    """Write a data set with WikiANN's columns, splits and configuration `en`."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("datasets-cache").resolve())
    tag_type = datasets.ClassLabel(names=sorted(set(corpus.tags)))
    features = {"tokens": datasets.List(datasets.Value("string"))}
    features["ner_tags"] = datasets.List(tag_type)
    records = [corpus.select([index]) for index in range(corpus.record_count)]
    rows = [{"tokens": record.words, "ner_tags": record.tags} for record in records]
    (directory / "en").mkdir(parents=True)
    for split, part in ("train", rows[:80]), ("validation", rows[80:100]), ("test", rows[100:]):
        dataset = datasets.Dataset.from_list(part, datasets.Features(features))
        dataset.to_parquet(directory / "en" / f"{split}.parquet")
    card = "---\nconfigs:\n- config_name: en\n  data_dir: en\n---\n"
    (directory / "README.md").write_text(card)


@parametrize_pages([page for page in PAGES if find_code_blocks(page, "python")])
def test_python_examples_run_in_order(page, working_directory):
    for arguments in find_command_lines(page):
        if arguments[0] == "export" and "onnx" in arguments:  # an example imports its output
            result = CliRunner().invoke(main, arguments)
            assert result.exit_code == 0, result.output
    namespace = {"__name__": "__main__"}
    for index, code in enumerate(find_code_blocks(page, "python"), 1):
        compiled = compile(code, f"{page.name}, example {index}", "exec")
        if "import ray" not in code:  # scripts/check_ray.py covers Ray
            exec(compiled, namespace)


@parametrize_pages([page for page in PAGES if find_command_lines(page)])
def test_command_lines_parse(page):
    for name, *arguments in find_command_lines(page):
        main.commands[name].make_context(name, arguments, click.Context(main))


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_commands_and_options_in_prose_exist(page):
    for code in find_inline_code(page):
        if SCRIPT_CALL.search(code) or (page.stem == "benchmarks" and code.startswith("--")):
            continue  # these options belong to other programs
        first, _, rest = code.partition(" ")
        name = rest.partition(" ")[0] if first == "leaqi" and rest else first
        assert name in main.commands or name == first, code
        commands = [main.commands[name]] if name in main.commands else main.commands.values()
        assert set(OPTION.findall(code)) <= list_options(*commands), code


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_page(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


@parametrize_pages(PAGES)
def test_named_scripts_and_tests_exist(page):
    paths = re.findall(r"\b(?:scripts|tests)/[\w/]+(?:\.py)?", read_page(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_reference_lists_every_command_and_option():
    text = read_page("docs/reference.md")
    assert [name for name in main.commands if f"| `{name}" not in text] == []
    assert list_options(*main.commands.values()) - set(OPTION.findall(text)) <= {"--help"}


def test_the_python_page_lists_every_public_name():
    assert set(leaqi_torch.__all__) - set(find_inline_code("docs/python.md")) == set()


def test_the_manual_names_the_default_encoders():
    assert {ENGLISH_ENCODER, MULTILINGUAL_ENCODER} <= set(find_inline_code("docs/finetuning.md"))


def test_the_changelog_starts_with_the_current_version():
    version = re.search(r'(?m)^version = "(.*)"', read_page("pyproject.toml"))[1]
    assert re.search(r"(?m)^## (.*)", read_page("CHANGELOG.md"))[1] == version

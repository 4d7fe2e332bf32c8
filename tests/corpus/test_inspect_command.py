import json
import subprocess
import sys

from click.testing import CliRunner

from leaqi_torch.cli.inspect import inspect
from leaqi_torch.corpus import inspect_corpus

ROWS = "Al I-PER I-PER\nBo O I-PER\nin O O\nRome I-LOC I-LOC\n\nOslo ? I-LOC\n"


def test_json(write):
    result = CliRunner().invoke(inspect, [str(write("a.txt", ROWS)), "--abstain", "?", "--json"])
    summary = json.loads(result.stdout)
    assert (summary["sentences"], summary["words"], summary["scheme"]) == (2, 5, "IO")
    assert summary["spans"] == {"LOC": 2, "PER": 1}
    assert summary["heuristic"] == {
        "spans": {"LOC": 1, "PER": 1},
        "abstentions": 1,
        "precision": 1 / 2,
        "recall": 1 / 3,
        "unknown_labels": [],
    }


def test_text(write):
    result = CliRunner().invoke(inspect, [str(write("a.txt", ROWS)), "--columns", "word,_,label"])
    assert "columns      word, _, label\n" in result.stdout
    assert "spans        LOC 2, PER 1\n" in result.stdout


def test_heuristic_tags_from_elsewhere(write):
    path = write("a.txt", ROWS.replace("?", "O"))
    heuristic = inspect_corpus(path, heuristic_tags=["B-CAT", "O", "O", "O", "B-LOC"]).heuristic
    assert (heuristic.precision, heuristic.recall, heuristic.unknown_labels) == (1, 1 / 3, ("CAT",))
    silent = inspect_corpus(path, heuristic_tags=[None] * 5).heuristic
    assert (silent.precision, silent.recall) == (None, 0)
    unlabelled = inspect_corpus(write("b.txt", "Hi Al"), heuristic_tags=["O", "B-PER"]).heuristic
    assert (unlabelled.spans, unlabelled.precision) == ({"PER": 1}, None)


def test_reading_needs_no_heavy_import():
    check = (
        "import sys, leaqi_torch.corpus; print({'torch', 'datasets', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
EXPECTED_OUTPUTS = {
    "quickstart": ["expert queries    100 ", "at 25 queries", "Span(start=", "epoch 1: ", "<mark"],
    "comparison": ["<svg", "Queries needed", "wrong: about ", "agreement 0."],
}


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_without_outputs_and_runs(path, tiny_encoder, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.setenv("LEAQI_NOTEBOOK_ENCODER", str(tiny_encoder))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert [text for text in EXPECTED_OUTPUTS[path.stem] if text not in outputs] == []

import json
import os
import stat

import pytest
from huggingface_hub import ModelCard

from leaqi_torch import Encoder, LeaqiError, TagSet, export_checkpoint
from leaqi_torch.corpus import WordSplitter
from leaqi_torch.export.directory import create_export_directory, write_card
from leaqi_torch.modeling.hub import ModelRevision
from leaqi_torch.modeling.model import LeaqiConfig


def export_file(path, name, overwrite=False):
    with create_export_directory(path, overwrite=overwrite) as directory:
        (directory / name).write_text(name)


def list_names(path):
    return sorted(file.name for file in path.iterdir())


def test_an_earlier_export_is_replaced_only_with_overwrite(tmp_path):
    export_file(tmp_path, "first")
    with pytest.raises(LeaqiError, match="--overwrite"):
        export_file(tmp_path, "second")
    export_file(tmp_path, "second", overwrite=True)
    assert list_names(tmp_path) == ["leaqi-export.json", "second"]


def test_other_files_are_never_replaced(tmp_path):
    export_file(tmp_path, "first")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(LeaqiError, match=r"notes\.txt, which no export wrote"):
        export_file(tmp_path, "second", overwrite=True)
    with pytest.raises(LeaqiError, match="Not a directory"):
        export_file(tmp_path / "notes.txt", "second", overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_failure_leaves_the_earlier_export(tmp_path):
    export_file(tmp_path / "out", "first")
    with pytest.raises(LeaqiError, match="Cannot write"):
        export_file(tmp_path / "out", "missing/second", overwrite=True)
    assert list_names(tmp_path) == ["out"]
    assert list_names(tmp_path / "out") == ["first", "leaqi-export.json"]


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_the_umask_decides_every_mode(trained, tmp_path, umask):
    previous = os.umask(umask)
    try:
        export_checkpoint(trained[1], tmp_path / "out")
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_the_card_escapes_labels_and_names_only_hub_models(tmp_path):
    labels = ("```", "a\n---\n# b", "<img src=x>", "{usage}")
    sources = [ModelRevision("org/model", "1"), ModelRevision("/home/me/model", "2", local=True)]
    config = LeaqiConfig(tagset=TagSet(labels), splitter=WordSplitter())
    write_card(tmp_path, config, Encoder(sources, device="cpu"), "onnx", "Run it.")
    card = ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.pipeline_tag) == (["org/model"], "token-classification")
    assert f"\n````json\n{json.dumps(labels)}\n````\n" in card.text

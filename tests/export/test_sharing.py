"""A shared checkpoint, in a directory and on a mock of the Hub that the real client talks to."""

import json
import shutil
import threading
from base64 import b64decode
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from flask import Flask, request
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file
from torch.nn.functional import normalize
from werkzeug.serving import make_server

from leaqi_torch import (
    BindingRules,
    Corpus,
    Gazetteer,
    LeaqiError,
    Tagger,
    export_checkpoint,
    export_fast,
    export_onnx,
    push_to_hub,
    read_corpus,
)
from leaqi_torch.cli import main
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.heuristics import Lexicon, ModelHeuristic, Regexes

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXT = "We met Nora Vance in London."


@pytest.fixture(scope="module")
def tagger(trained, reconfigure):
    """Each field that can hold words has one with ``Zyx``. The label PER is dropped."""
    tagger = trained[0].tagger
    heuristics = (
        BindingRules([("Zyxrule", "ORG"), ("builtin:ip", "LOC"), ("ZyxdroppedRule", "PER")]),
        Gazetteer({"Zyxcorp": "ORG", "London": "LOC", "Zyxdropped": "PER", "Zyxdropped2": "CITY"}),
        Regexes([("Zyx\\d", "ORG")]),
        Lexicon({"Zyxword": "B-ORG", "Zyxdropped3": "B-PER"}),
    )
    splitter = replace(tagger.splitter, abbreviations=("Mr.", "Zyx."), affix_cuts=(("", "zyx "),))
    model = reconfigure(tagger, heuristics=heuristics, splitter=splitter).model
    return Tagger(model.relabel(Relabelling({"PER": None})))


@pytest.fixture(params=["share", "onnx", "fast"])
def export(request):
    if request.param == "fast":
        options = {"data": Corpus.from_sentences([["London", "Zyxrule"]]), "epochs": 1}
        return lambda *arguments, **more: export_fast(*arguments, **options, **more)
    if request.param == "onnx":
        pytest.importorskip("onnxscript")
    return export_checkpoint if request.param == "share" else export_onnx


def run_share(*arguments):
    return CliRunner().invoke(main, ["share", *map(str, arguments)])


def test_a_run_is_shared_without_its_answers(
    trained, tmp_path, tmp_path_factory, read_snippet, find_files, monkeypatch
):
    result = run_share(trained[1], "--out", tmp_path)
    assert result.exit_code == 0 and "can read a gazetteer of" in result.stderr
    names = {path.name.split("-")[0] for path in tmp_path.iterdir()}
    assert names == {"README.md", "tagger.json", "heads", "encoder", "leaqi"}
    assert trained[0].tagger.difference.weight.any()
    assert not Tagger.load(tmp_path).difference.weight.any()
    assert not find_files(tmp_path, tmp_path_factory.getbasetemp())
    monkeypatch.chdir(tmp_path)
    exec(read_snippet(tmp_path), names := {})
    assert names["tagger"](TEXT) == trained[0].tagger(TEXT)


def test_several_finetuned_backbones_are_shared(
    finetuned_tagger, small_corpus, tmp_path, tmp_path_factory, find_files
):
    export_checkpoint(finetuned_tagger, tmp_path)
    texts = small_corpus.texts[:20]
    assert Tagger.load(tmp_path, precision="full")(texts) == finetuned_tagger(texts)
    assert not find_files(tmp_path, tmp_path_factory.getbasetemp())


def test_word_lists_are_disclosed_and_omit_dropped_labels(
    export, tagger, tmp_path, find_files, caplog
):
    export(tagger, tmp_path)
    card = ModelCard.load(tmp_path / "README.md")
    expected = (
        "1 binding rule; a gazetteer of 2 phrases; 1 regular expression; a lexicon of 1 word; "
        "2 abbreviations or word cuts"
    )
    assert expected in card.text and expected in caplog.text and "Zyx" not in card.text
    assert find_files(tmp_path, "zyxcorp") and not find_files(tmp_path, "zyxdropped")


def test_word_lists_can_be_left_out(export, tagger, tmp_path, find_files, caplog):
    export(tagger, tmp_path, word_lists=False)
    assert not [name for name in find_files(tmp_path, "zyx") if name.endswith((".json", ".md"))]
    assert "No word list." in (tmp_path / "README.md").read_text()
    assert "leaves out binding rules too: 1 here" in caplog.text
    assert {"tagger.json", "heuristics.json"} & set(find_files(tmp_path, "builtin:ip"))


def test_a_policy_without_its_lists_reads_hints_that_match_nothing(trained, reconfigure, tmp_path):
    assert run_share(trained[1], "--out", tmp_path, "--no-word-lists").exit_code == 0
    unlisted = reconfigure(trained[0].tagger, heuristics=(Gazetteer({"absent": "LOC"}),))
    expected = unlisted(TEXT, threshold=0.01)
    assert expected.spans and Tagger.load(tmp_path)(TEXT, threshold=0.01) == expected


def test_only_a_heuristic_model_on_the_hub_is_named(trained, reconfigure, tmp_path, find_files):
    local = ModelHeuristic("/home/zyx/model", lazy=True)
    public = ModelHeuristic("org/model", revision="a" * 40, lazy=True)
    tagger = reconfigure(trained[0].tagger, heuristics=(local, public))
    with pytest.raises(LeaqiError, match="from a local directory"):
        export_checkpoint(tagger, tmp_path)
    export_checkpoint(tagger, tmp_path, word_lists=False)
    assert find_files(tmp_path, "org/model") and not find_files(tmp_path, "/home/zyx")


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "project-v2"])
def test_radial_basis_centers_are_replaced(name, tmp_path):
    assert "has random features instead" in run_share(FIXTURES / name, "--out", tmp_path).stderr
    old, new = Tagger.load(FIXTURES / name), Tagger.load(tmp_path)
    assert new.policy.centers is None
    size = old.policy.dimension
    centers = normalize(old.policy.centers[:, :size])
    for key, tensor in load_file(next(tmp_path.glob("heads-*"))).items():
        if key.startswith("policy.") and tensor.ndim == 2 and tensor.shape[1] >= size:
            assert (normalize(tensor[:, :size]) @ centers.T).abs().le(0.9).all(), key
    text = read_corpus(FIXTURES / name / "train.tsv").unlabelled()
    tokens, linear = old.words(old.split(text)), old.policy.with_hidden_layer(0)
    with torch.no_grad():
        errors = [(p(tokens) - old.policy(tokens)).square().mean() for p in (new.policy, linear)]
    assert errors[0] < errors[1] / 5


def test_the_run_itself_is_never_replaced(trained):
    result = run_share(trained[1], "--out", trained[1], "--overwrite")
    assert "which no export wrote" in result.stderr
    assert run_share(trained[1]).exit_code == 2


def test_an_earlier_copy_is_replaced_only_with_overwrite(tagger, tmp_path):
    export_checkpoint(tagger, tmp_path / "a")
    assert "already holds" in run_share(tmp_path / "a", "--out", tmp_path / "a").stderr
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert run_share(tmp_path / "a", "--out", tmp_path / "b", "--overwrite").exit_code == 0


@pytest.fixture
def hub(monkeypatch):
    """One model, ``me/tagger``, with as much of the Hub's API as an upload uses."""
    app, model = Flask("hub"), SimpleNamespace(files=None, private=None, commits=0)

    @app.post("/api/repos/create")
    def create_repository():
        if request.headers.get("Authorization") != "Bearer right":
            return {"error": "Invalid username or password."}, 401
        exists = model.files is not None
        if not exists:
            private = request.json.get("private") or request.json.get("visibility") == "private"
            model.files, model.private = {".gitattributes": b""}, private
        return {"url": f"{request.host_url}me/tagger"}, 409 if exists else 200

    @app.get("/api/models/me/tagger")
    def get_info():
        if model.files is None:
            return {"error": "Repository not found"}, 404
        files = [{"rfilename": name} for name in model.files]
        return {"id": "me/tagger", "sha": "a" * 40, "private": model.private, "siblings": files}

    @app.post("/api/validate-yaml")
    def validate_card():
        return {}

    @app.post("/api/models/me/tagger/preupload/main")
    def prepare_upload():
        inline = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [file | inline for file in request.json["files"]]}

    @app.post("/api/models/me/tagger/commit/main")
    def create_commit():
        for line in map(json.loads, request.data.splitlines()):
            if line["key"] == "file":
                model.files[line["value"]["path"]] = b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del model.files[line["value"]["path"]]
        model.commits += 1
        return {"commitUrl": f"{request.host_url}me/tagger/commit/b", "commitOid": "b"}

    server = make_server("127.0.0.1", 0, app)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.port}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "right")
    yield model
    server.shutdown()


def test_an_upload_is_private_and_loads(trained, hub, tmp_path):
    result = run_share(trained[1], "--hub", "me/tagger")
    assert result.stdout == f"{constants.ENDPOINT}/me/tagger\n", result.stderr
    assert (hub.private, hub.commits) == (True, 1)
    for name, content in hub.files.items():
        assert name.startswith((".git", "README.md", "tagger.json", "heads-", "encoder-"))
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert b'Tagger.load("me/tagger")' in hub.files["README.md"]
    assert Tagger.load(tmp_path)(TEXT) == trained[0].tagger(TEXT)


def test_an_upload_replaces_only_an_earlier_taggers_files(tagger, hub):
    push_to_hub(tagger, "me/tagger", private=False)
    hub.files["LICENSE"], before = b"mine", set(hub.files)
    other = Tagger(
        tagger.model.replace(policy=tagger.policy.replace(weight=tagger.policy.weight * 2))
    )
    with pytest.raises(LeaqiError, match="exists and is public"):
        push_to_hub(other, "me/tagger", overwrite=True)
    with pytest.raises(LeaqiError, match="already holds a tagger"):
        push_to_hub(other, "me/tagger", private=False)
    push_to_hub(other, "me/tagger", private=False, overwrite=True)
    assert [name[:5] for name in sorted(before ^ set(hub.files))] == ["LICEN", "heads", "heads"]
    hub.files = {"README.md": b"another model"}
    with pytest.raises(LeaqiError, match="files other than a tagger's"):
        push_to_hub(other, "me/tagger", private=False, overwrite=True)
    assert hub.commits == 2


@pytest.mark.parametrize(("name", "token"), [("me/tagger", "wrong"), ("not a/name/", "right")])
def test_a_failed_upload_is_explained(tagger, hub, name, token):
    with pytest.raises(LeaqiError, match="Cannot upload"):
        push_to_hub(tagger, name, token=token)
    assert hub.files is None

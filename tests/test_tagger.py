import json
import shutil
from dataclasses import replace

import pytest

from leaqi_torch import BindingRules, Encoder, LeaqiError, Tagger
from leaqi_torch.modeling import checkpoint
from leaqi_torch.modeling.hub import ModelRevision


@pytest.fixture
def tagger(trained):
    return trained[0].tagger


@pytest.fixture
def directory(trained, tmp_path):
    return shutil.copytree(trained[1], tmp_path / "run")


def test_a_loaded_tagger_predicts_what_the_saved_one_did(tagger, directory, small_corpus):
    expected = tagger(small_corpus.texts)
    assert sum(len(prediction.spans) for prediction in expected) > 50
    assert Tagger.load(directory, device="cpu")(small_corpus.texts) == expected


def test_raw_text_is_cut_like_the_training_words(tagger):
    text = "  🚲 Vance, who left,\tsaw London."
    prediction = tagger(text)
    assert prediction.words == ["🚲", "Vance", ",", "who", "left", ",", "saw", "London", "."]
    assert "London" in [span.text for span in prediction.spans]
    assert all(text[s.start : s.end] == s.text and 0 < s.score <= 1 for s in prediction.spans)


def test_each_input_has_its_own_result(tagger):
    assert [p.words for p in tagger(["Nora", "rode", "home"])] == [["Nora"], ["rode"], ["home"]]
    assert [len(p.tags) for p in tagger([["Nora", "rode"], [], ["Port Ellis"]])] == [2, 0, 1]
    assert tagger("").tags == []
    assert tagger([]) == []
    assert [p.words for p in tagger([None, "Oban", float("nan")])] == [[], ["Oban"], []]
    with pytest.raises(LeaqiError, match="the column"):
        tagger({"id": [1], "text": ["Oban"]})


def test_tags_do_not_depend_on_the_rest_of_the_batch(tagger, small_corpus):
    texts = small_corpus.texts[:30]
    assert [tagger(text).tags for text in texts] == [p.tags for p in tagger(texts)]


def test_nothing_is_truncated(tagger):
    (prediction,) = tagger([["the"] * 1998 + ["in", "London"]])
    assert len(prediction.tags) == 2000
    assert prediction.spans[-1].text == "London"
    assert len(tagger("x" * 3000).tags) == 1


def test_a_tagger_loads_by_hub_id(tagger, directory, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--tagger"
    shutil.copytree(directory, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert Tagger.load("someone/tagger", device="cpu")("in London") == tagger("in London")


def test_a_failed_save_leaves_the_earlier_checkpoint(tagger, directory, monkeypatch):
    other = Tagger(tagger.model.replace(policy=tagger.policy.replace(weight=-tagger.policy.weight)))
    monkeypatch.setattr(checkpoint, "_copy_backbone", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        other.save(directory)
    assert Tagger.load(directory, device="cpu")("in London") == tagger("in London")


@pytest.mark.parametrize(
    ("pattern", "named"),
    [("tagger.json", "tagger.json"), ("heads-*", "heads-"), ("*/model.safetensors", "encoder-")],
)
def test_a_cut_off_part_is_named(directory, pattern, named):
    (path,) = directory.glob(pattern)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LeaqiError, match=f"damaged: .*{named}"):
        Tagger.load(directory)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade"),
        ({"heads": "../elsewhere.safetensors"}, "damaged"),
        ({"labels": ["PER"]}, "labels do not match"),
        ({"heuristics": [{"kind": "os.system"}]}, "Unknown kind"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(directory, change, message):
    path = directory / "tagger.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(LeaqiError, match=message):
        Tagger.load(directory)


def test_a_hub_encoder_is_pinned_and_copied_only_on_request(tagger, tmp_path):
    encoder = Encoder(source := ModelRevision("some/model", "f" * 40), device="cpu")
    model = tagger.model.replace(encoder=encoder)
    model.save_pretrained(tmp_path)
    assert Tagger.load(tmp_path).encoder.sources == [source]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_the_umask_decides_the_mode_of_the_weights(tagger, tmp_path):
    tagger.save(tmp_path)
    (tmp_path / "reference").touch()
    assert len({path.stat().st_mode for path in tmp_path.rglob("*") if path.is_file()}) == 1


def test_a_binding_rule_wins_inside_a_word_and_across_a_sentence_end(tagger, tmp_path):
    rules = BindingRules([(r"(?<=mini)Oban", "ORG"), (r"left\. Then London", "PER")])
    config = replace(tagger.model.config, heuristics=(*tagger.heuristics, rules))
    tagger.model.replace(config=config).save_pretrained(tmp_path)
    tagger = Tagger.load(tmp_path, device="cpu")
    spans = tagger("The miniOban ferry left. Then London won.").spans
    assert {("Oban", "ORG"), ("left. Then London", "PER")} <= {(s.text, s.label) for s in spans}
    assert tagger([["the", "miniOban"]])[0][1:3] == (["the", "miniOban"], ["O", "B-ORG"])

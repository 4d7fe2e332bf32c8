import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file
from transformers import BertConfig, BertForTokenClassification, BertModel, BertTokenizer

from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import ModelHeuristic, from_json, heuristic_ids, relabelled, to_json
from leaqi_torch.heuristics.portable import is_lightweight

VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "nora", "vance", "oslo", "##s"]
TAGS = ["O", "B-PER", "E-PER", "S-LOC"]
TAG_OF = {"nora": "B-PER", "vance": "E-PER", "oslo": "S-LOC", "[SEP]": "S-LOC", "##s": "S-LOC"}
TAGSET = TagSet(("LOC", "Person"))


def save_model(model, directory):
    model.save_pretrained(directory)
    BertTokenizer(vocab={token: i for i, token in enumerate(VOCAB)}).save_pretrained(directory)
    return directory


def create_config(**settings):
    return BertConfig(
        vocab_size=len(VOCAB),
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        max_position_embeddings=24,
        id2label=dict(enumerate(TAGS)),
        **settings,
    )


@pytest.fixture(scope="module")
def look_up_model(tmp_path_factory):
    """A model whose weights make it tag each subword as TAG_OF says."""
    model = BertForTokenClassification(create_config())
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights.fill_(name.endswith("LayerNorm.weight"))
        rows = [TAGS.index(TAG_OF.get(token, "O")) for token in VOCAB]
        model.bert.embeddings.word_embeddings.weight.copy_(torch.eye(4)[rows])
        model.classifier.weight.copy_(torch.eye(4))
    return save_model(model.half(), tmp_path_factory.mktemp("model"))


def tag_words(heuristic, *sentences):
    return TAGSET.names(heuristic_ids([heuristic], Corpus.from_sentences(sentences), TAGSET))


def test_words_take_their_first_subwords_renamed_tag(look_up_model):
    heuristic = ModelHeuristic(look_up_model, {"PER": "Person"})
    assert tag_words(
        heuristic, ["Noras", "Vance", "\u200b", "[SEP]", "Oslo", "Oslo"], [""], []
    ) == [
        *["B-Person", "I-Person", None, "O", "B-LOC", "B-LOC"],
        None,
    ]


@pytest.mark.parametrize("repeats", [4, 5, 500])
def test_long_sentences_are_tagged_to_the_end(look_up_model, repeats):
    heuristic = ModelHeuristic(look_up_model, {"PER": "Person"})
    words = ["the", "Noras", "Vance", "Oslo"] * repeats
    assert tag_words(heuristic, words) == ["O", "B-Person", "I-Person", "B-LOC"] * repeats


def test_confidence_is_the_probability_of_the_tag_and_of_those_merged_with_it(look_up_model):
    corpus = Corpus.from_sentences([["the", "\u200b"]])
    probabilities = torch.nn.functional.layer_norm(torch.eye(4)[0], [4]).softmax(0).tolist()
    _, plain = ModelHeuristic(look_up_model).tag_with_confidence(corpus, TAGSET)
    _, merged = ModelHeuristic(look_up_model, {"LOC": "O"}).tag_with_confidence(corpus, TAGSET)
    assert plain == pytest.approx([probabilities[0], float("nan")], abs=0.01, nan_ok=True)
    assert merged[0] == pytest.approx(probabilities[0] + probabilities[3], abs=0.01)


def test_label_map(look_up_model):
    words = ["Nora", "Oslo"]
    assert tag_words(ModelHeuristic(look_up_model), words) == [None, "B-LOC"]
    renamed = ModelHeuristic(look_up_model, {"PER": "O", "S-LOC": "B-Person"})
    assert tag_words(renamed, words) == ["O", "B-Person"]
    with pytest.raises(LeaqiError, match=r"names ORG, but the tags .* are O, B-PER"):
        ModelHeuristic(look_up_model, {"ORG": "LOC"})


def test_it_is_saved_as_data_follows_renames_and_loads_on_first_use(look_up_model, tmp_path):
    heuristic = ModelHeuristic(look_up_model, {"PER": "LOC", "LOC": "Person"})
    assert tag_words(heuristic, ["Nora", "Oslo"]) == ["B-LOC", "B-Person"]
    swapped = relabelled(heuristic, Relabelling({"LOC": "Person", "Person": "LOC"}), TAGSET)
    for loaded in swapped, from_json(to_json(swapped)):
        assert tag_words(loaded, ["Nora", "Oslo"]) == ["B-Person", "B-LOC"]
        assert not is_lightweight(loaded)
    missing = from_json(to_json(heuristic) | {"model": str(tmp_path / "moved")})
    with pytest.raises(LeaqiError, match=r"Cannot load .*moved"):
        tag_words(missing, ["Nora"])


def test_batches_agree_with_the_plain_model(tmp_path):
    torch.manual_seed(0)
    model = BertForTokenClassification(create_config(initializer_range=1.0)).eval()
    rows = [torch.randint(5, 9, (length,)).tolist() for length in [3, 9, 3, 1, 9, 14]]
    expected = [
        TAGS[best]
        for row in rows
        for best in model(torch.tensor([[2, *row, 3]])).logits[0, 1:-1].argmax(-1)
    ]
    corpus = Corpus.from_sentences([[VOCAB[i] for i in row] for row in rows])
    assert ModelHeuristic(save_model(model, tmp_path)).tag(corpus, TAGSET) == expected
    assert len(set(expected)) > 1


def test_unusable_models_are_refused(tmp_path):
    with pytest.raises(LeaqiError, match="Cannot load"):
        ModelHeuristic(tmp_path)
    with pytest.raises(LeaqiError, match="no trained tagging head"):
        ModelHeuristic(save_model(BertModel(create_config()), tmp_path / "encoder"))
    BertForTokenClassification(create_config()).save_pretrained(tmp_path / "bare")
    with pytest.raises(LeaqiError, match="tokenizer"):
        ModelHeuristic(tmp_path / "bare")


def test_a_hub_model_with_only_bin_weights_loads_and_no_conversion_is_asked_for(
    look_up_model, tmp_path, monkeypatch
):
    repository, commit = tmp_path / "models--someone--old", "0" * 40
    files = shutil.copytree(look_up_model, repository / "snapshots" / commit)
    torch.save(load_file(files / "model.safetensors"), files / "pytorch_model.bin")
    (files / "model.safetensors").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    asked = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    # The files come from the cache, but the loader believes that it is online.
    monkeypatch.setattr("transformers.modeling_utils.is_offline_mode", lambda: False)
    monkeypatch.setattr("transformers.modeling_utils.has_file", lambda *_, **__: False)
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda name, **_: asked.append(name)
    )
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    saved = to_json(ModelHeuristic("someone/old"))
    assert saved == {"kind": "model", "model": "someone/old", "label_map": {}, "revision": commit}
    (repository / "refs/main").write_text("1" * 40)
    assert tag_words(from_json(saved), ["Oslo"]) == ["B-LOC"]
    for thread in threading.enumerate():
        if "conversion" in thread.name:
            thread.join()
    assert asked == []


def test_bin_weights_that_hold_code_are_refused(look_up_model, tmp_path):
    class Code:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    directory = shutil.copytree(look_up_model, tmp_path / "model")
    (directory / "model.safetensors").unlink()
    torch.save({"weight": Code()}, directory / "pytorch_model.bin")
    with pytest.raises(LeaqiError, match="holds more than weights"):
        ModelHeuristic(directory)
    assert not (tmp_path / "ran").exists()

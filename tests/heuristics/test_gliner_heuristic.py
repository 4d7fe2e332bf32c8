"""`ModelHeuristic` on a tiny GLiNER model, which the real library builds, trains and runs."""

import json
import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from gliner import GLiNER, GLiNERConfig
from transformers import BertConfig, BertTokenizer

from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import ModelHeuristic, from_json, to_json

WORDS = ["the", "met", "nora", "new", "york", "person", "home", "town", ".", "##s"]
PROMPTS = ["person", "home town"]
TAGSET = TagSet(("HOME_TOWN", "PERSON"))
PHRASES = {"the": None, "met": None, "thes": None, "nora": "person", "new york": "home town"}


def generate_example(generator, phrase_count):
    words, spans = [], []
    for phrase in generator.choices(list(PHRASES), k=phrase_count):
        if PHRASES[phrase]:
            spans.append([len(words), len(words) + phrase.count(" "), PHRASES[phrase]])
        words += phrase.split()
    return {"tokenized_text": words, "ner": spans}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A model that has learnt PHRASES, and reads at most 48 subwords."""
    backbone, directory = tmp_path_factory.mktemp("backbone"), tmp_path_factory.mktemp("gliner")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}).save_pretrained(backbone)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 48}
    BertConfig(
        vocab_size=len(tokens), num_hidden_layers=1, num_attention_heads=2, **sizes
    ).save_pretrained(backbone)
    torch.manual_seed(0)
    config = GLiNERConfig(model_name=str(backbone), hidden_size=32, max_width=2, dropout=0.0)
    model = GLiNER.from_config(config.to_dict(), backbone_from_pretrained=False).train()
    optimizer, generator = torch.optim.Adam(model.parameters(), 3e-3), random.Random(0)
    collate = model._create_data_collator()
    for _ in range(150):
        examples = [generate_example(generator, generator.randint(1, 18)) for _ in range(8)]
        model(**collate(examples, entity_types=[PROMPTS[::-1]] * 8)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory


def test_spans_and_scores_are_the_librarys(checkpoint):
    text = "nora met the new york"
    expected = GLiNER.from_pretrained(checkpoint).predict_entities(text, PROMPTS[::-1])
    corpus = Corpus.from_sentences([text.split()])
    tags, confidence = ModelHeuristic(checkpoint).tag_with_confidence(corpus, TAGSET)
    assert tags == ["B-PERSON", "O", "O", "B-HOME_TOWN", "I-HOME_TOWN"]
    person, town = (span["score"] for span in expected)
    np.testing.assert_allclose(confidence, [person, np.nan, np.nan, town, town], rtol=1e-4)


def test_a_long_text_is_covered_in_windows(checkpoint):
    example = generate_example(random.Random(1), 500)
    corpus = Corpus.from_sentences([example["tokenized_text"], ["\u200b"], ["." * 999]])
    ids = TAGSET.ids(ModelHeuristic(checkpoint).tag(corpus, TAGSET))
    spans = TAGSET.find_spans(ids, corpus.sequence_offsets).tolist()
    expected = [[a, b + 1, int(label == "person")] for a, b, label in example["ner"]]
    assert [span for span in spans if span[1] < len(corpus) - 1] == expected


def test_the_label_map_sets_the_prompts_and_is_saved(checkpoint):
    heuristic = ModelHeuristic(checkpoint, {"home town": "O", "person": "PER"})
    corpus = Corpus.from_sentences([["new", "york", "met", "nora"]])
    for loaded in from_json(to_json(heuristic)), pickle.loads(pickle.dumps(heuristic)):
        assert loaded.tag(corpus, TagSet(("PER",))) == ["O", "O", "O", "B-PER"]


def test_too_many_labels_are_refused(checkpoint):
    tagset = TagSet(tuple(f"L{index}" for index in range(30)))
    with pytest.raises(LeaqiError, match="30 labels leave no space"):
        ModelHeuristic(checkpoint).tag(Corpus.from_sentences([["nora"]]), tagset)


def test_repository_code_is_not_executed(checkpoint, tmp_path):
    directory, marker = shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "executed"
    (directory / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    config = json.loads((directory / "gliner_config.json").read_text())
    config["encoder_config"]["auto_map"] = {"AutoModel": f"{directory}--custom.Model"}
    (directory / "gliner_config.json").write_text(json.dumps(config))
    with pytest.raises(LeaqiError, match="requires code from a model repository"):
        ModelHeuristic(directory)
    assert not marker.exists()


def test_weights_are_not_unpickled_freely(checkpoint, tmp_path):
    class Code:
        def __reduce__(self):
            return (tmp_path / "executed").touch, ()

    ignore = shutil.ignore_patterns("*.safetensors")
    directory = shutil.copytree(checkpoint, tmp_path / "model", ignore=ignore)
    torch.save({"weight": Code()}, directory / "pytorch_model.bin")
    with pytest.raises(LeaqiError, match="Weights only load failed"):
        ModelHeuristic(directory)
    assert not (tmp_path / "executed").exists()

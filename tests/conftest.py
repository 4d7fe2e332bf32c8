"""Small random encoders and a slice of the example corpus. Only `download` uses the network."""

import os
import string
import subprocess
import sys
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tensors here are too small to share out


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEAQI_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded_weights():
    """A test's random encoder is the same whichever tests ran before it."""
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def example():
    return Path(__file__).parents[1] / "data" / "example"


@pytest.fixture(scope="session")
def example_corpus(example):
    from leaqi_torch import read_corpus

    return read_corpus(example / "train.tsv")


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory, example_corpus):
    """The directory of a random BERT that knows the example's words, and spells out all others."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    letters = string.ascii_letters + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    tokens += [f"##{letter}" for letter in letters]
    tokens += sorted({word for word in example_corpus.words if word.isalpha()} - set(tokens))
    directory = tmp_path_factory.mktemp("tiny-bert")
    vocabulary = {token: i for i, token in enumerate(tokens)}
    BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(directory)
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=130,
    )
    model = BertModel(config)
    with torch.no_grad():
        embeddings = model.embeddings
        embeddings.position_embeddings.weight.mul_(0.2)
        # The one thing that this encoder has "learnt": which words begin with a capital.
        embeddings.word_embeddings.weight[[token[0].isupper() for token in tokens], :4] += 0.05
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def encoder(tiny_encoder):
    from leaqi_torch import Encoder

    return Encoder(tiny_encoder, device="cpu")


@pytest.fixture(scope="session")
def gazetteer(example):
    from leaqi_torch import Gazetteer

    return Gazetteer.read(example / "gazetteer.tsv")


@pytest.fixture(scope="session")
def small_corpus(example_corpus):
    return example_corpus.select(range(120))


@pytest.fixture(scope="session")
def trained(tmp_path_factory, example, small_corpus, gazetteer, encoder):
    """A finished run and its directory."""
    from leaqi_torch import train

    directory = tmp_path_factory.mktemp("trained")
    options = {"heuristics": [gazetteer], "encoder": encoder, "budget": 60}
    return train(small_corpus, test=example / "test.tsv", out=directory, **options), directory


@pytest.fixture
def server(monkeypatch):
    """A language model's endpoint, with OpenAI's key in the environment."""
    from chat_server import KEY, chat_server

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with chat_server() as server:
        yield server


@pytest.fixture(scope="session")
def download():
    """Fetches an encoder in a process that is online, and returns its Hub id."""

    def download_encoder(name):
        code = f"import leaqi_torch as l; l.Encoder({name!r}).load_weights().backbones[0].tokenizer"
        subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
        )
        return name

    return download_encoder

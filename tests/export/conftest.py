import logging
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from leaqi_torch import Encoder, Tagger, train


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """PyTorch logs every step of a trace, slowly, once pytest has given this logger a handler."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])


@pytest.fixture(scope="session")
def read_snippet():
    """Returns the Python example in a directory's README."""
    pattern = re.compile(r"```python\n(.*?)```", re.S)
    return lambda directory: pattern.search((directory / "README.md").read_text())[1]


@pytest.fixture(scope="session")
def run_without():
    """Runs code in a directory, in a process that cannot import these packages."""

    def run_code(packages, code, directory):
        blocker = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
        command = [sys.executable, "-c", blocker + code]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_code


@pytest.fixture(scope="session")
def find_files():
    """Returns the names of a directory's files that contain a text, in any case."""
    return lambda directory, text: [
        path.name
        for path in directory.rglob("*")
        if path.is_file() and str(text).lower().encode() in path.read_bytes().lower()
    ]


@pytest.fixture(scope="session")
def reconfigure():
    """Returns a tagger with the same weights and other fields of `LeaqiConfig`."""
    return lambda tagger, **fields: Tagger(
        tagger.model.replace(config=replace(tagger.model.config, **fields))
    )


@pytest.fixture(scope="session")
def plain_corpus(small_corpus):
    return replace(small_corpus, tags=[tag[2:] or "WORD" for tag in small_corpus.tags])


@pytest.fixture(scope="session")
def tiny_roberta(tmp_path_factory, small_corpus):
    """The directory of a random RoBERTa of one layer, whose subwords include their space."""
    from transformers import RobertaConfig, RobertaModel, RobertaTokenizer

    directory = tmp_path_factory.mktemp("tiny-roberta")
    tokenizer = RobertaTokenizer().train_new_from_iterator(small_corpus.texts, 2000)
    tokenizer.save_pretrained(directory)
    torch.manual_seed(0)
    config = RobertaConfig(
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=260,
    )
    RobertaModel(config).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def plain_tagger(plain_corpus, tiny_roberta):
    encoder = Encoder(tiny_roberta, device="cpu", precision="full")
    return train(plain_corpus, encoder=encoder, budget=40).tagger


@pytest.fixture(scope="session")
def finetuned_tagger(small_corpus, tiny_encoder, tiny_roberta, gazetteer, tmp_path_factory):
    """It has two backbones with different tokenizers, and runs only two layers of the first."""
    encoder = Encoder([f"{tiny_encoder}:2", tiny_roberta], device="cpu", precision="full")
    options = {"heuristics": [gazetteer], "budget": 60, "finetune": True, "epoch_count": 1}
    out = tmp_path_factory.mktemp("finetuned")
    train(small_corpus, encoder=encoder, heuristic_feature="portable", out=out, **options)
    return Tagger.load(out, device="cpu", precision="full")

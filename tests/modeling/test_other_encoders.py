"""Encoders as they are really published, and machines on which a fast path does not work."""

import io
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from leaqi_torch import Corpus, Encoder, FeatureCache, LeaqiError
from leaqi_torch.modeling import devices, quantization

TEXT = Corpus.from_sentences([["The", "ferry", "left", "London"], ["the"] * 300, ["Why", "?"]])


@pytest.fixture
def directory(tiny_encoder, tmp_path):
    return shutil.copytree(tiny_encoder, tmp_path / "encoder")


@pytest.fixture(scope="module")
def plain(tiny_encoder):
    return Encoder(tiny_encoder, device="cpu", precision="full").encode(TEXT)


def encode(directory, **options):
    return Encoder(directory, device="cpu", **options).encode(TEXT)


def test_a_directory_without_its_tokenizer_is_refused(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(LeaqiError, match="no tokenizer files"):
        encode(directory)


def test_weights_under_other_names_are_refused(directory):
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    renamed = {f"wrapped.{name}": tensor.clone() for name, tensor in weights.items()}
    safetensors.torch.save_file(renamed, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(LeaqiError, match="do not fit its config"):
        encode(directory)


def test_bin_weights_load_but_nothing_else_in_such_a_file_does(directory, plain):
    weights = {
        k: v.clone()
        for k, v in safetensors.torch.load_file(directory / "model.safetensors").items()
    }
    (directory / "model.safetensors").unlink()
    torch.save(weights, directory / "pytorch_model.bin")
    assert torch.equal(encode(directory, precision="full"), plain)
    torch.save(weights | {"extra": io.StringIO()}, directory / "pytorch_model.bin")
    with pytest.raises(LeaqiError, match="more than weights"):
        encode(directory)


def test_a_sentencepiece_model_serves_as_the_tokenizer(tmp_path, example_corpus):
    import sentencepiece

    with (tmp_path / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(example_corpus.texts),
            model_writer=file,
            vocab_size=300,
            minloglevel=2,
        )
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.DebertaV2Config(vocab_size=320, intermediate_size=32, **sizes)
    transformers.DebertaV2Model(config).save_pretrained(tmp_path)
    assert len(encode(tmp_path)[:4].unique(dim=0)) == 4


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("XLNetModel", {"d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 32}),
        ("T5EncoderModel", {"d_model": 32, "num_layers": 1, "num_heads": 2, "d_ff": 32}),
        ("DebertaModel", {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}),
    ],
)
def test_other_architectures(directory, encoder, kind, sizes):
    model = getattr(transformers, kind)
    model(
        model.config_class(vocab_size=len(encoder.backbones[0].tokenizer), **sizes)
    ).save_pretrained(directory)
    features = encode(directory)
    assert features.shape == (len(TEXT), 128) and features.isfinite().all()
    Encoder(directory, device="cpu").backbones[0].save(directory / "saved")
    torch.testing.assert_close(encode(directory / "saved"), features)


def test_a_slow_tokenizer_is_named(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()
    transformers.ByT5Tokenizer().save_pretrained(directory)
    with pytest.raises(LeaqiError, match="slow tokenizer"):
        encode(directory)


def test_a_gpu_without_bfloat16_gets_half_precision(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    assert devices.get_autocast_dtype(torch.device("cuda")) == torch.half


def test_a_cached_corpus_needs_no_writing(encoder, tmp_path, monkeypatch):
    def read_only(*_, **__):
        raise PermissionError

    cached = FeatureCache(tmp_path).get_features(encoder, TEXT)
    monkeypatch.setattr("leaqi_torch.modeling.feature_cache.FileLock", read_only)
    monkeypatch.setattr("os.utime", read_only)
    assert torch.equal(FeatureCache(tmp_path).get_features(encoder, TEXT), cached)


@pytest.mark.skipif(not quantization.has_onednn(), reason="this CPU has no AVX2")
def test_a_failing_fast_path_falls_back_to_float32(tiny_encoder, plain, monkeypatch, caplog):
    monkeypatch.setattr(quantization.Int8Linear, "forward", lambda *_: 1 / 0)
    torch.testing.assert_close(encode(tiny_encoder), plain, atol=0.01, rtol=0)
    assert "(division by zero); using float32" in caplog.text


def test_only_auto_falls_back_from_a_gpu_that_fails(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_probe_device", lambda _: "no kernel image")
    assert devices.choose_device("auto") == devices.CPU
    assert "using the CPU" in caplog.text
    with pytest.raises(LeaqiError, match=r"cuda does not work \(no kernel image"):
        devices.choose_device("cuda")


def test_batches_shrink_when_memory_runs_out(tiny_encoder, small_corpus, monkeypatch):
    encoder = Encoder(tiny_encoder, device="cpu")
    expected, forward = encoder.encode(small_corpus), encoder.backbones[0].forward

    def forward_small_batch(batch, runner):
        if len(batch.word_counts) > 2:
            raise torch.OutOfMemoryError
        return forward(batch, runner)

    monkeypatch.setattr(encoder.backbones[0], "forward", forward_small_batch)
    torch.testing.assert_close(encoder.encode(small_corpus), expected, atol=0.01, rtol=0)

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from leaqi_torch import Corpus, Encoder, LeaqiError
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.modeling import quantization
from leaqi_torch.modeling.batching import collate, get_output_positions, split_windows
from leaqi_torch.modeling.configuration import BackboneConfig
from leaqi_torch.modeling.devices import CPU
from leaqi_torch.modeling.token_features import Projection
from leaqi_torch.modeling.tokenization import Subwords, WordTokenizer

WORDS = ["Nora", "paid", "5.975,74", "for", "the", "boat", "."]


def create_corpus(*sentences):
    return Corpus.from_sentences(sentences)


@pytest.fixture(scope="module")
def byte_level(example_corpus):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    backend.train_from_iterator(example_corpus.texts, trainer)
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def test_features_are_pooled_as_documented(tiny_encoder):
    encoder = Encoder(tiny_encoder, device="cpu", precision="full")
    inputs = encoder.backbones[0].tokenizer(WORDS, is_split_into_words=True, return_tensors="pt")
    _, low, middle, top = (
        h[0] for h in encoder.backbones[0].transformer(**inputs, output_hidden_states=True)[-1]
    )
    features = encoder.encode(create_corpus(WORDS))
    assert inputs.word_ids().count(2) >= 6
    for word, row in enumerate(features):
        at = [i for i, owner in enumerate(inputs.word_ids()) if owner == word]
        expected = torch.cat([low[at].mean(0), top[at].mean(0), middle[at[0]], middle[at[-1]]])
        torch.testing.assert_close(row.float(), expected, atol=5e-3, rtol=0)


def test_split_words_get_the_ids_of_running_text(byte_level):
    expected = byte_level(" " + " ".join(WORDS), add_special_tokens=False).input_ids
    assert (
        WordTokenizer(byte_level, BackboneConfig())(create_corpus(WORDS)).ids.tolist() == expected
    )


def test_remembered_words_keep_their_ids_and_the_table_stays_small(byte_level, monkeypatch):
    monkeypatch.setattr("leaqi_torch.modeling.tokenization._MAX_CACHED_CHARACTERS", 20)
    used = WordTokenizer(byte_level, BackboneConfig())
    for words in WORDS[:2], WORDS, ["LONDON", "boat"], ["NORA", "PAID"]:
        found, fresh = (
            tokenizer(create_corpus(words))
            for tokenizer in (used, WordTokenizer(byte_level, BackboneConfig()))
        )
        assert found.ids.tolist() == fresh.ids.tolist()
        assert found.offsets.tolist() == fresh.offsets.tolist()
    assert "5.975,74" not in used.update_cache([])


def test_a_special_token_in_the_text_is_text(encoder, byte_level):
    vocabulary = [("<s>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *((c, -5.0) for c in "▁<>sa")]
    backend = Tokenizer(models.Unigram(vocabulary, unk_id=2))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    unigram = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    for tokenizer, word in (
        (encoder.backbones[0].tokenizer, "[SEP]"),
        (byte_level, "<s>"),
        (unigram, "<s>"),
    ):
        ids = WordTokenizer(tokenizer, BackboneConfig())(create_corpus([word])).ids
        assert len(ids) > 1
        assert set(ids.tolist()).isdisjoint(tokenizer.all_special_ids)


@pytest.mark.parametrize("odd", ["\u200b", "\ufe0f", "\u00ad", "", "x" * 3000, "1." * 1500])
def test_odd_words_get_one_vector_and_shift_nothing(encoder, odd):
    features = encoder.encode(create_corpus(["Nora", odd, "boat"])).float()
    plain = encoder.encode(create_corpus(["Nora", "the", "boat"])).float()
    assert len(features) == 3
    assert (features[[0, 2]] @ plain.T).argmax(1).tolist() == [0, 2]


def test_a_record_has_the_same_features_alone_and_in_company(encoder, small_corpus):
    together = encoder.encode(small_corpus)
    for record in 0, 7, 50:
        start, stop = small_corpus.record_word_offsets[record : record + 2]
        alone = encoder.encode(small_corpus.select([record]))
        torch.testing.assert_close(alone, together[start:stop], atol=2e-3, rtol=0)


@pytest.mark.skipif(not quantization.has_onednn(), reason="this CPU has no AVX2")
def test_int8_keeps_the_features(encoder, tiny_encoder, small_corpus):
    assert any(
        isinstance(m, quantization.Int8Linear)
        for m in encoder.backbones[0].get_runner(CPU, torch.int8).modules()
    )
    plain = Encoder(tiny_encoder, device="cpu", precision="full").encode(small_corpus).float()
    assert torch.cosine_similarity(encoder.encode(small_corpus).float(), plain).min() > 0.999


@pytest.mark.skipif(not quantization.has_onednn(), reason="this CPU has no AVX2")
def test_an_int8_layer_survives_an_outlier_channel_and_keeps_rows_apart():
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(64, 32).requires_grad_(False), torch.randn(200, 64)
    x[:, 3] = 80 + 5 * x[:, 3]
    layer = quantization.Int8Linear(linear, x[:40])
    assert (layer(x) - linear(x)).abs().mean() < 0.01
    assert torch.equal(layer(torch.cat([x[:1], 1000 * x]))[0], layer(x)[0])


def test_a_constant_dimension_gives_no_nan():
    features = torch.randn(50, 16).half()
    features[:, 5] = 0.25
    for sample in features, features[:1]:
        assert Projection.fit(sample.float(), 8, 0.1).project(features).isfinite().all()


def test_an_unknown_encoder_is_named(tmp_path):
    with pytest.raises(LeaqiError, match="no-such/encoder"):
        Encoder("no-such/encoder")
    with pytest.raises(LeaqiError, match=r"config\.json"):
        Encoder(tmp_path)


@pytest.mark.parametrize(
    "family", ["Bert", "Roberta", "MPNet", "DistilBert", "ModernBert", "Albert", "DebertaV2"]
)
def test_each_architecture_gives_the_features_of_transformers(family, byte_level, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "cls_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=600, intermediate_size=64, sep_token_id=2, initializer_range=0.2, **sizes, **ids
    )
    transformers.AutoModel.from_config(config).half().save_pretrained(tmp_path)
    byte_level.save_pretrained(tmp_path)
    corpus = create_corpus(WORDS * 9, WORDS, WORDS * 80)
    fast, full = (Encoder(tmp_path, device="cpu", precision=p) for p in ("fast", "full"))
    features = full.encode(corpus).float()
    assert torch.cosine_similarity(fast.encode(corpus).float(), features).mean() > 0.98

    [subwords], windows = full.tokenize(corpus)
    ids = torch.tensor([[0, *subwords.ids[: subwords.offsets[63]], 2]])
    states = full.backbones[0].transformer(input_ids=ids, output_hidden_states=True).hidden_states
    expected = states[2][0, 1 + subwords.offsets[:63]]
    torch.testing.assert_close(features[:63, 64:96], expected, atol=5e-3, rtol=1e-3)

    padded = full([collate(windows, subwords, CPU, pad=True)])
    torch.testing.assert_close(padded, features, atol=5e-3, rtol=1e-3)
    padded.square().sum().backward()
    assert sum(weight.grad is not None for weight in full.parameters()) > 10


def test_several_backbones_are_concatenated_and_may_be_cut_short(
    tiny_encoder, encoder, small_corpus
):
    both = Encoder(f"{tiny_encoder},{tiny_encoder}:1", device="cpu")
    first, second = both.encode(small_corpus).chunk(2, 1)
    assert torch.equal(first, encoder.encode(small_corpus))
    assert torch.equal(second[:, 32:64], first[:, :32])  # its top is the other's lowest layer
    assert Encoder.from_json(both.to_json()).name == both.name


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(
        st.lists(st.lists(st.integers(1, 24), min_size=1, max_size=40), max_size=4), min_size=1
    ).filter(any),
    st.booleans(),
)
def test_windows_give_each_word_its_own_subwords_once(records, context):
    sentences = [sentence for record in records for sentence in record]
    counts = [count for sentence in sentences for count in sentence]
    corpus = Corpus(
        words=["w"] * len(counts),
        sentence_offsets=compute_offsets(map(len, sentences)),
        record_offsets=compute_offsets(map(len, records)),
    )
    subwords = Subwords(
        np.repeat(np.arange(len(counts)), counts), compute_offsets(counts), [-1], [-2]
    )
    windows = split_windows(corpus, subwords.offsets, 60, context=context)
    assert (corpus.find_records(windows[:, 0]) == corpus.find_records(windows[:, 1] - 1)).all()
    assert get_output_positions(windows).tolist() == list(range(len(counts)))
    tokens, indices, offsets, _ = collate(windows, subwords, CPU, pad=True)
    assert tokens.position_ids.max() < 62
    assert tokens.input_ids[indices].tolist() == subwords.ids.tolist()
    assert offsets.diff().tolist() == counts

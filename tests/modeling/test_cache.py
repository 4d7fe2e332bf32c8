import errno
import os
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from leaqi_torch import Corpus, Encoder, FeatureCache, Features, LeaqiError
from leaqi_torch.modeling.token_features import Projection


def test_a_corpus_is_encoded_once(tmp_path, encoder, tiny_encoder, small_corpus):
    cache = FeatureCache(tmp_path)
    assert torch.equal(cache.get_features(encoder, small_corpus), encoder.encode(small_corpus))
    second = Encoder(tiny_encoder, device="cpu")
    assert len(cache.get_features(second, small_corpus.unlabelled())) == len(small_corpus)
    assert not second.backbones[0]._runners


def test_only_changed_records_are_encoded_again(tmp_path, encoder, small_corpus, monkeypatch):
    cache, stream, record_counts = FeatureCache(tmp_path), Encoder.stream, []
    cache.get_features(encoder, small_corpus)
    sentences = [list(words) for words in small_corpus.sentences()][::-1]
    sentences[5] = [*sentences[5], "250", "mg"]
    changed = Corpus.from_sentences([*sentences, ["New"], []])
    expected = encoder.encode(changed)

    def count_records(self, corpus, **options):
        record_counts.append(corpus.sentence_count)
        return stream(self, corpus, **options)

    monkeypatch.setattr(Encoder, "stream", count_records)
    assert torch.allclose(cache.get_features(encoder, changed), expected, atol=1e-2)
    assert record_counts == [2]


def test_a_second_run_reads_the_same_projection(tmp_path, encoder, small_corpus, monkeypatch):
    def project():
        features = Features(corpus=small_corpus, encoder=encoder, cache=FeatureCache(tmp_path))
        return features.projection.axes, features.get_vectors(features.corpus)

    expected = project()
    monkeypatch.delattr(Projection, "fit")
    assert all(map(torch.equal, project(), expected))


def test_the_key_covers_words_boundaries_and_weights(tmp_path, encoder, small_corpus):
    cache = FeatureCache(tmp_path)
    cache.get_features(encoder, small_corpus)
    one_record = replace(small_corpus, record_offsets=np.array([0, small_corpus.sentence_count]))
    assert not cache.contains(encoder, one_record)
    assert cache.contains(encoder, one_record, context=False)
    assert not cache.contains(encoder, replace(small_corpus, words=["x", *small_corpus.words[1:]]))
    changed = deepcopy(encoder).load_weights()
    assert cache.contains(changed, small_corpus)
    with torch.no_grad():
        next(changed.parameters()).add_(1)
    assert not cache.contains(changed, small_corpus)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:5000], lambda data: data[:900] + b"oops" + data[904:]],
    ids=["empty", "cut off", "overwritten"],
)
def test_a_damaged_entry_is_named_and_rebuilt(tmp_path, encoder, small_corpus, caplog, damage):
    cache = FeatureCache(tmp_path)
    whole = cache.get_features(encoder, small_corpus).clone()
    (entry,) = cache.list_entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert torch.equal(cache.get_features(encoder, small_corpus), whole)
    assert entry.name in caplog.text


def test_the_least_recently_used_entry_makes_room(tmp_path, encoder, small_corpus):
    a, b, c = (small_corpus.select(range(i, i + 40)) for i in (0, 40, 80))
    cache = FeatureCache(tmp_path, limit=int(0.8 * 2 * encoder.width * len(small_corpus)))
    for corpus in a, b:
        cache.get_features(encoder, corpus)
    for age, entry in enumerate(cache.list_entries()):
        os.utime(entry, (age, age))
    for corpus in a, c:
        cache.get_features(encoder, corpus)
    assert [cache.contains(encoder, corpus) for corpus in (a, b, c)] == [True, False, True]


def test_a_full_disk_leaves_nothing_behind(tmp_path, encoder, small_corpus, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LeaqiError, match="is full"):
        FeatureCache(tmp_path).get_features(encoder, small_corpus)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


def test_only_our_own_files_are_ever_deleted(tmp_path, encoder, small_corpus):
    theirs = [tmp_path / name for name in ("mine.npy", "film.part", f"{'a' * 32}.npy")]
    for path in theirs:
        with path.open("wb") as file:
            np.save(file, np.ones((9, 9), dtype=np.float16))
        os.utime(path, (0, 0))
    cache = FeatureCache(tmp_path, limit=1)
    for corpus in small_corpus.select([0]), small_corpus.select([1]):
        cache.get_features(encoder, corpus)
    (entry,) = cache.list_entries()
    cache.clear()
    assert [path.exists() for path in (*theirs, entry)] == [True, True, True, False]

"""Convert words to a backbone's token ids."""

import unicodedata
from array import array
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from leaqi_torch.corpus import Corpus, Ints
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.modeling.configuration import BackboneConfig

_MAX_CACHED_CHARACTERS = 2_000_000


class Subwords(NamedTuple):
    """A corpus as token ids. Every word has at least one."""

    ids: Ints
    offsets: Ints
    """Word ``w`` is ``ids[offsets[w] : offsets[w + 1]]``."""
    prefix: list[int]
    """With ``suffix``, the special tokens around each window."""
    suffix: list[int]


class WordTokenizer:
    """Tokenizes each distinct word once, as it would appear after a space in running text."""

    def __init__(self, tokenizer: Any, config: BackboneConfig) -> None:
        self._config = config
        self._cache: dict[str, bytes] = {}  # each word's ids, as int64
        self._cached_characters = 0
        backend = tokenizer.backend_tokenizer
        self.backend = backend.from_str(backend.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True  # a literal "[SEP]" is text
        unknown_id = tokenizer.unk_token_id
        self.unknown_id = (tokenizer.pad_token_id or 0) if unknown_id is None else unknown_id
        self.special_ids = set(tokenizer.all_special_ids) - {unknown_id}
        probe = self.backend.encode("a")
        content = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        self.prefix, self.suffix = probe.ids[: content[0]], probe.ids[content[-1] + 1 :]

    def __call__(self, corpus: Corpus) -> Subwords:
        words = _recase_headlines(corpus)
        pieces = list(map(self.update_cache(words).__getitem__, words))
        ids = np.frombuffer(bytearray().join(pieces), dtype=np.int64)
        return Subwords(ids, compute_offsets(map(len, pieces)) // 8, self.prefix, self.suffix)

    def update_cache(self, words: list[str]) -> dict[str, bytes]:
        """Return a table that holds these words. Only those that it lacked are tokenized."""
        if self._cached_characters > _MAX_CACHED_CHARACTERS:
            self._cache, self._cached_characters = {}, 0  # another thread may be reading the old
        cache = self._cache
        new_words = list(set(words).difference(cache))
        recased = list(map(self._recase, new_words))
        texts = [unicodedata.normalize("NFC", f" {word}") for word in recased]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        for word, spelling, encoding in zip(new_words, recased, encodings, strict=True):
            cache[word] = array("q", self._sanitize_ids(encoding.ids, spelling)).tobytes()
        self._cached_characters += sum(map(len, new_words))
        return cache

    def _recase(self, word: str) -> str:
        is_long = len(word) > self._config.max_acronym_length
        return word.title() if is_long and word.isupper() and word.isalpha() else word

    def _sanitize_ids(self, ids: list[int], word: str) -> list[int]:
        if not self.special_ids.isdisjoint(ids):  # unigram models hold "<s>" as an ordinary piece
            ids = self.backend.encode(" ".join(word), add_special_tokens=False).ids
        if len(ids) > (limit := self._config.max_subwords):
            return ids[: limit // 2] + ids[-limit // 2 :]
        return ids or [self.unknown_id]


def _recase_headlines(corpus: Corpus) -> list[str]:
    """Title-case upper-case sentences, which cased tokenizers split into fragments."""
    words = corpus.words
    for start, stop in pairwise(corpus.sentence_offsets.tolist()):
        if start < stop and words[(start + stop) // 2].islower():
            continue  # one word rules out most sentences
        if "".join(sentence := words[start:stop]).isupper():
            words = words.copy() if words is corpus.words else words
            words[start:stop] = [word.title() if word[:1].isalpha() else word for word in sentence]
    return words

"""Sentences of a corpus: their words, their text, and a smaller corpus made of some."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from leaqi_torch.corpus.corpus import Corpus, Ints, compute_offsets

_RUN_LENGTH = 4  # adjacent sentences are sampled together, so that they have context


def get_sentence_range(corpus: Corpus, position: int) -> range:
    """Return the positions of the sentence that contains ``position``."""
    sentence = corpus.find_sentences(np.array([position]))[0]
    return range(*corpus.sentence_offsets[sentence : sentence + 2].tolist())


def get_text(corpus: Corpus, words: range) -> str:
    """Return the text of ``words``, a range of positions in one record."""
    if not words:
        return ""
    text = corpus.texts[corpus.find_records(np.array([words.start]))[0]]
    return text[corpus.char_offsets[words.start, 0] : corpus.char_offsets[words.stop - 1, 1]]


def take_sentences(corpus: Corpus, sentences: Ints, words: int) -> Ints:
    """Return the shortest prefix of ``sentences`` that has at least ``words`` words."""
    lengths = np.diff(corpus.sentence_offsets)[sentences]
    return sentences[: 1 + np.searchsorted(lengths.cumsum(), words)]


def sample_sentences(corpus: Corpus, words: int, seed: int) -> Ints:
    """Return a sorted random sample of short runs of sentences, with about ``words`` words."""
    runs = np.random.default_rng(seed).permutation(corpus.sentence_count // _RUN_LENGTH + 1)
    order = np.argsort(runs[np.arange(corpus.sentence_count) // _RUN_LENGTH], kind="stable")
    return np.sort(take_sentences(corpus, order, words))


class Excerpt(NamedTuple):
    """A part of a corpus, or all of it."""

    corpus: Corpus
    positions: Ints
    """[word]: its position in the whole corpus; ascending."""

    @classmethod
    def whole(cls, corpus: Corpus) -> "Excerpt":
        return cls(corpus, np.arange(len(corpus)))

    def find(self, positions: Ints) -> Ints:
        """Convert positions in the whole corpus to the excerpt's, or to -1 if it lacks them."""
        found = self.positions.searchsorted(positions).clip(max=len(self.positions) - 1)
        return np.where(self.positions[found] == positions, found, -1)


def make_excerpt(corpus: Corpus, sentences: Ints) -> Excerpt:
    """Return the ascending ``sentences``, unlabelled. Adjacent ones of a record stay one record."""
    positions, bounds = corpus.get_positions(sentences), corpus.sentence_offsets
    indices = positions.tolist()
    opens_record = (np.diff(sentences, prepend=-2) > 1) | np.isin(sentences, corpus.record_offsets)
    part = replace(
        corpus,
        words=[corpus.words[i] for i in indices],
        sentence_offsets=compute_offsets(np.diff(bounds)[sentences]),
        record_offsets=np.append(np.flatnonzero(opens_record), len(sentences)),
        tags=None,
        source_spans=None,
        heuristic_tags=corpus.heuristic_tags and [corpus.heuristic_tags[i] for i in indices],
    )
    cuts, offsets = part.record_word_offsets, corpus.char_offsets[positions]
    texts = [
        get_text(corpus, range(indices[a], indices[b - 1] + 1)) for a, b in pairwise(cuts.tolist())
    ]
    offsets -= np.repeat(offsets[cuts[:-1], :1], np.diff(cuts), axis=0)
    return Excerpt(replace(part, raw_texts=texts, raw_offsets=offsets), positions)


def concatenate_corpora(first: Corpus, second: Corpus) -> Corpus:
    """Return the records of ``first`` and then those of ``second``."""
    parts = (first, second)
    tags = [tag for part in parts for tag in part.tags or [None] * len(part)]
    hints = [tag for part in parts for tag in part.heuristic_tags or [None] * len(part)]
    return replace(
        first,
        words=first.words + second.words,
        sentence_offsets=np.append(
            first.sentence_offsets, second.sentence_offsets[1:] + len(first)
        ),
        record_offsets=np.append(
            first.record_offsets, second.record_offsets[1:] + first.sentence_count
        ),
        sentences_are_guessed=first.sentences_are_guessed or second.sentences_are_guessed,
        heuristic_tags=hints if any(hints) else None,
        raw_texts=first.texts + second.texts,
        raw_offsets=np.concatenate([first.char_offsets, second.char_offsets]),
    ).with_gold(tags if any(tags) else None, first.gold_spans + second.gold_spans)

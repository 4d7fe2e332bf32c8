"""The pool of a large text that a budgeted run works on, drawn without encoding the text."""

import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, repeat

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.active_learning.apple_tasting import count_prior_duplicates
from leaqi_torch.corpus import Corpus, Ints
from leaqi_torch.heuristics import (
    ColumnHeuristic,
    Gazetteer,
    Heuristic,
    PredictionsHeuristic,
    heuristic_ids,
)
from leaqi_torch.heuristics.portable import is_lightweight
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.feature_cache import FeatureCache
from leaqi_torch.storage.label_schema import LabelSchema
from leaqi_torch.zero_shot.prompts import Prompter, get_category_words

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    """Sizes are in words."""

    max_unpooled_size: int = 260_000
    min_size: int = 100_000
    size_per_query: int = 50
    retrieved_share: float = 0.5
    """At most this share is retrieved by heuristics and label names. The rest is random."""
    max_record_size: int = 1000
    """Longer records are sampled in chunks."""
    screened_size: int = 2_000_000
    """How much text the heuristics search."""
    keywords_per_noun: int = 30
    max_keyword_frequency: float = 0.002
    """A more frequent word retrieves nothing, because the random sample has it."""

    def get_size(self, word_count: int, budget: int | None) -> int | None:
        """Return ``None`` if the run uses all of the text."""
        size = max(self.min_size, self.size_per_query * (budget or 0))
        is_large = word_count > max(size, self.max_unpooled_size)
        return size if is_large and budget is not None else None


@dataclass(frozen=True, kw_only=True)
class TextPool:
    source: Corpus
    origins: Ints
    """[pool record]: the offset of its text in the source's joined text."""
    is_random: NDArray[np.bool_]
    """[pool record]: whether it is in the random sample."""

    def find_in_source(self, corpus: Corpus, source: Corpus) -> Ints:
        """Return the positions in ``source`` of the pool's words, with which ``corpus`` begins."""
        bounds = corpus.record_word_offsets[: len(self.origins) + 1]
        offsets = corpus.char_offsets[: bounds[-1]] + self.origins.repeat(np.diff(bounds))[:, None]
        return source.find_words(offsets)[:, 0]


@dataclass(frozen=True)
class PoolSampler:
    config: PoolConfig
    schema: LabelSchema
    heuristics: Sequence[Heuristic]
    encoder: Encoder

    def draw_pool(
        self, source: Corpus, size: int, annotated: Mapping[str, int], needs_gold: bool
    ) -> tuple[Corpus, TextPool]:
        """Draw about ``size`` words, and add so many copies of each ``annotated`` text.

        The draw does not depend on the answers, so a resumed run has the same pool.
        """
        chunks = split_long_records(source, self.config.max_record_size, annotated)
        bounds, texts = chunks.record_word_offsets, chunks.texts
        has_tag = np.not_equal(np.array(source.tags, object), None) if needs_gold else None
        is_useful = np.diff(bounds if has_tag is None else np.append(0, has_tag.cumsum())[bounds])
        sizes: dict[str, int] = {}

        def fill_pool(records: Ints, share: float) -> set[str]:
            remaining = share * size - sum(sizes.values())
            for record in records[is_useful[records] > 0]:
                if remaining <= 0:
                    break
                if texts[record] not in sizes:
                    sizes[texts[record]] = int(bounds[record + 1] - bounds[record])
                    remaining -= sizes[texts[record]]
            return set(sizes)

        order = np.random.default_rng(0).permutation(chunks.record_count)
        random_texts = fill_pool(order, 1 - self.config.retrieved_share)
        # Annotations identify equal records by their occurrence, so take the first copies.
        copy_counts = Counter(fill_pool(np.append(self._retrieve(chunks, order), order), 1))
        copy_counts |= Counter(annotated)
        records = []
        for record, text in enumerate(texts):
            if copy_counts.get(text):
                copy_counts[text] -= 1
                records.append(record)
        corpus, firsts = chunks.select(records), bounds[records].clip(max=len(source) - 1)
        logger.info(
            f"%s has {len(source):,} words. Working on a pool of {len(corpus):,}: a random sample, "
            "and text that the heuristics and the label names point to.",
            source.reading.source,
        )
        origins = source.joined_offsets[firsts, 0] - chunks.char_offsets[firsts, 0]
        is_random = np.array([texts[record] in random_texts for record in records])
        return corpus, TextPool(source=source, origins=origins, is_random=is_random)

    def _retrieve(self, corpus: Corpus, order: Ints) -> Ints:
        """Rank records round-robin over the labels, and within a label over its phrases."""
        ranks, ranked, turns = np.argsort(order), [], []
        for records, labels, phrases in self._match(corpus, order), self._find_keywords(corpus):
            shuffled = np.argsort(ranks[records], kind="stable")
            varied = shuffled[np.argsort(count_prior_duplicates(phrases[shuffled]), kind="stable")]
            ranked.append(records[varied])
            turns.append(count_prior_duplicates(labels[varied]))
        return np.concatenate(ranked)[np.argsort(np.concatenate(turns), kind="stable")]

    def _match(self, corpus: Corpus, order: Ints) -> tuple[Ints, Ints, Ints]:
        """Return the record, label and phrase id of each span that fast heuristics find."""
        precomputed = ColumnHeuristic, PredictionsHeuristic
        fast = [h for h in self.heuristics if is_lightweight(h) or isinstance(h, precomputed)]
        sizes = np.diff(corpus.record_word_offsets)[order].cumsum()
        records = np.sort(order[: 1 + sizes.searchsorted(self.config.screened_size) if fast else 1])
        sample, tagset, ids = corpus.select(records), self.schema.tagset, dict[str, int]()
        tags = heuristic_ids(fast, sample, tagset, quiet=True)
        starts, ends, labels = tagset.find_spans(tags, sample.sequence_offsets).T
        phrases = (" ".join(sample.words[a:b]) for a, b in zip(starts, ends, strict=True))
        phrase_ids = np.fromiter((ids.setdefault(phrase, len(ids)) for phrase in phrases), np.int64)
        return records[sample.find_records(starts)], labels, phrase_ids

    def _find_keywords(self, corpus: Corpus) -> tuple[Ints, Ints, Ints]:
        """Return the same for each keyword in the corpus."""
        labels = dict(self._list_keywords()) if self.schema.spans else {}
        ids = {word: i for i, word in enumerate(labels)}
        ids = {word.capitalize(): i for word, i in ids.items()} | ids
        found = np.fromiter(map(ids.get, corpus.words, repeat(-1)), np.int32)
        positions = np.flatnonzero(found >= 0)
        frequencies = np.bincount(found[positions])[found[positions]] / len(corpus)
        positions = positions[frequencies < self.config.max_keyword_frequency]
        label_indices = np.fromiter(labels.values(), np.int64)[found[positions]]
        return corpus.find_records(positions), label_indices, found[positions].astype(np.int64)

    def _list_keywords(self) -> Iterator[tuple[str, int]]:
        """Yield each label's nouns, the encoder's instances of them, and words of its examples."""
        nouns = [get_category_words(*label) for label in self.schema.descriptions.items()]
        plurals = [(noun, label) for label, forms in enumerate(nouns) for noun in forms[1::2]]
        prompter = Prompter(self.encoder, FeatureCache())
        instances = prompter.find_instances(
            [noun for noun, _ in plurals], self.config.keywords_per_noun
        )
        for (_, label), words in zip(plurals, instances, strict=False):
            yield from zip(words, repeat(label))
        yield from ((noun, label) for label, forms in enumerate(nouns) for noun in forms)
        indices = {name: i for i, name in enumerate(self.schema.descriptions)} | {"": 0}
        examples = (e for h in self.heuristics if isinstance(h, Gazetteer) for e in h.examples())
        yield from ((max(p.split(), key=len), indices[n]) for p, n in examples if n in indices)


def split_long_records(corpus: Corpus, max_size: int, excluded: Container[str] = ()) -> Corpus:
    """Return the same words, with each long record divided between sentences into chunks."""
    bounds, starts = corpus.record_word_offsets, corpus.sentence_offsets[:-1]
    is_long = np.diff(bounds) > max_size
    is_long[is_long] = [corpus.texts[record] not in excluded for record in np.flatnonzero(is_long)]
    records = corpus.find_records(starts)
    chunk_indices = (starts - bounds[records]) // max_size
    if not len(cuts := np.flatnonzero(is_long[records] & (np.diff(chunk_indices, prepend=0) > 0))):
        return corpus
    record_offsets = np.sort(np.append(corpus.record_offsets, cuts))
    parents = np.sort(np.append(np.arange(corpus.record_count), records[cuts])).tolist()
    texts, spans, offsets = [], [], corpus.char_offsets.copy()
    word_ranges = pairwise(corpus.sentence_offsets[record_offsets].tolist())
    for parent, (first, stop) in zip(parents, word_ranges, strict=True):
        text = corpus.texts[parent]
        gold = corpus.gold_spans[parent] if corpus.has_source_spans else []
        if is_long[parent]:
            start, end = offsets[first, 0].item(), offsets[stop - 1, 1].item()
            inside = (s for s in gold if start <= s.start and s.end <= end)
            gold = [s._replace(start=s.start - start, end=s.end - start) for s in inside]
            text, offsets[first:stop] = text[start:end], offsets[first:stop] - start
        texts.append(text)
        spans.append(gold)
    chunks = replace(corpus, record_offsets=record_offsets, raw_texts=texts, raw_offsets=offsets)
    source_spans = spans if corpus.has_source_spans else None
    return replace(chunks, fields=None).with_gold(corpus.tags, source_spans)

"""Any tool's predictions, read from a file and aligned with the corpus by text."""

import logging
import unicodedata
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import regex

from leaqi_torch.corpus import NO_TAG, Corpus, Ints, ReadOptions, Source, Tags, TagSet
from leaqi_torch.corpus.corpus import compute_offsets, concatenate_ranges
from leaqi_torch.corpus.sources import read_predictions
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import Confidence, ScoringHeuristic

logger = logging.getLogger(__name__)

_INVISIBLE = regex.compile(r"[\s\p{Cc}\p{Cf}]+")


class PredictionsHeuristic(ScoringHeuristic):
    """Returns the source's labels wherever it has the corpus's text, and abstains elsewhere.

    ``label_map`` renames its labels to the task's, or to ``O``. Others keep their names.
    """

    def __init__(
        self,
        source: Source,
        label_map: Mapping[str, str] | None = None,
        *,
        read: ReadOptions | None = None,
    ) -> None:
        predicted, label_map = read_predictions(source, read), label_map or {}
        corpus, tagset, scores = predicted.corpus, predicted.tagset, predicted.scores
        self.name, self._has_spans = f"the predictions in {corpus.reading.source}", tagset.spans
        if not any(corpus.tags or ()):
            raise LeaqiError(f"{corpus.reading.source} holds no predictions. See `leaqi inspect`.")
        if unknown := label_map.keys() - tagset.labels:
            known = f"the labels of {self.name} are {', '.join(tagset.labels)}"
            raise LeaqiError(f"The label map names {min(unknown)}, but {known}.")
        ids = tagset.ids(corpus.tags or ())
        starts, ends, label_ids = tagset.find_spans(ids, corpus.sequence_offsets).T
        # One entry per span, then one for words outside spans, then one for unlabelled words.
        names = [label_map.get(label, label) for label in tagset.labels]
        self._labels = [*(names[index] for index in label_ids), "O", None]
        self._confidence = np.full(len(self._labels), np.nan, np.float32)
        if scores is not None and not any(abs(scores[starts] - 0.5) > 0.5):  # probabilities only
            self._confidence[: len(starts)] = scores[starts]
        entries = len(starts) + (ids == NO_TAG)
        entries[concatenate_ranges(starts, ends)] = np.arange(len(starts)).repeat(ends - starts)
        self._text, offsets = _normalize_text(corpus)
        self._character_entries = entries.repeat(np.diff(offsets))
        labelled_counts, self._origins = np.append(0, np.cumsum(ids != NO_TAG)), dict[str, int]()
        for first, stop in _list_passages(corpus):
            if labelled_counts[first] < labelled_counts[stop]:
                self._origins.setdefault(self._text[offsets[first] : offsets[stop]], offsets[first])

    def tag_with_confidence(self, corpus: Corpus, tagset: TagSet) -> tuple[Tags, Confidence]:
        """A word joins the first span that it overlaps."""
        origins, lengths = self._align_words(corpus)
        words = np.flatnonzero((origins >= 0) & (lengths > 0))
        characters = concatenate_ranges(origins[words], origins[words] + lengths[words])
        entries, firsts = np.full(len(corpus), -1), compute_offsets(lengths[words])[:-1]
        entries[words] = np.minimum.reduceat(self._character_entries[characters], firsts)
        tags = [self._labels[entry] for entry in entries.tolist()]
        logger.info(f"{len(tags) - tags.count(None):,} of {len(tags):,} words have {self.name}.")
        if self._has_spans and tagset.spans:
            prefixes = np.where(np.diff(entries, prepend=-1) == 0, "I-", "B-").tolist()
            tags = [t if t in ("O", None) else p + t for p, t in zip(prefixes, tags, strict=True)]
        return tags, self._confidence[entries]

    def _align_words(self, corpus: Corpus) -> tuple[Ints, Ints]:
        """Each word's start in the source's normalized text, or -1, and its length there."""
        (text, offsets), origins = _normalize_text(corpus), np.full(len(corpus), -1)
        for first, stop in _list_passages(corpus):
            if (origin := self._origins.get(text[offsets[first] : offsets[stop]])) is not None:
                view = origins[first:stop]
                np.copyto(view, offsets[first:stop] - offsets[first] + origin, where=view < 0)
        # A match extends both ways over sentences that the source did not split, like headlines.
        sentences = list(pairwise(corpus.sentence_offsets.tolist()))
        forward = [(first, stop, first - 1) for first, stop in sentences[1:]]
        backward = [(first, stop, stop) for first, stop in reversed(sentences[:-1])]
        for first, stop, neighbour in forward + backward:
            if origins[first] < 0 <= origins[neighbour]:
                starts = offsets[first:stop] + origins[neighbour] - offsets[neighbour]
                sentence = text[offsets[first] : offsets[stop]]
                if starts[0] >= 0 and self._text.startswith(sentence, starts[0]):
                    origins[first:stop] = starts
        return origins, np.diff(offsets)


def _normalize_text(corpus: Corpus) -> tuple[str, Ints]:
    """The text without whitespace, which is independent of word splitting, and word offsets."""
    forms = {w: _INVISIBLE.sub("", unicodedata.normalize("NFKD", w)) for w in set(corpus.words)}
    words = [forms[word] for word in corpus.words]
    return "".join(words), compute_offsets(map(len, words))


def _list_passages(corpus: Corpus) -> list[tuple[int, int]]:
    """Records and runs of up to three sentences, longest first so that duplicates differ."""
    bounds = corpus.sentence_offsets.tolist()
    runs = {run for length in (1, 2, 3) for run in zip(bounds, bounds[length:], strict=False)}
    runs.update(pairwise(corpus.record_word_offsets.tolist()))
    return sorted(runs, key=lambda run: (run[0] - run[1], run[0]))

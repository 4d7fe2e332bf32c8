"""Scores of predicted spans against every gold span, by exact character offsets."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.corpus import (
    Corpus,
    Ints,
    ReadOptions,
    Source,
    Span,
    Tagged,
    TagSet,
    read_corpus,
    resplit,
)
from leaqi_torch.corpus.corpus import JoinedSpans, compute_offsets, concatenate_ranges
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.differences import Mistake, Mistakes
from leaqi_torch.redaction import add_mentions
from leaqi_torch.tagger import Tagger

_MIN_BOOTSTRAP_RECORDS = 30
_THRESHOLDS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)


class Counts(NamedTuple):
    right: int
    predicted: int
    gold: int

    @property
    def precision(self) -> float:
        return self.right / max(1, self.predicted)

    @property
    def recall(self) -> float:
        return self.right / max(1, self.gold)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(1, self.predicted + self.gold)

    def to_json(self) -> dict[str, float]:
        shares = {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        return shares | {"support": self.gold}


class Coverage(NamedTuple):
    """The shares by which a redaction is judged. Labels and white space are ignored."""

    spans_covered: float
    """Of gold spans, those whose every character is in a predicted span."""
    texts_covered: float
    """Of labelled texts, those whose every gold span is covered."""
    other_words_masked: float
    """Of the words outside gold spans, those that a predicted span overlaps."""

    def __str__(self) -> str:
        line = "Fully covered: {:.1%} of gold spans, {:.1%} of texts; {:.1%} of other words masked"
        return line.format(*self)


class CoverageTarget(NamedTuple):
    threshold: float
    is_reached: bool
    scores: "Scores"


def bootstrap_f1(counts: Ints, seed: int = 0, resample_count: int = 1000) -> tuple[float, float]:
    """Return a 95% interval of F1. ``counts`` is [unit, 3]: right, predicted and gold spans."""
    rows, frequencies = np.unique(counts, axis=0, return_counts=True)
    random = np.random.default_rng(seed)
    totals = random.multinomial(len(counts), frequencies / len(counts), resample_count) @ rows
    low, high = np.quantile(2 * totals[:, 0] / totals[:, 1:].sum(1).clip(1), [0.025, 0.975])
    return float(low), float(high)


@dataclass(frozen=True, kw_only=True)
class Scores:
    metric: str
    """``f1`` for spans, ``accuracy`` for plain tags."""
    overall: Counts
    labels: dict[str, Counts]
    unseen_labels: tuple[str, ...]
    """Gold labels that the tagger lacks. Their spans count as missed."""
    target: CoverageTarget | None = None
    _corpus: Corpus = field(repr=False, compare=False)
    _gold: JoinedSpans = field(repr=False, compare=False)
    _predicted: JoinedSpans = field(repr=False, compare=False)

    @property
    def score(self) -> float:
        return self.overall.f1 if self.metric == "f1" else self.overall.recall

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the labels that occur in the gold or the predicted spans."""
        return sum(counts.f1 for counts in self.labels.values()) / max(1, len(self.labels))

    @cached_property
    def interval(self) -> tuple[float, float]:
        """A seeded 95% bootstrap interval of `score`, over records, or sentences if few."""
        corpus = self._corpus
        by_record = corpus.record_count >= _MIN_BOOTSTRAP_RECORDS
        units = np.unique(corpus.record_word_offsets) if by_record else corpus.sentence_offsets
        counts = [
            np.diff(np.sort(corpus.find_words(_to_array(spans))[:, 0]).searchsorted(units))
            for spans in (self._gold & self._predicted, self._predicted, self._gold)
        ]
        return bootstrap_f1(np.stack(counts, axis=1))

    @cached_property
    def coverage(self) -> Coverage:
        corpus, gold = self._corpus, _to_array(self._gold)
        in_gold, in_predicted, in_word = np.zeros((3, corpus.text_offsets[-1]), dtype=bool)
        in_gold[concatenate_ranges(*gold.T)] = True
        in_predicted[concatenate_ranges(*_to_array(self._predicted).T)] = True
        in_word[concatenate_ranges(*corpus.joined_offsets.T)] = True
        leaks = _contains_any(in_word & ~in_predicted, gold)
        leaking_texts = np.unique(corpus.text_offsets.searchsorted(gold[leaks, 0], side="right"))
        is_labelled = np.not_equal(np.array(corpus.tags, dtype=object), None)
        text_count = len(np.unique(corpus.find_records(np.flatnonzero(is_labelled))))
        others = corpus.joined_offsets[is_labelled & ~_contains_any(in_gold, corpus.joined_offsets)]
        return Coverage(
            int((~leaks).sum()) / len(gold) if len(gold) else 1.0,
            1 - len(leaking_texts) / text_count,
            int(_contains_any(in_predicted, others).sum()) / max(1, len(others)),
        )

    @cached_property
    def mistakes(self) -> Mistakes:
        corpus, group_end = self._corpus, 0
        groups: list[tuple[int, list[Span], list[Span]]] = []
        for start, end, label in sorted(self._gold ^ self._predicted):
            record = int(corpus.text_offsets.searchsorted(start, side="right")) - 1
            if start >= group_end:
                groups.append((record, [], []))
            group_end, origin = max(group_end, end), int(corpus.text_offsets[record])
            text = corpus.texts[record][start - origin : end - origin]
            side = groups[-1][1] if (start, end, label) in self._gold else groups[-1][2]
            side.append(Span(start - origin, end - origin, label, text))
        return Mistakes(Mistake.from_spans(corpus, *group) for group in groups)

    def to_json(self) -> dict[str, Any]:
        target = self.target and self.target._asdict() | {"scores": self.target.scores.to_json()}
        return {
            "metric": self.metric,
            "score": self.score,
            **self.overall.to_json(),
            "macro_f1": self.macro_f1,
            "interval": self.interval,
            **(self.coverage._asdict() if self.metric == "f1" else {}),
            "labels": {label: counts.to_json() for label, counts in self.labels.items()},
            "unseen_labels": self.unseen_labels,
        } | ({"target": target} if target else {})

    def __str__(self) -> str:
        width = max(map(len, [*self.labels, "overall"]))
        lines = [f"{'':{width}}  precision  recall      F1  support"]
        for name, c in [*self.labels.items(), ("overall", self.overall)]:
            shares = f"{100 * c.precision:9.1f}  {100 * c.recall:6.1f}  {100 * c.f1:6.1f}"
            lines.append(f"{name:{width}}  {shares}  {c.gold:7,}")
        if self.metric == "accuracy":
            lines[-1] = f"accuracy {self.score:.1%} of {self.overall.gold:,} words"
        low, high, macro = (100 * value for value in (*self.interval, self.macro_f1))
        lines.append(f"95% interval {low:.1f} to {high:.1f}; macro F1 {macro:.1f}")
        if self.metric == "f1":
            lines.append(str(self.coverage))
        if self.target:
            threshold, is_reached, other = self.target
            lines.append(
                f"Target coverage {'reached' if is_reached else 'not reached'} at --threshold "
                f"{threshold}: precision {other.overall.precision:.1%}, from "
                f"{self.overall.precision:.1%}\n{other.coverage}"
            )
        return "\n".join(lines + self.remarks())

    def remarks(self) -> list[str]:
        unseen = f"Never trained on, so counted as missed: {', '.join(self.unseen_labels)}."
        empty = "The scored data has no spans, so F1 is 0 whatever is predicted."
        return list(compress([unseen, empty], [self.unseen_labels, not self.overall.gold]))


def gold_tagset(gold: Corpus, tagset: TagSet) -> TagSet:
    """Return the tag set of ``gold``, or raise if a tagger of ``tagset`` cannot be scored on it."""
    source = gold.reading.source
    if not any(gold.tags or ()):
        raise LeaqiError(f"{source} has no gold labels to score against. See `leaqi inspect`.")
    own = TagSet.of(gold)
    if own.spans != tagset.spans:
        kinds = {True: "spans", False: "plain tags"}
        raise LeaqiError(
            f"{source} is labelled with {kinds[own.spans]}, but the tagger gives "
            f"{kinds[tagset.spans]}. Choose its label column with --columns or --label-column."
        )
    return own


def score(gold: Corpus, tagged: Tagged) -> Scores:
    """Compare spans by offsets and label name. ``tagged`` has the same texts, split in any way.

    A wrong span that overlaps an unlabelled word of ``gold`` is not counted.
    """
    metric = gold_tagset(gold, tagged.tagset).metric
    if tagged.corpus.texts != gold.texts:
        raise LeaqiError(f"The tagged texts differ from those of {gold.reading.source}.")
    expected, found = map(gold.join_labelled_spans, (gold.gold_spans, tagged.get_spans()))
    found -= gold.find_unlabelled_spans(found - expected)
    right, predicted, support = (
        Counter(label for _, _, label in spans) for spans in (expected & found, found, expected)
    )
    return Scores(
        metric=metric,
        overall=Counts(right.total(), predicted.total(), support.total()),
        labels={k: Counts(right[k], predicted[k], support[k]) for k in sorted(predicted | support)},
        unseen_labels=tuple(sorted(support.keys() - tagged.tagset.labels)),
        _corpus=gold,
        _gold=expected,
        _predicted=found,
    )


def _to_array(spans: JoinedSpans) -> Ints:
    return np.array([span[:2] for span in spans], dtype=np.int64).reshape(-1, 2)


def _contains_any(mask: NDArray[np.bool_], ranges: Ints) -> NDArray[np.bool_]:
    """Return whether ``mask`` has a true value in each of the [range, 2] ``ranges``."""
    totals = compute_offsets(mask)
    return totals[ranges[:, 1]] > totals[ranges[:, 0]]


def evaluate(
    tagger: Tagger | str | Path,
    data: Source,
    read: ReadOptions | None = None,
    *,
    threshold: float | None = None,
    redact: bool = False,
    target_coverage: float | None = None,
) -> Scores:
    """Score what ``tagger`` predicts on the test split of ``data``, or the one ``read`` names.

    With ``redact``, the predictions are the spans that redaction replaces.
    With ``target_coverage``, the result's ``target`` has the scores at the highest threshold
    that fully covers that share of the gold spans, or else at the lowest one tried.
    """
    if target_coverage is not None and not 0 < target_coverage <= 1:
        raise LeaqiError("--target-coverage is a share above 0 and at most 1, such as 0.95.")
    tagger = tagger if isinstance(tagger, Tagger) else Tagger.load(tagger)
    options = replace(read or ReadOptions(), splitter=tagger.splitter)
    gold = resplit(read_corpus(data, options, split="test"), tagger.splitter)
    gold_tagset(gold, tagger.tagset)
    vectors = tagger.words(corpus := tagger.split(gold.unlabelled())).vectors

    def score_at(threshold: float | None, cover: bool) -> Scores:
        tagged = tagger.tag(corpus, vectors, threshold=threshold, cover=cover)
        return score(gold, add_mentions(tagged, tagger.tagset.labels) if cover else tagged)

    scores = score_at(threshold, redact)
    if target_coverage is None:
        return scores
    for candidate in _THRESHOLDS:
        found = score_at(candidate, cover=True)
        if is_reached := found.coverage.spans_covered >= target_coverage:
            break
    return replace(scores, target=CoverageTarget(candidate, is_reached, found))

"""The results of a run: what it cost, and how well its tagger scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.special import betaincinv

from leaqi_torch.active_learning.audit import Audit
from leaqi_torch.corpus import NO_TAG, Ints, TagSet
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.evaluation.scores import Scores, bootstrap_f1
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.session import Session
from leaqi_torch.storage.annotation_store import Kind
from leaqi_torch.tagger import Tagger
from leaqi_torch.training.label_buffer import Origin
from leaqi_torch.training.task import Task

MIN_CHECK_SPANS = 30


@dataclass(frozen=True, kw_only=True)
class Point:
    """A point of the learning curve."""

    expert_queries: int
    score: float | None
    heuristic_labels: int
    sentences_shown: int
    """Distinct sentences that the expert had to read, which have ``words_read`` words."""
    words_read: int = 0
    spans_marked: int = 0
    words_seen: int
    """Distinct words that the policy has rolled in over."""

    @classmethod
    def measure(cls, session: Session, scores: dict[str, Scores]) -> Self:
        """The score is the first of ``scores``."""
        corpus, labels, learner = session.corpus, session.index.labels, session.update_learner()
        answers = [answer for answer in labels.answers.values() if answer.kind is not Kind.CHECK]
        asked = np.array([answer.position for answer in answers if answer.kind is Kind.ASKED])
        shown = corpus.find_sentences(asked)
        tags = np.full(len(corpus), NO_TAG)
        tags[[a.position for a in answers]] = labels.tagset.ids(a.tag for a in answers)
        lengths = np.diff(corpus.sentence_offsets)
        return cls(
            expert_queries=labels.query_count,
            score=next((split.score for split in scores.values()), None),
            heuristic_labels=len(learner.labels.find_positions(Origin.HEURISTIC)),
            sentences_shown=len(np.unique(shown)),
            words_read=int(lengths[np.unique(shown)].sum()),
            spans_marked=len(labels.tagset.find_spans(tags, corpus.sequence_offsets)),
            words_seen=int(lengths[learner.schedule.is_read].sum()),
        )


@dataclass(frozen=True, kw_only=True)
class Metrics:
    metric: str
    words: int
    curve: list[Point]
    """It ends with the finished run."""
    scores: dict[str, Scores]
    """By ``test`` and ``dev``. The curve is scored on the first of them that is there."""
    answers: dict[str, int]
    """By label, how many queries were answered with it."""
    unfound: list[str]
    """The labels that no answer, rule or given label has."""
    audit: list[Audit]
    settings: dict[str, Any]
    log_history: list[dict[str, float]]

    @classmethod
    def measure(
        cls,
        session: Session,
        scores: dict[str, Scores],
        curve: list[Point],
        budget: int | None,
        log_history: list[dict[str, float]],
    ) -> Self:
        """``curve`` has the points before the end."""
        labels, get_label = session.index.labels, session.index.schema.get_label
        counts = Counter(get_label(a.tag) for a in labels.answers.values() if a.kind is Kind.ASKED)
        found = set(map(get_label, labels.tagset.names(np.unique(labels.training_tags))))
        used = {"budget": budget, "encoder": session.encoder.name}
        return cls(
            metric=labels.tagset.metric,
            words=len(session.corpus),
            curve=[
                *(p for p in curve if p.expert_queries < labels.query_count),
                Point.measure(session, scores),
            ],
            scores=scores,
            answers={label: counts[label] for label in labels.tagset.labels},
            unfound=[label for label in labels.tagset.labels if label not in found],
            audit=session.update_learner().audit(),
            settings=asdict(session.settings) | used,
            log_history=log_history,
        )

    @property
    def score(self) -> float | None:
        return self.curve[-1].score

    @property
    def expert_queries(self) -> int:
        return self.curve[-1].expert_queries

    def to_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            **asdict(self.curve[-1]),
            **{name: value for name, value in vars(self).items() if name != "scores"},
            "scored_on": next(iter(self.scores), None),
            "curve": list(map(asdict, self.curve)),
            "audit": list(map(asdict, self.audit)),
            **{split: scores.to_json() for split, scores in self.scores.items()},
        }

    def __str__(self) -> str:
        end, name = self.curve[-1], "F1" if self.metric == "f1" else self.metric
        rows = [(f"{split} {name}", f"{100 * s.score:.1f}") for split, s in self.scores.items()]
        share = f"{end.expert_queries / self.words:.2%} of {self.words:,} words"
        rows.append(("expert queries", f"{end.expert_queries:,} ({share})"))
        remarks = dict.fromkeys(text for split in self.scores.values() for text in split.remarks())
        if end.expert_queries:
            rows += [
                ("kind of answer", self.settings["answers"]),
                ("sentences shown", f"{end.sentences_shown:,}"),
                ("words read", f"{end.words_read:,}"),
                ("spans marked", f"{end.spans_marked:,}"),
                ("answers by label", ", ".join(f"{k} {n:,}" for k, n in self.answers.items())),
            ]
        if end.expert_queries and self.unfound:
            remarks[
                f"Never found: {', '.join(self.unfound)}. No answer had such a label, so the "
                "tagger can only guess at it. List a few examples in --gazetteer FILE, or describe "
                "it in --labels FILE, and continue with --resume."
            ] = None
        rows += [("heuristic labels", str(row)) for row in self.audit]
        for point in self.curve[:-1]:
            rows.append((f"at {point.expert_queries:,} queries", f"{100 * (point.score or 0):.1f}"))
        return "\n".join([*(f"{label:17} {value}" for label, value in rows), *remarks])


@dataclass(frozen=True, kw_only=True)
class Check:
    """The score on the labelled check sentences, and its 95% interval."""

    sentences: int = 0
    spans: int = 0
    score: float | None = None
    """F1, or accuracy under plain tags. ``None`` with fewer than `MIN_CHECK_SPANS` spans."""
    low: float | None = None
    high: float | None = None

    @classmethod
    def measure(cls, session: Session, policy: Policy, task: Task) -> Self:
        """``task`` has the features of the session's excerpt."""
        index, excerpt, bounds = session.index, session.excerpt, session.corpus.sentence_offsets
        known = index.labels.tags
        gold = {bounds[s]: known[bounds[s] : bounds[s + 1]] for s in index.check_sentences}
        starts = np.array([start for start in sorted(gold) if NO_TAG not in gold[start]], np.int64)
        starts = starts[excerpt.find(starts) >= 0]
        sentences = excerpt.corpus.find_sentences(excerpt.find(starts))
        tags, _ = task.predict_tags(policy, index.rule_tags[excerpt.positions], sentences)
        ranges = pairwise(compute_offsets(len(gold[start]) for start in starts))
        pairs = [(gold[start], tags[a:b]) for start, (a, b) in zip(starts, ranges, strict=True)]
        return cls.estimate(pairs, task.tagset)

    @classmethod
    def estimate(cls, sentences: Sequence[tuple[Ints, Ints]], tagset: TagSet) -> Self:
        """``sentences`` are pairs of gold and predicted tags. The interval covers a bootstrap over
        sentences, whose errors correlate, and Clopper-Pearson's, which holds with few errors."""
        counts = np.zeros((len(sentences), 3), np.int64)
        for row, pair in zip(counts, sentences, strict=True):
            gold, found = ({*map(tuple, tagset.find_spans(tags, np.array([0])))} for tags in pair)
            row[:] = len(gold & found), len(found), len(gold)
        right, found_count, gold_count = counts.sum(0).tolist()
        if gold_count < MIN_CHECK_SPANS:
            return cls(sentences=len(counts), spans=gold_count)
        wrong = gold_count - right + (found_count - right) * tagset.spans
        low = float(betaincinv(right, wrong + 1, 0.025)) if right else 0
        high = float(betaincinv(right + 1, wrong, 0.975)) if wrong else 1
        if tagset.spans:  # convert from the Jaccard index
            low, high = 2 * low / (1 + low), 2 * high / (1 + high)
        low, *_, high = sorted([low, high, *bootstrap_f1(counts)])
        score = 2 * right / (gold_count + found_count)
        return cls(sentences=len(counts), spans=gold_count, score=score, low=low, high=high)

    def __str__(self) -> str:
        basis = f"{self.spans:,} spans in {self.sentences:,} sentences"
        if self.score is None or self.low is None or self.high is None:
            return f"too few for a figure: {basis}"
        return f"{100 * self.score:.1f} ({100 * self.low:.1f} to {100 * self.high:.1f}) on {basis}"


@dataclass(frozen=True)
class Run:
    """A finished run. Print it for a summary."""

    tagger: Tagger
    metrics: Metrics
    check: Check = field(default_factory=Check)
    label_files: tuple[Path, ...] = ()

    def __str__(self) -> str:
        files = ", ".join(map(str, self.label_files))
        rows = {"check": self.check.sentences and self.check, "labels": files}
        return "\n".join([str(self.metrics), *(f"{k:17} {v}" for k, v in rows.items() if v)])

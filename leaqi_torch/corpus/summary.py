"""How a source was interpreted, and how good its heuristic is."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from leaqi_torch.corpus.corpus import Corpus, Tags, TagSet
from leaqi_torch.corpus.options import ReadOptions
from leaqi_torch.corpus.sources import Source, read_corpus


@dataclass(frozen=True, kw_only=True)
class HeuristicSummary:
    """Scores are of exact spans, or of words under plain tags, where there are gold labels."""

    spans: dict[str, int]
    abstentions: int
    precision: float | None
    recall: float | None
    unknown_labels: tuple[str, ...]
    """Labels that the gold tags lack. Training and these scores treat them as abstentions."""


@dataclass(frozen=True, kw_only=True)
class Summary:
    source: str
    format: str
    columns: tuple[str, ...]
    origins: dict[str, str]
    scheme: str | None
    records: int
    sentences: int
    words: int
    labelled_words: int
    spans: dict[str, int]
    """Per label. Under plain tags each word is a span."""
    adjustments: dict[str, int]
    heuristic: HeuristicSummary | None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = {
            "source": self.source,
            "format": self.format,
            "columns": ", ".join(self.columns),
            "taken": ", ".join(f"{role} from {origin}" for role, origin in self.origins.items()),
            "scheme": self.scheme,
            "size": f"{self.words:,} words, {self.sentences:,} sentences",
            "records": f"{self.records:,}",
            "labelled": f"{self.labelled_words:,} words",
            "tags" if self.scheme == "plain" else "spans": _format_counts(self.spans),
        }
        if heuristic := self.heuristic:
            rows["heuristic"] = _format_counts(heuristic.spans) or "never fires"
            rows["abstains"] = f"at {heuristic.abstentions:,} words"
            rows["not in gold"] = ", ".join(heuristic.unknown_labels)
            for name, share in ("precision", heuristic.precision), ("recall", heuristic.recall):
                rows[name] = None if share is None else f"{share:.1%}"
        changes = (f"{change}: {count:,}" for change, count in self.adjustments.items())
        rows["adjusted"] = f"\n{'':13}".join(changes) or "nothing"
        return "\n".join(f"{name:13}{value}" for name, value in rows.items() if value)


def inspect_corpus(
    source: Source, options: ReadOptions | None = None, *, heuristic_tags: Tags | None = None
) -> Summary:
    """Summarise a source. ``heuristic_tags``, one per word, replace its heuristic column."""
    corpus = read_corpus(source, options)
    hints, reading = heuristic_tags or corpus.heuristic_tags, corpus.reading
    return Summary(
        source=reading.source,
        format=reading.format,
        columns=reading.columns,
        origins=dict(reading.origins),
        scheme=reading.scheme,
        records=corpus.record_count,
        sentences=corpus.sentence_count,
        words=len(corpus),
        labelled_words=len(corpus) - corpus.tags.count(None) if corpus.tags else 0,
        spans=dict.fromkeys(TagSet.of(corpus).labels, 0) | _count_spans(corpus),
        adjustments=dict(reading.adjustments),
        heuristic=_score_heuristic(corpus, hints) if hints else None,
    )


def _count_spans(corpus: Corpus) -> dict[str, int]:
    return Counter(sorted(span.label for spans in corpus.gold_spans for span in spans))


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{label} {count:,}" for label, count in counts.items())


def _score_heuristic(corpus: Corpus, hints: Tags) -> HeuristicSummary:
    hinted, labels = corpus.with_gold(hints, None), TagSet.of(corpus).labels
    gold, found = (one.join_labelled_spans(one.gold_spans) for one in (corpus, hinted))
    known = {span for span in found if span[2] in labels}
    judged = known - corpus.find_unlabelled_spans(known - gold)
    counts = dict(_count_spans(hinted))
    return HeuristicSummary(
        spans=counts,
        abstentions=hints.count(None),
        precision=len(found & gold) / len(judged) if judged else None,
        recall=len(found & gold) / len(gold) if gold else None,
        unknown_labels=tuple(sorted(counts.keys() - labels)) if corpus.tags else (),
    )

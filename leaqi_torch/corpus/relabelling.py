"""Labels renamed, merged or dropped."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from leaqi_torch.corpus.corpus import Corpus, Span, Tags, TagSet


@dataclass(frozen=True)
class Relabelling:
    names: Mapping[str, str | None]
    """Each changed label's new name, or ``None`` if it is dropped."""
    spans: bool = True

    def label(self, label: str) -> str | None:
        return self.names.get(label, label)

    def labels(self, labels: Iterable[str]) -> tuple[str, ...]:
        """In the same order, so that a rename moves no tag's id."""
        return tuple(dict.fromkeys(filter(None, map(self.label, labels))))

    def tagset(self, tagset: TagSet) -> TagSet:
        return replace(tagset, labels=self.labels(tagset.labels))

    def tag(self, tag: str | None) -> str | None:
        """A dropped span's words are outside spans; a dropped plain tag's word is unlabelled."""
        if not isinstance(tag, str):
            return tag
        prefixed = self.spans and tag not in self.names and tag[1:2] == "-"
        prefix, label = (tag[:2], tag[2:]) if prefixed else ("", tag)
        if (name := self.label(label)) is None:
            return "O" if self.spans else None
        return prefix + name

    def tags(self, tags: Iterable[str | None]) -> Tags:
        return list(map(cache(self.tag), tags))

    def corpus(self, corpus: Corpus) -> Corpus:
        if not self.names:
            return corpus
        spans = None
        if corpus.has_source_spans:
            spans = [self.relabel_spans(record) for record in corpus.gold_spans]
        declared = self.labels(corpus.reading.declared_labels)
        return replace(
            corpus,
            heuristic_tags=corpus.heuristic_tags and self.tags(corpus.heuristic_tags),
            reading=replace(corpus.reading, declared_labels=declared),
        ).with_gold(corpus.tags and self.tags(corpus.tags), spans)

    def relabel_spans(self, spans: Iterable[Span]) -> list[Span]:
        renamed = (span._replace(label=name) for span in spans if (name := self.label(span.label)))
        return list(dict.fromkeys(renamed))

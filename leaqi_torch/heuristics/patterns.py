"""Heuristics that match patterns in the text: regular expressions and spaCy patterns."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import regex

from leaqi_torch.corpus import Corpus, Tags, TagSet, read_text
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import import_optional

Match = tuple[int, int, str]
"""Start, exclusive end and label, in characters or in words."""

REGEX_TIMEOUT = 2.0
"""CPU seconds for one expression on one text, or per 100,000 characters of a longer text."""

_ABBREVIATION_END = re.compile(r"[^\W\d]\.$")
_PIPELINE_ATTRIBUTES = re.compile(r"_|DEP|ENT_\w+|LEMMA|MORPH|POS|TAG")


def remove_overlaps(matches: Iterable[Match]) -> list[Match]:
    """Disjoint matches in text order. The longest wins, then the leftmost, then the first."""
    ranked = sorted(matches, key=lambda match: (match[0] - match[1], match[0]))
    occupied, kept = bytearray(max((end for _, end, _ in ranked), default=0)), []
    for start, end, label in ranked:
        if not (occupied[start] or occupied[end - 1]):  # no longer match fits strictly inside
            occupied[start:end] = b"\1" * (end - start)
            kept.append((start, end, label))
    return sorted(kept)


def encode_matches(matches: Iterable[Match], word_count: int, tagset: TagSet) -> Tags:
    """Tag disjoint word matches. Other words are ``O``, or abstentions if there is no such tag."""
    tags: Tags = ["O" if "O" in tagset.tags else None] * word_count
    for start, end, label in matches:
        first, rest = (f"B-{label}", f"I-{label}") if tagset.spans else (label, label)
        tags[start:end] = [first] + [rest] * (end - start - 1)
    return tags


def _tag_whole_words(find: Callable[[str], list[Match]], corpus: Corpus, tagset: TagSet) -> Tags:
    """Tag the character matches that cover whole words, except for the full stop of ``Mr.``."""
    starts, ends = corpus.char_offsets.T.tolist()
    records = corpus.find_records(corpus.sequence_offsets[:-1]).tolist()
    aligned: list[Match] = []
    for record, (first, stop) in zip(records, pairwise(corpus.sequence_offsets), strict=True):
        origin, indices = starts[first], range(first, stop)
        if matches := find(corpus.texts[record][origin : ends[stop - 1]]):
            firsts = {starts[i] - origin: i for i in indices}
            abbreviations = (i for i in indices if _ABBREVIATION_END.search(corpus.words[i]))
            stops = {ends[i] - origin - 1: i + 1 for i in abbreviations}
            stops |= {ends[i] - origin: i + 1 for i in indices}
            aligned += [
                (firsts[start], stops[end], label)
                for start, end, label in matches
                if start in firsts and end in stops
            ]
    return encode_matches(remove_overlaps(aligned), len(corpus), tagset)


def compile_regex(pattern: str) -> Callable[[str], Iterator[tuple[int, int]]]:
    """A function that yields the offsets of the non-blank matches, less surrounding whitespace."""
    if not isinstance(pattern, str):  # a compiled pattern's flags would be lost in a checkpoint
        raise LeaqiError(f"Give {pattern!r} as a string, with any flags inline, as in (?i).")
    try:
        compiled = regex.compile(pattern)
    except regex.error as error:
        raise LeaqiError(f"Correct the regular expression {pattern}: {error}.") from error

    def find_offsets(text: str) -> Iterator[tuple[int, int]]:
        timeout = REGEX_TIMEOUT * max(1, len(text) / 100_000)
        try:
            matches = list(compiled.finditer(text, timeout=timeout))
        except TimeoutError:
            raise LeaqiError(
                f"The regular expression {pattern} exceeded its timeout of {timeout:g} seconds on "
                f"the text that starts {text[:40]!r}. Rewrite it so that a repeated part can "
                "match in only one way, or make the repeat possessive, as in ++."
            ) from None
        for match in matches:
            if stripped := match[0].strip():
                start = match.end() - len(match[0].lstrip())
                yield start, start + len(stripped)

    return find_offsets


class Regexes:
    """Tags matches of ``(pattern, label)`` rules that cover whole words; the longest wins."""

    name = "the regular expressions"
    _compile = staticmethod(compile_regex)

    def __init__(self, rules: Iterable[Sequence[str]]) -> None:
        self._rules = [[pattern, label] for pattern, label in rules]
        self._finders = [(self._compile(pattern), label) for pattern, label in self._rules]
        self.labels = tuple(sorted({label for _, label in self._rules}))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rules,)

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        return _tag_whole_words(self._find_matches, corpus, tagset)

    def _find_matches(self, text: str) -> list[Match]:
        return [(*offsets, label) for find, label in self._finders for offsets in find(text)]

    def to_data(self) -> dict[str, Any]:
        return {"rules": self._rules}


class SpacyPatterns:
    """Matches ``{"label": ..., "pattern": ...}`` rules on spaCy's English tokens."""

    def __init__(
        self, patterns: Iterable[Mapping[str, Any]], *, name: str = "the spaCy patterns"
    ) -> None:
        spacy = import_optional("spacy", "spaCy patterns")
        self.name, self._nlp = name, spacy.blank("en")
        self._token_matcher = spacy.matcher.Matcher(self._nlp.vocab, validate=True)
        self._phrase_matcher = spacy.matcher.PhraseMatcher(self._nlp.vocab)
        self._patterns: list[dict[str, Any]] = []
        for number, pattern in enumerate(patterns, start=1):
            self._add_rule(pattern, f"{name}, pattern {number}")

    @classmethod
    def read(cls, path: str | Path, encoding: str | None = None) -> Self:
        """Read a JSON Lines file of patterns, as spaCy's entity ruler and Prodigy do."""
        patterns, advice = cls([], name=str(path)), "Write one pattern object per line."
        for number, line in enumerate(read_text(path, encoding).split("\n"), start=1):
            location = f"{path}, line {number}"
            try:
                if line.strip():
                    patterns._add_rule(json.loads(line), location)
            except json.JSONDecodeError as error:
                raise LeaqiError(f"{location}: not JSON ({error.msg}). {advice}") from error
        if not patterns:
            raise LeaqiError(f"{path} has no patterns. {advice}")
        return patterns

    def __len__(self) -> int:
        return len(self._patterns)

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(sorted({pattern["label"] for pattern in self._patterns}))

    def _add_rule(self, rule: Any, location: str) -> None:
        match rule:
            case {"label": str(label), "pattern": str(phrase)} if label and phrase:
                self._phrase_matcher.add(label, [self._nlp.make_doc(phrase)])
            case {"label": str(label), "pattern": list(tokens)} if label and tokens:
                keys = (key.upper() for token in tokens if isinstance(token, dict) for key in token)
                if attribute := next(filter(_PIPELINE_ATTRIBUTES.fullmatch, keys), None):
                    raise LeaqiError(
                        f"{location}: the attribute {attribute} needs a trained or custom spaCy "
                        "pipeline. Use attributes of the text itself, such as LOWER or SHAPE."
                    )
                try:
                    self._token_matcher.add(label, [tokens])
                except (ValueError, re.error) as error:
                    detail = " ".join(str(error).split())
                    raise LeaqiError(f"{location}: spaCy rejects the pattern. {detail}") from error
            case _:
                example = '{"label": "ORG", "pattern": [{"LOWER": "acme"}]}'
                raise LeaqiError(f"{location}: expected an object such as {example}.")
        self._patterns.append({"label": label, "pattern": rule["pattern"]})

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        return _tag_whole_words(self._find_matches, corpus, tagset)

    def _find_matches(self, text: str) -> list[Match]:
        doc, matchers = self._nlp.tokenizer(text), (self._token_matcher, self._phrase_matcher)
        spans = (span for match in matchers if len(match) for span in match(doc, as_spans=True))
        return [(span.start_char, span.end_char, span.label_) for span in spans]

    def to_data(self) -> dict[str, Any]:
        return {"patterns": self._patterns}

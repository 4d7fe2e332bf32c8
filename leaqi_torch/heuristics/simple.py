"""Heuristics that wrap a data column, a random generator, a function or a keyphrase extractor."""

import sys
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from math import ceil

import numpy as np

from leaqi_torch.corpus import Corpus, Tags, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import get_implied_label, import_optional
from leaqi_torch.heuristics.gazetteer import Gazetteer


class ColumnHeuristic:
    """The corpus's own heuristic column."""

    name = "the heuristic column"

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        if corpus.heuristic_tags is None:
            advice = "Name one, as in --columns word,heuristic,label."
            raise LeaqiError(f"{corpus.reading.source} has no heuristic column. {advice}")
        return corpus.heuristic_tags


@dataclass(frozen=True)
class RandomHeuristic:
    """Uniformly random tags: the paper's ablation with an uninformative heuristic."""

    seed: int = 0
    name = "the random heuristic"

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        generator = np.random.default_rng(self.seed)
        return tagset.names(generator.integers(len(tagset), size=len(corpus)))


class FunctionHeuristic:
    """A function from a sentence's words to one tag per word; ``None`` abstains."""

    def __init__(self, function: Callable[[list[str]], Sequence[str | None]]) -> None:
        self.function = function
        self.name = f"the function {getattr(function, '__name__', function)}"

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        tags: Tags = []
        for words in map(list, corpus.sentences()):
            value = self.function(words)
            if isinstance(value, str) or not isinstance(value, Sized) or len(value) != len(words):
                raise LeaqiError(
                    f"{self.name} returned {value!r} for the {len(words)} words {words}. "
                    "Return a list with one tag or None for each word."
                )
            tags.extend(value)
        return tags


class Keyphrases:
    """Tags every mention of each record's best YAKE phrases, ``density`` phrases per word.

    ``language`` is the two-letter code that selects the stop words.
    """

    name = "the keyphrase extractor"

    def __init__(
        self, label: str | None = None, *, language: str = "en", density: float = 0.2
    ) -> None:
        self.label, self.density = label, density
        yake = import_optional("yake", "Keyphrases")
        self._extractor = yake.KeywordExtractor(lan=language, top=sys.maxsize, dedup_lim=1.0)

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        advice = "Give one, as in --keyphrases LABEL=en."
        label, tags = self.label or get_implied_label(tagset, self.name, advice), []
        for index, text in enumerate(corpus.texts):
            record = corpus.select([index])
            best = self._extractor.extract_keywords(text)[: ceil(self.density * len(record))]
            tags += Gazetteer((phrase, label) for phrase, _ in best).tag(record, tagset)
        return tags

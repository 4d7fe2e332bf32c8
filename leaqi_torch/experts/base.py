"""The expert protocol, and the experts that are a function or gold labels."""

from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from leaqi_torch.corpus import Corpus, Ints, TagSet
from leaqi_torch.corpus.excerpts import get_text
from leaqi_torch.errors import LeaqiError


class Answers(NamedTuple):
    """The expert's tag ids for some words; ``NO_TAG`` skips a word."""

    positions: Ints
    tags: Ints


class Expert(Protocol):
    """The author of its annotations is its ``name``, or else the name of its class."""

    def answer(self, corpus: Corpus, tagset: TagSet, positions: Ints) -> Iterator[Answers]:
        """Answer for each position once, in any order, yielding answers as they arrive."""
        ...


@runtime_checkable
class InteractiveExpert(Protocol):
    """People, who add to the annotation index from other threads and at their own pace."""

    def wait_for_answers(self) -> None:
        """Offer the learner's open questions, and block until it should learn again."""


@dataclass(frozen=True, kw_only=True)
class Question:
    """A sentence, and the words in it to tag."""

    words: tuple[str, ...]
    text: str
    """The sentence as it stands in the source."""
    asked: tuple[int, ...]
    """Ascending indices into ``words``. For a sentence answer, these are all of them."""


def build_questions(corpus: Corpus, positions: Ints) -> Iterator[tuple[Ints, Question]]:
    """Yield the ``positions`` in each sentence that has any, with its question."""
    ordered = np.unique(positions)
    sentences, firsts = np.unique(corpus.find_sentences(ordered), return_index=True)
    for sentence, asked in zip(sentences, np.split(ordered, firsts)[1:], strict=True):
        start, stop = corpus.sentence_offsets[sentence : sentence + 2].tolist()
        words, text = tuple(corpus.words[start:stop]), get_text(corpus, range(start, stop))
        yield asked, Question(words=words, text=text, asked=tuple((asked - start).tolist()))


class CallableExpert:
    """Calls a function once per sentence for one tag per asked word; ``None`` skips a word."""

    def __init__(self, function: Callable[[Question], Sequence[str | None]]) -> None:
        self.function = function
        self.name = f"the function {getattr(function, '__name__', type(function).__name__)}"

    def answer(self, corpus: Corpus, tagset: TagSet, positions: Ints) -> Iterator[Answers]:
        allowed = (*tagset.tags, None)
        for asked, question in build_questions(corpus, positions):
            tags = self.function(question)
            is_list = isinstance(tags, Sized) and not isinstance(tags, str)
            if not (is_list and len(tags) == len(asked) and all(tag in allowed for tag in tags)):
                raise LeaqiError(
                    f"The expert returned {tags!r} for the words {list(question.asked)} of "
                    f"{question.text!r}. Return a list that holds, for each asked word, None or "
                    f"one of {', '.join(tagset.tags)}."
                )
            yield Answers(asked, tagset.ids(tags))


class GoldExpert:
    """Simulates a person: answers with each position's gold tag, and skips unlabelled words."""

    name = "gold labels"

    def __init__(self, tags: Sequence[str | None]) -> None:
        self.tags = tags

    def answer(self, corpus: Corpus, tagset: TagSet, positions: Ints) -> Iterator[Answers]:
        tags = self.get_tags(corpus)
        yield Answers(positions, tagset.ids(tags[position] for position in positions.tolist()))

    def get_tags(self, corpus: Corpus) -> Sequence[str | None]:
        if len(corpus) != len(self.tags):
            raise LeaqiError(
                f"The expert holds {len(self.tags):,} gold tags but the corpus has "
                f"{len(corpus):,} words. Give it the tags of the corpus it is asked about."
            )
        return self.tags

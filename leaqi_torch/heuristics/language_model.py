"""A language model as the heuristic, with a budget of sentences."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import numpy as np

from leaqi_torch.corpus import Corpus, Ints, Tags, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.base import Answers, build_questions
from leaqi_torch.experts.chat import ChatModel
from leaqi_torch.experts.prompt import build_span_prompt, build_word_prompt

DEFAULT_SENTENCES = 500
MAX_SENTENCE_WORDS = 300

Sentence = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Replies:
    """A model's tags for some sentences, as a heuristic that abstains on all others."""

    model: str
    tags: Mapping[Sentence, Tags]

    @property
    def name(self) -> str:
        return f"the model {self.model}"

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        return [tag for s in corpus.sentences() for tag in self.tags.get(s) or [None] * len(s)]

    def select_unsent(self, corpus: Corpus, sentences: Ints) -> Ints:
        """Those of ``sentences`` that have no reply, less duplicates and overlong ones."""
        words, firsts = list(corpus.sentences()), dict[Sentence, int]()
        for index in sentences.tolist():
            if words[index] not in self.tags and len(words[index]) <= MAX_SENTENCE_WORDS:
                firsts.setdefault(words[index], index)
        return np.fromiter(firsts.values(), dtype=np.int64)


class LanguageModelHeuristic(ChatModel):
    """Has an OpenAI-compatible endpoint label ``budget`` sentences, and abstains on the rest.

    A project selects the sentences and stores the replies. Elsewhere they are sampled at random
    and kept in this object. `ChatModel` documents the ``settings``.
    """

    role = "heuristic"

    def __init__(
        self, base_url: str, model: str, *, budget: int | None = None, **settings: Any
    ) -> None:
        if budget is not None and budget < 0:
            raise LeaqiError(f"The heuristic's budget must be 0 or more, not {budget}.")
        super().__init__(base_url, model, **settings)
        self.budget, self._replies = budget, dict[Sentence, Tags]()

    def tag(self, corpus: Corpus, tagset: TagSet) -> Tags:
        replies = Replies(self.model, self._replies)
        count = (DEFAULT_SENTENCES if self.budget is None else self.budget) - len(self._replies)
        order = np.random.default_rng(0).permutation(corpus.sentence_count)
        for words, ids in self.label(corpus, tagset, replies.select_unsent(corpus, order)[:count]):
            self._replies[tuple(corpus.words[index] for index in words)] = tagset.names(ids)
        return replies.tag(corpus, tagset)

    def label(
        self, corpus: Corpus, tagset: TagSet, sentences: Ints, is_active: Callable = lambda: True
    ) -> Iterator[Answers]:
        """Send ``sentences`` in order while ``is_active()``, and yield replies as they arrive."""
        groups = (build_questions(corpus, corpus.get_positions(row)) for row in sentences[:, None])
        pending = takewhile(lambda _: is_active(), chain.from_iterable(groups))
        return self.ask(pending, tagset, build_span_prompt if tagset.spans else build_word_prompt)

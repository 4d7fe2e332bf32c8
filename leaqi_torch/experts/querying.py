"""Queries to an expert, stored as annotations: word, span and sentence answers, and replay."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from itertools import compress, zip_longest
from typing import Any

import numpy as np

from leaqi_torch.corpus import Corpus, Ints, TagSet
from leaqi_torch.corpus.excerpts import get_sentence_range
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.base import (
    Answers,
    GoldExpert,
    InteractiveExpert,
    Question,
    build_questions,
)
from leaqi_torch.experts.chat import ChatModel
from leaqi_torch.experts.prompt import build_span_prompt, build_word_prompt
from leaqi_torch.storage.annotation_index import AnnotationIndex, Answer
from leaqi_torch.storage.annotation_store import Annotation, Author, Kind

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 500
Entries = Iterator[list[Annotation]]


class LanguageModelExpert(ChatModel):
    """Asks an OpenAI-compatible endpoint for words' tags. `ChatModel` has the arguments."""

    role = "expert"

    def answer(self, corpus: Corpus, tagset: TagSet, positions: Ints) -> Iterator[Answers]:
        return self.ask(build_questions(corpus, positions), tagset, build_word_prompt)


class QuotingExpert:
    """A language model that tags whole sentences by quoting their spans, once per sentence."""

    def __init__(self, model: ChatModel) -> None:
        self.name, self._model = model.name, model
        self._cache: dict[Question, Ints] = {}

    def answer(self, corpus: Corpus, tagset: TagSet, positions: Ints) -> Iterator[Answers]:
        uncached = {}
        for words, question in build_questions(corpus, positions):
            if question in self._cache:
                yield Answers(words, self._cache[question])
            else:
                uncached[words[0]] = words, question
        for answers in self._model.ask(uncached.values(), tagset, build_span_prompt):
            self._cache[uncached[answers.positions[0]][1]] = answers.tags
            yield answers


class Oracle:
    """Answers questions from the store if an earlier run paid for them, and else from the expert.

    Stored answers are withheld from the index until the learner asks for them again. The learner
    is deterministic, so a resumed run then continues as an uninterrupted one would.
    """

    def __init__(self, expert: Any, index: AnnotationIndex, answer_kind: str) -> None:
        self._kind = "word" if answer_kind == "span" and not index.schema.spans else answer_kind
        self._expert, self._answer_count, self._skip_count = expert, 0, 0
        self._trusted = [a for a in index.annotations if a.kind is Kind.TRUSTED]
        self.stored: dict[tuple[bytes, int, int, int], list[Annotation]] = {}
        """By the word in question: its annotation, and those stored before the next question."""
        if isinstance(expert, InteractiveExpert):
            return
        if isinstance(expert, GoldExpert | None):
            self._expert = copy(expert) or GoldExpert([])
        elif isinstance(expert, LanguageModelExpert):
            model = expert.with_descriptions(index.schema.descriptions)
            quotes = self._kind != "word" and index.schema.spans
            self._expert = QuotingExpert(model) if quotes else model
        elif self._kind == "span":
            raise LeaqiError("This expert gives no span answers. Use --answers word or sentence.")
        group = unasked = list[Annotation]()
        for annotation in (a for a in index.annotations if a.entry):
            if (
                annotation.kind in (Kind.ASKED, Kind.SKIPPED)
                and annotation.location not in self.stored
            ):
                group = self.stored[annotation.location] = []
            group.append(annotation)
        if self.stored:
            index.reset(unasked)

    @property
    def is_stalled(self) -> bool:
        return self._skip_count >= _MAX_CONSECUTIVE_SKIPS

    def iterate_batches(
        self, index: AnnotationIndex, questions: list[Answer], max_query_count: float
    ) -> Iterator[list[Answer]]:
        """Yield the questions that are still open, for the expert to answer concurrently.

        A span or sentence answer may settle other questions, so a batch then has one per sentence.
        Gold labels take them singly, so that a smaller budget gives a prefix of the same run.
        """
        batches = [[q] for q in questions] if self._kind != "word" and questions else [questions]
        if len(batches) > 1 and not isinstance(self._expert, GoldExpert):
            by_sentence = defaultdict[range, list[Answer]](list)
            for question in questions:
                by_sentence[get_sentence_range(index.corpus, question.position)].append(question)
            batches = [list(filter(None, row)) for row in zip_longest(*by_sentence.values())]
        for batch in batches:
            limit = int(min(len(batch), max(0, max_query_count - index.query_count)))
            batch = [q for q in batch if q.position not in index.answers][:limit]
            if batch or not questions:
                yield batch

    def can_replay(self, index: AnnotationIndex, questions: list[Answer]) -> bool:
        """False if the learner asks something new while stored answers are still withheld."""
        keys = {a.location for a in index.encode(questions)} if self.stored else set()
        return self.stored.keys() <= keys or (bool(keys) and keys <= self.stored.keys())

    def apply_stored(self, index: AnnotationIndex, max_query_count: float) -> None:
        """Add the next stored answers to the index, whatever the learner would ask."""
        limit = int(min(len(self.stored), max_query_count - index.query_count))
        self._replay(index, list(self.stored)[:limit])

    def query(self, index: AnnotationIndex, questions: list[Answer], gold: Corpus) -> None:
        """Add the answers to the index. New ones are stored as they arrive."""
        if self.stored:
            keys = [annotation.location for annotation in index.encode(questions)]
            questions = list(compress(questions, (key not in self.stored for key in keys)))
            self._replay(index, keys)
        if not questions:
            return
        if is_gold := isinstance(self._expert, GoldExpert):
            self._expert.tags = gold.tags or []
        ask = self._ask_words if self._kind == "word" else self._ask_sentences
        author = Author(getattr(self._expert, "name", type(self._expert).__name__))
        for entry in ask(index, questions, gold if is_gold else None):
            index.add_entry(entry, author)
            answer_count = sum(annotation.kind is Kind.ASKED for annotation in entry)
            self._answer_count += answer_count
            self._skip_count = 0 if answer_count else self._skip_count + len(entry)
        if ignored := [q for q in questions if q.position not in index.answers]:
            index.apply(index.encode(ignored))  # as skips

    def finish(self, index: AnnotationIndex) -> None:
        """Apply all stored answers, whatever the budget, and report an expert that only skips."""
        self._replay(index, list(self.stored))
        count = self._skip_count
        if count and not self._answer_count and (self.is_stalled or not index.query_count):
            raise LeaqiError(f"The expert skipped all {count:,} questions. Check it, and --resume.")
        if self.is_stalled:
            logger.warning("Stopping: the expert skipped %d questions in a row.", count)

    def _replay(self, index: AnnotationIndex, keys: list[tuple[bytes, int, int, int]]) -> None:
        if annotations := [a for key in keys for a in self.stored.pop(key, ())]:
            index.apply(annotations if self.stored else annotations + self._trusted)

    def _ask_words(
        self, index: AnnotationIndex, questions: list[Answer], gold: Corpus | None
    ) -> Entries:
        tagset, asked = index.schema.tagset, {question.position: question for question in questions}
        for positions, tags in self._expert.answer(index.corpus, tagset, np.array(list(asked))):
            pairs = zip(positions.tolist(), tagset.names(tags), strict=True)
            entry = index.encode(asked[position]._replace(tag=tag) for position, tag in pairs)
            if gold and gold.has_source_spans:
                words = zip(positions.tolist(), entry, strict=True)
                entry = [a for p, word in words for a in (word, *_clip_gold(index, gold, p, word))]
            yield entry

    def _ask_sentences(
        self, index: AnnotationIndex, questions: list[Answer], gold: Corpus | None
    ) -> Entries:
        """The expert tags all words. A span answer keeps those in or next to the asked span."""
        corpus, tagset, tags = index.corpus, index.schema.tagset, dict[int, str | None]()
        waiting = {q: get_sentence_range(corpus, q.position) for q in questions}
        positions = np.array([position for words in waiting.values() for position in words])
        for tagged, ids in self._expert.answer(corpus, tagset, positions):
            tags.update(zip(tagged.tolist(), tagset.names(ids), strict=True))
            for question in [q for q, words in waiting.items() if all(p in tags for p in words)]:
                words = waiting.pop(question)
                asked = [question._replace(tag=tags[question.position])]
                if self._kind == "span":
                    words = _find_span(words, question.position, tags, tagset)
                answers = [Answer(p, tags[p], Kind.VOLUNTEERED) for p in words if tags[p]]
                if answers and not asked[0].tag:  # the sentence is still a query
                    asked.append(answers[0]._replace(kind=Kind.ASKED))
                if gold and gold.has_source_spans:
                    yield index.encode(asked) + index.encode_gold(gold, words, Kind.VOLUNTEERED)
                else:
                    yield index.encode(asked + answers)


def _find_span(words: range, position: int, tags: dict[int, str | None], tagset: TagSet) -> range:
    ids = tagset.ids(map(tags.get, words))
    for start, end, _ in tagset.find_spans(ids, np.array([0])).tolist():
        start, end = words.start + start, words.start + end
        if start <= position < end:
            before, after = (p in words and tags[p] == "O" for p in (start - 1, end))
            return range(start - before, end + after)
    return range(position, position + 1)


def _clip_gold(
    index: AnnotationIndex, gold: Corpus, position: int, word: Annotation
) -> list[Annotation]:
    """Return what the gold spans say inside ``word``, unless its tag says it all."""
    if not word.label_id:
        return []
    outside, *spans = index.encode_gold(gold, [position], Kind.VOLUNTEERED)
    longest, *others = sorted(spans, key=lambda span: span.start - span.end)
    inside = [span for span in others if word.start <= span.start and span.end <= word.end]
    start, end = max(word.start, longest.start), min(word.end, longest.end)
    clipped = longest._replace(start=start, end=end, continues=longest.start < start)
    return [outside, clipped, *inside] if inside or (start, end) != (word.start, word.end) else []

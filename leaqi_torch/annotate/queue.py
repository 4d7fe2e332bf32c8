"""Gives each tab a question of its own, and stores the answers."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from leaqi_torch.annotate import cards, review, search
from leaqi_torch.annotate.cards import Card, Mark, Via, find_reserved, find_words, get_offsets
from leaqi_torch.annotate.page_expert import PageExpert
from leaqi_torch.corpus import NO_TAG
from leaqi_torch.errors import LeaqiError
from leaqi_torch.storage.annotation_index import Answer
from leaqi_torch.storage.annotation_store import Annotation, Author, Kind

TAB_TIMEOUT = 180.0
"""A tab that has sent no request for so many seconds releases its question."""
Mode = Literal["ask", "check", "review"]


class ConflictError(LeaqiError):
    """The request was valid for an earlier state of the run."""


class Subject(NamedTuple):
    mode: Mode
    focus: str = ""
    """The label to ask about, if any."""


@dataclass
class Tab:
    subject: Subject
    last_seen: float = 0
    card: Card | None = None
    skipped: set[int] = field(default_factory=set)
    """The starts of the review cards that it has skipped."""
    changes: list[bool] = field(default_factory=list)
    """For each review card that it has answered, whether a label changed."""


class QuestionQueue:
    """For any number of threads. Only a change of the project waits for training."""

    def __init__(self, expert: PageExpert) -> None:
        self.expert, self.tabs = expert, dict[str, Tab]()
        self.epoch = secrets.token_hex(8)
        """An offset or a label name from another epoch may mean something else now."""

    def open_tab(self, author: Author, subject: Subject) -> Tab:
        with self.expert.write_lock:
            now, tab = time.monotonic(), self.tabs.get(author.tab)
            self.tabs = {k: t for k, t in self.tabs.items() if now - t.last_seen <= TAB_TIMEOUT}
            tab = self.tabs[author.tab] = tab if tab and tab.subject == subject else Tab(subject)
            if not tab.last_seen:
                self._notify_expert()
            tab.last_seen = now
            return tab

    def close_tab(self, author: Author) -> None:
        with self.expert.write_lock:
            self.tabs.pop(author.tab, None)

    def get_question(self, tab: Tab, is_edited: bool) -> Card | None:
        """The tab keeps it until it answers, or, unless it ``is_edited``, until another does."""
        with self.expert.write_lock:
            if tab.subject.focus not in self.expert.index.schema.descriptions:
                tab.subject = Subject(tab.subject.mode)
            if not (tab.card and (is_edited or self._is_open(tab.card))):
                tab.card = None
                tab.card = self._select_card(tab)
            return tab.card

    def create_revision(self, start: int, end: int) -> Card:
        """Return a card for any range. A skipped word becomes a question again."""
        index, offer, card = self.expert.index, self.expert.offer, Card(start, end)
        words = find_words(index.corpus, start, end)
        if find_reserved(index, words)[0]:
            return card._replace(kind=Kind.CHECK)
        card = offer.add_guesses(card) if offer else card
        if (answer := index.labels.answers.get(words.start)) and answer.kind is Kind.SKIPPED:
            return card._replace(kind=Kind.ASKED, audit=answer[3:6])
        return card

    def answer(
        self, author: Author, start: int, version: int, marks: list[Mark], is_sentence: bool
    ) -> None:
        with self._take_card(author, start) as (tab, card):
            via = Via.SENTENCE if is_sentence else Via.QUESTION
            via = Via.REVIEW if tab.subject.mode == "review" else via
            self._save_card(author, card, version, marks, via)
            if via is Via.REVIEW:
                tab.changes.append(version != self._get_version(card))

    def skip(self, author: Author, start: int, is_sentence: bool) -> None:
        """If ``is_sentence``, none of the sentence's words is asked about again."""
        with self._take_card(author, start) as (tab, card):
            if card.kind is Kind.CHECK:
                raise LeaqiError("Skipping a sentence would bias the check.")
            index = self.expert.index
            position = find_words(index.corpus, card.start, card.end).start
            if tab.subject.mode == "review":
                tab.skipped.add(start)
            else:
                words = card.find_sentence(index.corpus) if is_sentence else ()
                skips = [Answer(position, None, Kind.SKIPPED, *card.audit)]
                others = (p for p in words if p != position and index.labels.tags[p] == NO_TAG)
                skips += [Answer(other, None) for other in others]
                index.add_entry(index.encode(skips), author, Via.QUESTION)

    def revise(
        self, author: Author, start: int, end: int, version: int, marks: list[Mark], is_new: bool
    ) -> str:
        """It is an entry of its own, so that nobody's undo removes another's labels."""
        with self.lock_for_writing():
            via = Via.SEARCH if is_new else Via.CORRECTION
            return self._save_card(author, self.create_revision(start, end), version, marks, via)

    def label_phrase(self, author: Author, phrase: str, label: str) -> str:
        session = self.expert.session
        mentions = search.find_mentions(session, phrase, is_unlabelled=True)[: search.MAX_ROW_COUNT]
        marks = [Mark(*get_offsets(session.corpus, words), label or None) for words in mentions]
        return self.label_mentions(author, marks, is_query=False)

    def label_mentions(self, author: Author, marks: list[Mark], is_query: bool) -> str:
        """Store one entry. Only a card can replace labels, because it shows which."""
        with self.lock_for_writing():
            index = self.expert.index
            tags = (index.labels.tags[find_words(index.corpus, *mark[:2])] for mark in marks)
            if not marks or any((row != NO_TAG).any() for row in tags):
                raise ConflictError("Those words have a label already.")
            card = Card(*marks[0][:2], Kind.ASKED if is_query else Kind.VOLUNTEERED)
            return self._add_entry(author, cards.encode_marks(index, marks, card), Via.SEARCH)

    def undo(self, author: Author, entry: int) -> str:
        """Undo the author's last entry, and give the tab that entry's question if it had one."""
        with self.lock_for_writing():
            index, tab, offer = self.expert.index, self.tabs[author.tab], self.expert.offer
            if entry not in index.store.read_undo_stacks(author)[0][-1:]:
                raise ConflictError("That is no longer this tab's last step.")
            index.undo_entry(entry, author)
            annotations, via = index.store.read_entry(entry), index.store.read_origins()[entry]
            message = f"Took back {cards.describe_entry(index, annotations, via)}."
            marks, first = cards.decode_marks(index, annotations), annotations[0]
            if via == Via.REVIEW:
                tab.subject, tab.card, tab.changes = Subject("review"), None, tab.changes[:-1]
            elif via in (Via.QUESTION, Via.SENTENCE) and marks:
                kind = Kind.CHECK if first.kind is Kind.CHECK else Kind.ASKED
                card = Card(*marks[0][:2], kind, next(index.decode([first]), ())[3:6])
                if not self._is_open(card):
                    return f"{message} Another answer about it stands."
                if first.kind is not Kind.SKIPPED:
                    draft = marks[kind is Kind.ASKED :]
                    card = card._replace(draft=draft, was_sentence=via == Via.SENTENCE)
                elif offer:
                    card = offer.add_guesses(card)
                tab.subject = Subject("check" if kind is Kind.CHECK else "ask", tab.subject.focus)
                tab.card = card
            return message

    def redo(self, author: Author, entry: int) -> str:
        with self.lock_for_writing():
            index = self.expert.index
            if entry not in index.store.read_undo_stacks(author)[1][-1:]:
                raise ConflictError("That is no longer the step that this tab last took back.")
            annotations, via = index.store.read_entry(entry), index.store.read_origins()[entry]
            taught = [a.position for a in index.decode(annotations) if a.kind is not Kind.CHECK]
            if find_reserved(index, taught).any():
                raise ConflictError("That sentence is now reserved for the check.")
            if via == Via.REVIEW:
                self.tabs[author.tab].card = None
            return self._add_entry(author, annotations, via, entry)

    @contextmanager
    def lock_for_writing(self) -> Iterator[None]:
        with self.expert.write_lock:
            if self.expert.phase != "asking":
                raise ConflictError("The run is starting, finishing or finished.")
            yield
            self._notify_expert()

    @contextmanager
    def _take_card(self, author: Author, start: int) -> Iterator[tuple[Tab, Card]]:
        with self.lock_for_writing():
            if not ((tab := self.tabs.get(author.tab)) and tab.card and tab.card.start == start):
                raise ConflictError("That question was answered already, or is in another tab.")
            yield tab, tab.card
            tab.card = None

    def _get_version(self, card: Card) -> int:
        return int(cards.build_card_view(self.expert.index, card)["version"])

    def _save_card(
        self, author: Author, card: Card, version: int, marks: list[Mark], via: Via
    ) -> str:
        if version != self._get_version(card):
            raise ConflictError("The sentence's labels have just changed. Check it again.")
        return self._add_entry(author, cards.encode_marks(self.expert.index, marks, card), via)

    def _add_entry(
        self, author: Author, annotations: list[Annotation], via: str, entry: int | None = None
    ) -> str:
        index = self.expert.index
        index.add_entry(annotations, author, via, entry)
        for start, end, _ in cards.decode_marks(index, annotations):
            if get_offsets(index.corpus, find_words(index.corpus, start, end)) != (start, end):
                self.expert.has_new_boundaries = True
        return f"Saved {cards.describe_entry(index, annotations, via)}{' again' * bool(entry)}."

    def _notify_expert(self) -> None:
        self.expert.notify(len(self.tabs), {tab.subject.focus for tab in self.tabs.values()})

    def _is_open(self, card: Card) -> bool:
        index, labels = self.expert.index, self.expert.index.labels
        if card.kind is Kind.CHECK:
            return NO_TAG in labels.get_tags(card.find_sentence(index.corpus))
        position = find_words(index.corpus, card.start, card.end).start
        is_answered = position in labels.answers or labels.tags[position] != NO_TAG
        return not ((is_answered and card.kind is Kind.ASKED) or find_reserved(index, [position]))

    def _select_card(self, tab: Tab) -> Card | None:
        """No two tabs get the same sentence."""
        index, offer, (mode, focus) = self.expert.index, self.expert.offer, tab.subject
        corpus = index.corpus
        taken = {other.card.find_sentence(corpus) for other in self.tabs.values() if other.card}

        def is_free(card: Card) -> bool:
            return self._is_open(card) and card.find_sentence(corpus) not in taken

        if mode == "check":
            firsts = corpus.joined_offsets[corpus.sentence_offsets[index.check_sentences]].tolist()
            return next(filter(is_free, (Card(a, b, Kind.CHECK) for a, b in firsts)), None)
        if offer is None:
            is_ready = tab.subject == Subject("ask") and self.expert.phase == "asking"
            return next(filter(is_free, self.expert.spare_cards if is_ready else ()), None)
        if mode == "review":
            doubts = [c for c in review.list_doubts(offer, index.labels) if c[0] not in tab.skipped]
            card = next(filter(is_free, doubts), None)
            return card and review.add_progress(offer.add_guesses(card), tab.changes, len(doubts))
        free = list(filter(is_free, offer.cards.get(focus, ())))
        return offer.select_card(free) if free else None

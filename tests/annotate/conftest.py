"""A running project, a client that acts as one tab of the page, and the page in a browser."""

import os
import shutil
import threading
import time
from contextlib import contextmanager
from itertools import pairwise, starmap

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from leaqi_torch import Corpus, Gazetteer
from leaqi_torch.annotate.annotation import open_page
from leaqi_torch.annotate.app import create_app
from leaqi_torch.annotate.cards import (
    ANONYMOUS_AUTHOR,
    Card,
    Mark,
    find_words,
    get_offsets,
    quote_range,
)
from leaqi_torch.annotate.queue import QuestionQueue
from leaqi_torch.annotate.search import find_mentions
from leaqi_torch.annotate.status import build_status_view
from leaqi_torch.annotate.suggestions import Offer
from leaqi_torch.corpus.excerpts import get_sentence_range
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.annotation_store import Author, Kind
from leaqi_torch.storage.labelled_text import find_saved_spans
from leaqi_torch.web import bind_socket, open_server

TOKEN, TIMEOUT_MS = "secret", 60_000
BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
]
expect.set_options(timeout=TIMEOUT_MS)


def wait_until(condition):
    """Return the condition's first true value. The timeout only turns a hang into a failure."""
    deadline = time.monotonic() + 120
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition timed out."
        time.sleep(0.005)
    return value


class Tab:
    """Spans are ``(first word, word after the last, label)``, counted within a card's sentence."""

    def __init__(self, queue, client, name="first", who=""):
        self.queue, self.expert, self.client = queue, queue.expert, client
        self.name, self.who, self.mode, self.focus = name, who, "ask", ""

    @property
    def index(self):
        return self.expert.index

    def open_another(self, name, who=""):
        return Tab(self.queue, self.client, name, who)

    def post(self, action, status=200, **body):
        fields = {"tab": self.name, "who": self.who, "mode": self.mode, "focus": self.focus}
        fields |= {"epoch": self.queue.epoch, "isEdited": False, "revising": []}
        response = self.client.post(f"/{TOKEN}/api/{action}", json=fields | body)
        assert response.status_code == status, response.text
        return response.json

    def wait_until(self, condition):
        def check_condition():
            assert self.expert.error is None
            return condition()

        return wait_until(check_condition)

    def get_status(self):
        """Unlike a request, this takes no question from the other tabs."""
        return build_status_view(self.expert, Author(self.who or ANONYMOUS_AUTHOR, self.name))

    def count_examples(self):
        return {label["name"]: label["exampleCount"] for label in self.get_status()["labels"]}

    def list_spans(self):
        """Return the text and label of each span, as read back from the store."""
        index = AnnotationIndex(self.index.store, self.index.corpus, self.index.schema)
        records = starmap(range, pairwise(index.corpus.record_word_offsets.tolist()))
        spans = (span for words in records for span in find_saved_spans(index, words))
        return [(quote_range(index.corpus, start, end), label) for start, end, label in spans]

    def wait_until_idle(self):
        """Return the status, once the model has caught up with the answers."""
        expert = self.expert
        self.wait_until(lambda: expert.phase == "asking" and expert.processed is self.index.labels)
        return self.get_status()

    def get_question(self):
        return self.add_positions(self.wait_until(lambda: self.post("state")["question"]))

    def get_revision(self, position):
        start, end = get_offsets(self.index.corpus, range(position, position + 1))
        revising = [{"start": start, "end": end, "label": None}]
        return self.add_positions(self.post("state", revising=revising)["revision"])

    def add_positions(self, card):
        position = find_words(self.index.corpus, **card["target"]).start
        sentence = get_sentence_range(self.index.corpus, position)
        return card | {"position": position, "range": sentence, "asked": position - sentence.start}

    def build_fields(self, card, spans):
        offsets = (get_offsets(self.index.corpus, card["range"][a:b]) for a, b, _ in spans)
        marks = [
            {"start": a, "end": b, "label": s[2]} for (a, b), s in zip(offsets, spans, strict=True)
        ]
        return {**card["target"], "version": card["version"], "marks": marks}

    def answer(self, card, *spans, status=200, **fields):
        body = self.build_fields(card, spans) | {"isSentence": False} | fields
        return self.post("answer", status, **body)

    def answer_word(self, label):
        question = self.get_question()
        self.answer(question, (question["asked"], question["asked"] + 1, label))
        return question

    def skip(self, card, status=200, is_sentence=False):
        return self.post("skip", status, **card["target"], isSentence=is_sentence)

    def revise(self, position, *spans, status=200):
        fields = self.build_fields(self.get_revision(position), spans)
        return self.post("revise", status, **fields, isNew=False)

    def label_mention(self, item, label, status=200, is_query=False):
        marks = [{"start": item["start"], "end": item["end"], "label": label}]
        return self.post("label-one", status, marks=marks, isQuery=is_query)

    def list_mentions(self, phrase):
        return self.post("mentions", phrase=phrase, limit=100)["items"]

    def take_step(self, action):
        """Undo or redo."""
        return self.post(action, entry=self.get_status()[action])

    def get_tags(self, words):
        """With a dash for a word that has none."""
        labels = self.index.labels
        return " ".join(tag or "-" for tag in labels.tagset.names(labels.tags[words]))

    def answer_from_gold(self, gold, count):
        """Give span answers, and wait for each fit. Returns the positions asked."""
        asked, tagset = [], self.index.labels.tagset
        for _ in range(count):
            card = self.get_question()
            tags, index = tagset.ids(gold.tags[p] for p in card["range"]), card["asked"]
            spans = [
                (a, b, tagset.labels[i])
                for a, b, i in tagset.find_spans(tags, np.array([0])).tolist()
            ]
            outside = [i for i, tag in enumerate(tags) if tag == 0 and tagset.spans]
            if card["kind"] != "check":
                spans = [span for span in spans if span[0] <= index < span[1]]
                outside = [i for i in outside for a, b, _ in spans if i in (a - 1, b)]
                outside = outside if spans else [index]
            self.answer(card, *spans, *((i, i + 1, None) for i in outside))
            self.wait_until_idle()
            asked.append(card["position"])
        return asked

    def finish(self, file_format="dataset", finetune=False):
        self.post("finish", format=file_format, finetune=finetune)
        return self.wait_until(lambda: self.expert.run)


@pytest.fixture(name="wait_until", scope="session")
def provide_wait_until():
    return wait_until


@pytest.fixture
def open_project(tmp_path, encoder):
    """Opens the run in ``tmp_path / "run"`` and gives a tab on it."""

    @contextmanager
    def open_tab(data, *, out=tmp_path / "run", waits=True, **options):
        with open_page(data, out=out, encoder=encoder, **options) as expert:
            queue = QuestionQueue(expert)
            tab = Tab(queue, create_app(queue, TOKEN, ["lab.example"]).test_client())
            if waits:
                tab.wait_until_idle()
            yield tab
        assert expert.error is None

    return open_tab


@pytest.fixture
def ferries(tmp_path):
    """A text in which every sentence has the same shape, and the options for annotating it."""
    path = tmp_path / "ferries.txt"
    names = ["Nora", "Kwame", "Ingrid", "Tomas", "Beatriz", "Anil", "Mei", "Olu", "Sven", "Ada"]
    lines = [f"Then {a} {b}son sailed to Oban again." for a in names for b in names[:3]]
    path.write_text("\n".join(lines))
    labels = {"PER": "A person's name", "LOC": "A place"}
    return path, {"labels": labels, "heuristics": [Gazetteer({"Oban": "LOC"})]}


@pytest.fixture(scope="session")
def complete_gazetteer(small_corpus):
    """It has every span of ``small_corpus``, so that the learner soon trusts it."""
    return Gazetteer({span.text: span.label for spans in small_corpus.gold_spans for span in spans})


@pytest.fixture
def sailors():
    """Twelve similar sentences in which only Nora can be asked about."""
    sentences = [["Then", "Nora", "Vance", f"sailed{n}", "to", "Port", "Ellis"] for n in range(12)]
    return Corpus.from_sentences(sentences, [["O", None, *["O"] * 5]] * 12)


@pytest.fixture
def script_model(monkeypatch):
    """Makes the model ask about each mention of a word in turn, and guess the given phrases."""

    def set_script(word, guesses=None):
        def find_ranges(offer, phrase):
            mentions = find_mentions(offer.session, phrase)
            return [get_offsets(offer.session.corpus, words) for words in mentions]

        def refill(offer, labels, focus):
            ranges = find_ranges(offer, word)
            offer.cards = {"": [Card(*r, Kind.ASKED, (None, None, 0.0)) for r in ranges]}

        def add_guesses(offer, card):
            sentence = card.find_sentence(offer.session.corpus)
            start, end = get_offsets(offer.session.corpus, sentence)
            items = (guesses or {}).items() if card.kind is Kind.ASKED else ()
            marks = [Mark(*r, label) for text, label in items for r in find_ranges(offer, text)]
            return card._replace(guesses=[mark for mark in marks if start <= mark.start < end])

        monkeypatch.setattr(Offer, "refill", refill)
        monkeypatch.setattr(Offer, "add_guesses", add_guesses)
        monkeypatch.setattr(Offer, "select_card", lambda offer, cards: offer.add_guesses(cards[0]))

    return set_script


@pytest.fixture(scope="session")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    if not (path := next(found, None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)


@contextmanager
def serve(tab, port=0):
    """Yield the address of a tab's run, on a real server."""
    stop, app = threading.Event(), create_app(tab.queue, TOKEN)
    with bind_socket("127.0.0.1", port) as listener, open_server(app, listener, threads=8) as poll:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/{TOKEN}/"
        thread = threading.Thread(target=lambda: [poll() for _ in iter(stop.is_set, True)])
        thread.start()
        try:
            yield address
        finally:
            stop.set()
            thread.join(120)


@pytest.fixture(name="serve", scope="session")
def provide_serve():
    return serve


class Page:
    """Playwright's page, for a person who reads before pressing a key."""

    def __init__(self, page):
        self.page = page

    def __getattr__(self, name):
        return getattr(self.page, name)

    def __call__(self, selector):
        return self.page.locator(selector)

    def click_button(self, name):
        self.page.get_by_role("button", name=name).first.click()

    def wait_until_read(self):
        self.page.wait_for_function("() => !document.querySelector('[data-unread]')", polling=10)

    def press(self, keys):
        for key in keys.split():
            if key in ("Enter", "s", "y", "n"):
                self.wait_until_read()
            self.page.keyboard.press(key)

    def intercept_once(self, url, handle):
        """Returns once the browser is seen to intercept requests."""
        handlers = iter([handle])
        self.page.route(url, lambda route: next(handlers, lambda r: r.continue_())(route))
        self.page.route("**/probe", lambda route: route.fulfill(status=202))
        wait_until(lambda: self.page.evaluate("fetch('probe').then((r) => r.status)") == 202)

    def expect_text(self, selector, text):
        expect(self(selector)).to_contain_text(text)

    def expect_saves(self, text):
        expect(self("#outcome")).to_have_text(text)

    def find_word(self, text):
        return self("#sentence").get_by_text(text, exact=True).last

    def get_point(self, text, share=0.5):
        """Return the point at this share of a word's width."""
        box = self.find_word(text).bounding_box()
        return box["x"] + share * box["width"], box["y"] + box["height"] / 2

    def drag(self, start, end):
        self.mouse.move(*start)
        self.mouse.down()
        self.mouse.move(*end, steps=2)
        self.mouse.up()

    def drag_handle(self, side, text):
        box, (x, y) = self(f".handle.{side}").bounding_box(), self.get_point(text)
        self.drag((box["x"], box["y"] + box["height"] + 8), (x, y + box["height"] / 2 + 8))

    def click_word(self, text):
        self.mouse.click(*self.get_point(text))

    def accept(self, answer_count):
        self.press("Enter")
        expect(self("#answer-count")).to_have_text(str(answer_count))

    def get_selection(self):
        return "".join(self("#sentence .selected").all_text_contents())

    def search(self, phrase):
        self.press("f")
        self("#phrase").fill(phrase)
        expect(self("#mentions b").first).to_have_text(phrase, ignore_case=True)
        self.page.keyboard.press("Enter")

    def open_mention(self, phrase):
        """Show any text on the card, since the learner's own choice is not the test's."""
        self.search(phrase)
        self("#mentions .text").first.click()
        self.expect_text("#prompt", "Revising")


@pytest.fixture
def open_browser_tab(browser):
    """Opens an address in a new tab, and fails on a script error or a request to elsewhere."""
    errors, contexts = [], []

    def open_address(address, page=None, size=(1024, 700), **options):
        if not page:
            viewport = {"width": size[0], "height": size[1]}
            contexts.append(browser.new_context(viewport=viewport, **options))
            page = contexts[-1].new_page()
            page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", errors.append)
        page.on("console", lambda m: "Content Security" in m.text and errors.append(m.text))
        page.on("request", lambda r: r.url.startswith(address) or errors.append(r.url))
        if page.url != address:
            page.goto(address)
        expect(page.locator("#sentence .asked").first).to_be_visible()
        return Page(page)

    yield open_address
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def visit(open_project, open_browser_tab):
    """Serves a run, and gives its page and a client for the same server."""

    @contextmanager
    def visit_project(data, browser_options=None, **options):
        options = {"labels": {"PER": "A person", "LOC": ""}, "check_sentences": 0} | options
        with open_project(data, **options) as tab, serve(tab) as address:
            yield open_browser_tab(address, **browser_options or {}), tab

    return visit_project

"""After any actions in the browser, the store holds exactly what the page said it would save."""

import random
import re
from itertools import pairwise

import pytest

from leaqi_torch.annotate.cards import get_offsets
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.labelled_text import find_saved_spans

# No character occurs twice in a record, so a quote identifies its range. The first is its id.
TEXTS = [f"{chr(0x410 + n)} Abc def 250mg Hij Klno pq! Rst uvw xyz?" for n in range(24)]
GUESSES = {"Abc def": "PER", "Hij Klno": "LOC", "pq": "PER"}
PHRASES = ["Abc", "def", "Hij Klno", "Klno pq", "uvw"]
KEYS = [*"1212120wu", "Space", "Backspace", "Escape", "ArrowUp", "ArrowDown", "ArrowDown"]
KEYS += [f"{m}Arrow{side}" for m in ("", "Shift+", "Alt+") for side in ("Left", "Right")]
RECORD_STEPS = """() => {
  const [fetchReply, getText] = [fetch, (s) => document.querySelector(s).textContent];
  window.steps = [];
  window.fetch = async (url, options) => {
    const action = url.slice("api/".length);
    if (!/^(answer|revise|skip|label-.*|undo|redo)$/.test(action)) return fetchReply(url, options);
    const own = [...document.querySelectorAll("#sentence .piece:not(.context)")];
    const step = {
      action, passage: getText("#sentence"), sentence: own.map((node) => node.textContent).join(""),
      replaces: getText("#replaces"), saves: getText("#saves"), button: getText("#label-all"),
      phrase: document.querySelector("#phrase").value,
    };
    const response = await fetchReply(url, options);
    if (response.ok) steps.push(step);
    return response;
  };
}"""
COLLECT_STEPS = """async () => {
  const { state } = await import("./session.js");
  while (state.isBusy) await new Promise((resolve) => setTimeout(resolve, 5));
  return steps.splice(0);
}"""
GET_WORD_BOXES = """(nodes) =>
  nodes.filter((node) => node.textContent.trim()).map((n) => n.getBoundingClientRect().toJSON())
"""
CLICK_ONE = "(nodes, share) => nodes[Math.floor(share * nodes.length)]?.click()"


def parse_quotes(line):
    """Yield the text and label of each quote in ``“a”, “b” as X; “c” as no label``."""
    for quotes, label in re.findall(r"((?:“[^”]+”(?:, )?)+) as (PER|LOC|no label)", line):
        yield from ((text, label) for text in re.findall("“([^”]+)”", quotes))


class ExpectedStore:
    """Follows only the page's text. A state is the spans, and the characters that have a label."""

    def __init__(self):
        self.states, self.undone = [(frozenset(), frozenset())], []

    def apply_step(self, step):
        if step["action"] == "undo":
            return self.undone.append(self.states.pop())
        if step["action"] == "redo":
            return self.states.append(self.undone.pop())
        spans, known = map(set, self.states[-1])

        def add_label(record, text, label):
            known.update((record, character) for character in text if character != " ")
            spans.update([(record, text, label)] * (label != "no label"))

        if step["action"] == "label-all":
            count, label = re.search(r"(\d+) as (PER|LOC|no label)", step["button"]).groups()
            labelled = {record for record, character in known if character in step["phrase"]}
            records = {text[0] for text in TEXTS} - labelled
            assert len(records) == int(count)
            for record in records:
                add_label(record, step["phrase"], label)
        elif step["action"] != "skip":
            record = step["passage"][0]
            for text, label in parse_quotes(step["replaces"]):
                spans.remove((record, text, label))
            for text, label in parse_quotes(step["saves"]):
                add_label(record, text, label)
            if "unmarked words as no label" in step["saves"]:
                add_label(record, step["sentence"], "no label")
        self.undone = []
        return self.states.append((spans, known))


def read_store(tab):
    index = tab.index
    index, spans, known = AnnotationIndex(index.store, index.corpus, index.schema), set(), set()
    corpus = index.corpus
    for text, (first, stop) in zip(TEXTS, pairwise(corpus.record_word_offsets), strict=True):
        origin, _ = get_offsets(corpus, words := range(first, stop))
        for start, end, label in find_saved_spans(index, words):
            spans.add((text[0], text[start - origin : end - origin], label))
        known |= {(text[0], c) for p in words if index.labels.tags[p] >= 0 for c in corpus.words[p]}
    return spans, known


def take_random_action(page, generator):
    def choose_point():
        box = generator.choice(page("#sentence .piece").evaluate_all(GET_WORD_BOXES))
        return box["x"] + generator.random() * box["width"], box["y"] + box["height"] / 2

    weights = {"key": 20, "click": 5, "drag": 5, "accept": 8, "step": 2, "search": 2, "history": 2}
    match generator.choices([*weights], [*weights.values()])[0]:
        case "key":
            page.press(generator.choice(KEYS))
        case "click":
            page.mouse.click(*choose_point())
        case "drag":
            page.drag(choose_point(), choose_point())
            page.press(generator.choice("120"))
        case "accept":
            page.press("Enter")
        case "step":
            page.press(generator.choice(["s", "u", "u", "r"]))
        case "search":
            page.search(generator.choice(PHRASES))
            page.press(generator.choice("120"))
            if generator.random() < 0.3:
                page.press("a Escape")
            else:
                page("#mentions .text").nth(generator.randrange(4)).click()
                page("#search-dialog").wait_for(state="hidden")
        case "history":  # in one call, because the list is refreshed in the background
            page("#history button").evaluate_all(CLICK_ONE, generator.random())


@pytest.mark.parametrize(
    ("seed", "options"), [(0, {"answers": "span", "min_resplit_growth": 9}), (1, {})]
)
def test_the_store_holds_what_the_page_said(visit, script_model, seed, options):
    """The first run never splits the words further, and the second does so in the background."""
    script_model("def", GUESSES)
    generator, expected, actions = random.Random(seed), ExpectedStore(), []
    with visit(corpus_from_texts(TEXTS), **options) as (page, tab):
        page.evaluate(RECORD_STEPS)
        for _ in range(130):
            take_random_action(page, generator)
            for step in (steps := page.evaluate(COLLECT_STEPS)):
                expected.apply_step(step)
                actions.append(step["action"])
            if steps:
                assert read_store(tab) == expected.states[-1], steps
        assert read_store(tab) == expected.states[-1]
    assert len(actions) >= 8
    assert {"answer", "revise"} <= set(actions)

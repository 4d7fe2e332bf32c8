"""The annotation page: the time to its first question, and how early Review finds wrong answers."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np

from benchmarks.quality import find_file
from leaqi_torch import read_corpus
from leaqi_torch.annotate.annotation import open_page
from leaqi_torch.annotate.cards import Mark, build_card_view, find_words, get_offsets
from leaqi_torch.annotate.queue import QuestionQueue, Subject
from leaqi_torch.storage.annotation_store import Author

ANSWER_COUNT, WRONG_COUNT, CARD_COUNT = 150, 5, 15
AUTHOR = Author("benchmark", "tab")


def post(address, action, **fields):
    body = {"who": "", "tab": "tab", "mode": "ask", "focus": "", "isEdited": False, "revising": []}
    headers = {"Content-Type": "application/json"}
    request = Request(f"{address}api/{action}", json.dumps(body | fields).encode(), headers)
    with build_opener(ProxyHandler({})).open(request) as response:
        return json.load(response)


def wait_until(condition):
    while not (value := condition()):
        time.sleep(0.02)
    return value


def time_command(arguments, cache):
    """Return the seconds until the first question and until the text is encoded; then Ctrl-C."""
    start, command = time.perf_counter(), [sys.executable, "-m", "leaqi_torch", *arguments]
    environment = os.environ | {"LEAQI_CACHE": cache}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = process.stdout.readline().strip()
            while not (reply := post(address, "state"))["question"]:
                time.sleep(0.1)  # as the page polls
            question_seconds = time.perf_counter() - start
            target = reply["question"]["target"]
            post(address, "skip", **target, isSentence=False, epoch=reply["epoch"])
            status = reply["status"]
            while not status["hasModel"] or status["activity"].startswith("Reading"):
                time.sleep(0.5)
                status = post(address, "state")["status"]
            return question_seconds, time.perf_counter() - start
        finally:
            process.send_signal(signal.SIGINT)


def run_page(options):
    """Seconds from `leaqi annotate` to its first question: with an empty cache, then again."""
    for task in options.only or ["crossner-science"]:
        with TemporaryDirectory() as directory:
            text = Path(directory, "text.txt")
            text.write_text("\n".join(read_corpus(find_file(options, task, "train")).texts))
            arguments = ["annotate", text, "--labels", options.data / task / "labels.tsv"]
            arguments += ["--out", f"{directory}/run", "--port", "0", "--no-browser"]
            arguments += ["--device", options.device]
            arguments += ["--encoder", options.encoder] if options.encoder else []
            for name in "first start", "restart":
                first, rest = time_command(arguments, f"{directory}/cache")
                print(f"{task}, {name}: a question at {first:.1f} s, all encoded at {rest:.1f} s")


class Annotator:
    """One tab, which answers from a tokenised corpus's gold labels."""

    def __init__(self, expert, gold):
        self.expert, self.queue = expert, QuestionQueue(expert)
        tagset, corpus = expert.index.labels.tagset, expert.index.corpus
        assert corpus.words == gold.words, "The benchmark needs tokenised text."
        tags = tagset.ids(gold.tags)
        self.spans = {
            position: (range(start, end), tagset.labels[label])
            for start, end, label in tagset.find_spans(tags, corpus.sequence_offsets).tolist()
            for position in range(start, end)
        }

    def get_span(self, position):
        return self.spans.get(position, (range(position, position + 1), None))

    def get_card(self, mode):
        """Return the next card and its words, once the model has learnt every answer."""
        expert = self.expert
        wait_until(lambda: expert.error or expert.processed is expert.index.labels)
        if expert.error:
            raise expert.error
        card = self.queue.get_question(self.queue.open_tab(AUTHOR, Subject(mode)), False)
        return card, card and find_words(expert.index.corpus, card.start, card.end)

    def answer(self, card, position, random=None, is_sentence=False):
        """With ``random``, the span at ``position`` gets any other label, or none."""
        index, sentence = self.expert.index, card.find_sentence(self.expert.index.corpus)
        words, label = self.get_span(position)
        if random:
            label = random.choice([n for n in (None, *index.labels.tagset.labels) if n != label])
        sides = [p for p in (words.start - 1, words.stop) if label and p in sentence]
        others = sentence if is_sentence else [p for p in sides if p not in self.spans]
        spans = dict(self.get_span(p) for p in others if index.labels.tags[p] < 0) | {words: label}
        marks = [Mark(*get_offsets(index.corpus, span), name) for span, name in spans.items()]
        version = build_card_view(index, card)["version"]
        self.queue.answer(AUTHOR, card.start, version, marks, is_sentence)


@contextmanager
def answer_task(options, task, seed, kind, wrong_count=WRONG_COUNT):
    """Yield an annotator who has given the answers, and the positions of the wrong ones."""
    gold, random = read_corpus(find_file(options, task, "train")), np.random.default_rng(seed)
    arguments = {"labels": options.data / task / "labels.tsv", "answers": kind, "seed": seed}
    arguments |= {"encoder": options.encoder, "device": options.device, "check_sentences": 0}
    with open_page(gold.unlabelled(), out=None, **arguments) as expert:
        wait_until(lambda: expert.error or expert.encoded_share == 1)
        annotator, wrong = Annotator(expert, gold), set()
        for is_wrong in random.permutation(ANSWER_COUNT) < wrong_count:
            card, words = annotator.get_card("ask")
            annotator.answer(card, words.start, random if is_wrong else None, kind == "sentence")
            wrong |= {words.start} if is_wrong else set()
        yield annotator, wrong


def run_review(options):
    """Which Review cards show the 5 wrong answers among 150. Each is corrected when it is shown."""
    tasks = options.only or ["restaurants", "software", "crossner-ai"]
    for kind, task in product(("span", "sentence"), tasks):
        for seed in range(options.seeds if kind == "span" else 1):  # sentences fit slowly
            with answer_task(options, task, seed, kind) as (annotator, wrong):
                ranks, card_count = [], 0
                while (pair := annotator.get_card("review"))[0]:
                    (card, words), card_count = pair, card_count + 1
                    span = annotator.get_span(words.start)[0]
                    if found := wrong.intersection([*words, *span]):
                        ranks, wrong = ranks + [card_count] * len(found), wrong - found
                    annotator.answer(card, words.start)
            early_count = sum(rank <= CARD_COUNT for rank in ranks)
            summary = f"{early_count} of {WRONG_COUNT} within {CARD_COUNT} cards"
            print(f"{task}, {kind} answers: {summary}; at {ranks} of {card_count}", flush=True)

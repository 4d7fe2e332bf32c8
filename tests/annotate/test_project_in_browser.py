"""Search, earlier answers, labels, several tabs, lost connections and Finish, in Chromium."""

import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from leaqi_torch import Tagger, annotate_corpus
from leaqi_torch.annotate.page_expert import PageExpert
from leaqi_torch.corpus import corpus_from_texts

LABELS = {"PER": "A person", "LOC": ""}
TEXT = corpus_from_texts([f"Then Nora saw the New York Yankees win game{n}" for n in range(12)])


def test_a_double_click_on_undo_in_search_is_one_step(visit):
    with visit(TEXT) as (page, tab):
        page.search("Nora")
        for remaining_count in 11, 10:
            page("#mentions button:enabled").get_by_text("Label", exact=True).first.click()
            page.expect_text("#label-all", f"the other {remaining_count}")
        page("#search-undo").hover()
        for click_count, expected_count in (1, 11), (2, 11):  # the reply comes between the two
            page.mouse.down(click_count=click_count)
            page.mouse.up(click_count=click_count)
            page.expect_text("#label-all", f"the other {expected_count}")
        page.press("2 a")
        page.expect_text("#message", "Saved “Nora” as LOC, and 10 more.")
        assert tab.count_examples() == {"PER": 1, "LOC": 11}


def test_a_mention_opens_whole_and_says_what_it_replaces(visit):
    with visit(TEXT) as (page, tab):
        page.open_mention("New York Yankees")
        page.press("1 Enter")
        page.expect_text("#message", "Saved “New York Yankees” as PER.")
        page.search("Yankees")
        page.press("2")
        page.click_button("Replace…")
        page.expect_saves(
            "Replaces “New York Yankees” as PER. Saves “Yankees” as LOC; “New”, “York” as no label"
        )
        assert tab.list_spans() == [("New York Yankees", "PER")]
        page.press("Enter")
        page.expect_text("#message", "Saved “Yankees” as LOC.")
        assert tab.get_tags(range(3, 8)) == "O O O B-LOC O"


def test_the_cards_edits_outlive_search(visit, script_model):
    script_model("Nora", {"Nora": "LOC"})
    with visit(TEXT, answers="span") as (page, tab):
        page.press("1")
        page.search("Yankees")
        page.press("2 a")
        page.expect_text("#message", "and 11 more")
        page.press("Escape")
        page.open_mention("game3")
        page.press("1 Enter")
        page.expect_saves("Saves “Nora” as PER; “Then”, “saw” as no label")
        page.accept(1)
        assert tab.list_spans()[:2] == [("Nora", "PER"), ("Yankees", "LOC")]


def test_earlier_answers_are_revised_in_place_and_in_view(visit, script_model):
    script_model("Nora")
    with visit(TEXT, answers="span") as (page, tab):
        page.press("1")
        page.accept(1)
        for _ in range(9):
            tab.answer_word("LOC")
        page.click_button("Show more")
        rows = page("#history li")
        expect(rows).to_have_text([*["NoraLOC"] * 9, "NoraPER"])
        rows.last.click()
        page.expect_text("#prompt", "Revising")
        for selector in "#sentence", "#accept":
            expect(page(selector)).to_be_in_viewport(ratio=1)
        page.press("ArrowRight")
        page.expect_text("#saves", "“Nora saw” as PER; “the” as no label")
        page.press("Enter")
        expect(rows).to_have_text([*["NoraLOC"] * 9, "Nora sawPER"])
        page("#history-search").fill("the")  # part of the anonymous author's name
        expect(rows).to_have_count(0)
        page("#history-search").fill("saw")
        expect(rows).to_have_text(["Nora sawPER"])


def test_two_people_share_neither_undo_nor_a_review_card(visit, open_browser_tab, sailors):
    with visit(sailors) as (ana, tab):
        for answer_count in 1, 2:
            ana.press("1")
            ana.accept(answer_count)
        with ana.expect_popup() as popup:  # it inherits the tab's storage, as a duplicate does
            ana.evaluate("void open(location.href)")
        popup.value.wait_for_url(ana.url)
        ben = open_browser_tab(ana.url, popup.value)
        ben.press("u")
        ben.expect_text("#message", "nothing to undo")
        ben("#who").press_sequentially("Ben")
        for row in ben("#history button").all():
            row.click()
            ben.expect_text("#prompt", "Revising")
            ben.click_word("Nora")
            ben.press("2 Enter")
            ben.expect_text("#prompt", "whole sentence")

        ana.reload()
        for page in ana, ben:
            page.click_button("Review")
            page.expect_text("#note", "the page said PER; Ben said LOC. 0 reviewed")
        assert ana("#sentence").inner_text() != ben("#sentence").inner_text()
        for page in ana, ben:
            page.press("Enter")
            page.expect_text("#reason", "That is all")
        assert tab.count_examples() == {"PER": 0, "LOC": 2}


def test_messages_after_a_lost_reply_are_true(visit, sailors):
    with visit(sailors) as (page, tab):
        for answer_count in 1, 2:
            page.press(str(answer_count))
            page.accept(answer_count)
        page.intercept_once("**/undo", lambda route: route.abort())
        page.press("u")
        page.expect_text("#message", "The server is back. The undo was not saved.")
        assert tab.count_examples() == {"PER": 1, "LOC": 1}
        page.intercept_once("**/undo", lambda route: (route.fetch(), route.abort()))
        page.press("u")
        page.expect_text("#message", "The server is back. The undo was saved.")
        assert tab.count_examples() == {"PER": 1, "LOC": 0}


def test_a_tab_outlives_a_delay_and_a_restart(open_project, serve, open_browser_tab, sailors):
    with open_project(sailors, labels=LABELS) as tab, serve(tab) as address:
        page, routes = open_browser_tab(address), []
        page.intercept_once("**/answer", lambda route: routes.append(route))
        page.press("1 Enter")
        page.expect_text("#message", "Waiting for the server. Your last answer is not saved yet.")
        routes[0].continue_()
        expect(page("#answer-count")).to_have_text("1")
        expect(page("#message")).to_be_hidden()
    page.expect_text("#message", "not answering")
    page.press("2 Enter")
    page.expect_text("#message", "Your last answer may not have been saved.")
    with open_project(sailors) as tab, serve(tab, urlsplit(address).port):
        page.expect_text("#message", "The server is back. Your last answer was not saved.")
        page.press("2")
        page.accept(2)
        for answer_count in "10":  # also the answer from before the restart
            page.press("u")
            expect(page("#answer-count")).to_have_text(answer_count)
        stale = page.context.new_page()
        stale.goto(address.replace("secret", "earlier"))
        assert stale.inner_text("body").startswith("This address is incomplete or out of date.")


def test_similar_phrases_and_label_changes(visit, ferries):
    with visit(ferries[0]) as (page, tab):
        rows = page("#label-rows li")
        expect(rows).to_contain_text(["PERnone", "LOCnone"])
        page.search("oban")
        page.press("2 a")
        page.expect_text("#message", "Saved “Oban” as LOC, and 29 more.")
        first = page("#similar b").first
        rejected = first.inner_text()
        page.press("1 n")
        expect(first).not_to_have_text(rejected)
        accepted = first.inner_text()
        page.press("y")
        page.expect_text("#message", f"Saved “{accepted}” as PER.")
        page.press("Escape")
        expect(rows).to_contain_text(["PER1", "LOC30"])

        page.click_button("Ask more about LOC")
        page.expect_text("#prompt", "About LOC · ")
        page.click_button("Edit LOC")
        page.get_by_label("Name", exact=True).fill("a, b")
        page.keyboard.press("Enter")
        page.expect_text("#label-dialog .error", "not a label name")
        page.get_by_label("Name", exact=True).fill("Port")
        page.get_by_label("Description").fill("Where ferries call")
        page.keyboard.press("Enter")
        page.expect_text("#description", "Port Where ferries call")
        page.click_button("Edit Port")
        page.get_by_label("Merge into").select_option("PER")
        page.click_button("Merge into PER")
        expect(rows).to_have_count(1)
        page.press("n")
        page.get_by_label("Name", exact=True).fill("Ship")
        page.keyboard.press("Enter")
        page.click_button("Edit PER")
        page("#drop-label").dblclick()
        expect(page("#drop-title")).to_have_text("Drop PER and its 31 examples?")
        assert tab.count_examples() == {"PER": 31, "Ship": 0}
        page("#drop-dialog").get_by_role("button", name="Drop").click()
        page.expect_text("#message", "Dropped PER")
        assert tab.count_examples() == {"Ship": 0}


@pytest.fixture
def slow_finetuning(monkeypatch):
    """Fine-tuning waits at its third step, until it is stopped."""
    end_step, is_over = PageExpert.on_step_end, threading.Event()

    def wait_for_stop(expert, trainer, loss):
        while len(expert.step_times) == 2 and expert.should_finetune and not is_over.wait(0.01):
            pass
        end_step(expert, trainer, loss)

    monkeypatch.setattr(PageExpert, "on_step_end", wait_for_stop)
    monkeypatch.setattr("leaqi_torch.annotate.annotation._SHUTDOWN_DELAY", 6)
    yield
    is_over.set()


@pytest.mark.usefixtures("slow_finetuning")
def test_stopping_finetuning_leaves_the_frozen_tagger(open_browser_tab, sailors, encoder, tmp_path):
    directory, addresses = tmp_path / "my run", Queue()
    options = {"labels": LABELS, "encoder": encoder, "port": 0, "open_browser": False}
    pool = ThreadPoolExecutor(1)
    run = pool.submit(annotate_corpus, sailors, out=directory, on_ready=addresses.put, **options)
    page = open_browser_tab(addresses.get(timeout=60))

    def finish(finetune):
        page.click_button("Finish")
        page.get_by_label("fine-tune the encoder").set_checked(finetune)
        page.click_button("Save and stop")

    try:
        page.press("1")
        page.accept(1)
        (directory / "metrics.json").mkdir()
        finish(False)
        page.expect_text("#message", "Finish failed")
        (directory / "metrics.json").rmdir()
    finally:
        finish(True)
        page.expect_text("#reason", re.compile(r"Step \d+ of \d+\. About .+ left"))
        share, frozen = page("#progress").evaluate("(bar) => bar.value"), Tagger.load(directory)
        page.click_button("Stop fine-tuning")
    page.expect_text("#summary", f"leaqi predict {shlex.quote(str(directory))} FILE")
    page.expect_text("#summary", "the other 11 are the model's guesses")
    page.expect_text("#summary", str(run.result().label_files[0]))
    assert (0 < share < 1, "Fine-tuned" in page.inner_text("#summary")) == (True, False)
    assert Tagger.load(directory)(sailors.texts) == frozen(sailors.texts)
    assert not (directory / "answers.sqlite.address").exists()

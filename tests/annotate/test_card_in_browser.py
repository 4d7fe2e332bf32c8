"""Answering on the card, in headless Chromium, against a real server."""

import re
import time

import pytest
from playwright.sync_api import expect

from leaqi_torch import BindingRules, Corpus
from leaqi_torch.corpus import corpus_from_texts

TEXT = corpus_from_texts([f"Then Nora Vance sailed{n} from Oban to Port Ellis" for n in range(12)])
GUESSES = {"Oban": "LOC", "Port Ellis": "LOC"}
MANY_LABELS = {f"Category_{c}": "What it is for, at some length" for c in "ABCDEFGHIJKLMNOPQ"}
PHONE = {"size": (390, 760), "has_touch": True, "is_mobile": True}
REST = "the sentence's unmarked words as no label"


def create_long_text(word_count):
    words = [f"word{n}" for n in range(word_count)]
    words[word_count // 2] = "Nora"
    return Corpus.from_sentences([words, ["Nora", "left"]])


def test_span_answers_with_keyboard_and_mouse(visit, script_model):
    script_model("Nora")
    with visit(TEXT, answers="span") as (page, tab):
        expect(page("#prompt")).to_have_text("What is “Nora” here?")
        expect(page("#description")).to_have_text("PER A person")
        page.press("1 ArrowRight ArrowRight ArrowLeft Shift+ArrowLeft")
        assert page.get_selection() == "Then Nora Vance"
        page.press("Shift+ArrowRight")
        page.drag(page.get_point("to"), page.get_point("Port"))
        page.expect_saves("Choose a label for “to Port”")
        expect(page("#accept")).to_be_disabled()
        page.click_button("2LOC")
        page.drag_handle("end", "Ellis")
        page.drag_handle("start", "Port")
        page.click_word("Then")
        page.press("Backspace")
        expected = "Saves “Nora Vance” as PER; “Port Ellis” as LOC; “sailed0”, “to” as no label"
        page.expect_saves(expected)
        page.accept(1)
        assert tab.get_tags(range(9)) == "- B-PER I-PER O - - O B-LOC I-LOC"

        page.press("u")
        expect(page("#message")).to_have_text("Took back “Nora Vance” as PER, and 1 more.")
        page.expect_saves(expected)
        page.accept(1)
        page.press("s")
        page.expect_text("#totals", "skipped: 1")
        page("#history").get_by_role("button", name="Nora Vance").click()
        page.expect_text("#prompt", "Revising")
        page.press("2 u")
        page.expect_text("#message", "Took back your changes")
        page.expect_saves("Nothing has changed yet")
        page.press("r Enter")
        expect(page("#history li").last).to_have_text("Nora VanceLOC")
        page.press("u")
        expect(page("#history li").last).to_have_text("Nora VancePER")
        page.press("r")
        expect(page("#message")).to_have_text("Saved “Nora Vance” as LOC again.")
        assert not re.search(r"\b[BI]-|F1|heuristic", page.inner_text("body"))


def test_one_key_confirms_a_short_sentence(visit, script_model):
    script_model("Nora", GUESSES | {"Nora Vance": "LOC", "from": "PER"})
    with visit(TEXT) as (page, tab):
        expect(page("#prompt")).to_have_text("Is this whole sentence right?")
        page.press("1")
        page.click_word("from")
        page.click_button("No label")
        page.expect_saves(f"Saves “Nora Vance” as PER; “Oban”, “Port Ellis” as LOC; {REST}")
        page.accept(1)
        assert tab.get_tags(range(9)) == "O B-PER I-PER O O B-LOC O B-LOC I-LOC"
        page.press("u")
        expect(page("#answer-count")).to_have_text("0")
        assert tab.index.labels.answers == {}
        page.press("Escape w")
        page.expect_text("#prompt", "What is “Nora” here?")


def test_every_clicked_guess_is_saved(visit, script_model):
    script_model("Then", GUESSES | {"Vance": "PER"})
    with visit(TEXT, answers="span") as (page, tab):
        expect(page("#sentence .guess")).to_have_count(3)
        page.click_word("Oban")
        page.click_word("Ellis")
        expect(page("#sentence .guess")).to_have_text(["Vance"])
        page.accept(1)
        assert tab.list_spans() == [("Oban", "LOC"), ("Port Ellis", "LOC")]


def test_a_swipe_scrolls_and_selects_nothing(visit, script_model):
    script_model("Nora")
    with visit(create_long_text(200), PHONE) as (page, tab):
        expect(page("#scope")).to_be_disabled()
        page.wait_until_read()
        (x, y), devtools = page.get_point("word104"), page.context.new_cdp_session(page.page)
        scroll_top = page("#passage").evaluate("(node) => node.scrollTop")
        page.evaluate("addEventListener('scrollend', () => (window.hasScrolled = true), true)")
        start = time.time() - 2
        for step, kind in enumerate(["touchStart", *["touchMove"] * 6, "touchEnd"]):
            # The timestamps make it slow, because after a fling a tap would only stop the scroll.
            event = {"type": kind, "timestamp": start + 0.1 * step + (kind == "touchEnd")}
            points = [{"x": x + step, "y": y - 8 * step}] * (kind != "touchEnd")
            devtools.send("Input.dispatchTouchEvent", event | {"touchPoints": points})
        page.wait_for_function("() => window.hasScrolled")
        assert page("#passage").evaluate("(node) => node.scrollTop") > scroll_top
        assert page.get_selection() == "Nora"
        page("#labels").get_by_role("button", name="PER").tap()
        page.expect_saves("Saves “Nora” as PER; “word99”, “word101” as no label")
        page("#accept").tap()
        expect(page("#answer-count")).to_have_text("1")
        assert tab.list_spans() == [("Nora", "PER")]
        page.touchscreen.tap(*page.get_point("left"))
        expect(page("#sentence .selected")).to_have_text("left")


def test_nothing_out_of_view_is_confirmed(visit, script_model):
    script_model("Nora", GUESSES)
    with visit(TEXT) as (page, tab):
        page.evaluate("document.body.style.paddingBottom = '2000px'; scrollTo(0, 600)")
        page.press("Enter")
        page.expect_text("#message", "Not saved yet")
        expect(page("#sentence")).to_be_in_viewport(ratio=1)
        assert tab.index.labels.answers == {}
        page.accept(1)


def test_parts_of_a_word_by_mouse_and_by_keyboard(visit, script_model):
    script_model("Take")
    text = corpus_from_texts(["Take 250mg daily", "Take 40ml nightly"])
    with visit(text, labels=["DOSE", "UNIT"], min_resplit_growth=9) as (page, tab):
        page.drag(page.get_point("250mg", 0.05), page.get_point("250mg", 0.4))
        page.press("1")
        page.click_word("mg")
        page.press("2")
        page.expect_saves(f"Saves “250” as DOSE; “mg” as UNIT; {REST}")
        page.accept(1)
        page.press("ArrowDown Alt+ArrowLeft Alt+ArrowLeft 1 ArrowDown 2")
        page.accept(2)
        expected = [("250", "DOSE"), ("mg", "UNIT"), ("40", "DOSE"), ("ml", "UNIT")]
        assert tab.list_spans() == expected


def test_a_span_crosses_a_sentence_end(visit, script_model):
    script_model("Yahoo")
    with visit(corpus_from_texts(["She joined Yahoo! Japan in May."])) as (page, tab):
        assert tab.index.corpus.sentence_count == 2
        page.press("2 ArrowRight ArrowRight")
        page.accept(1)
        assert tab.list_spans() == [("Yahoo! Japan", "LOC")]
        assert tab.get_tags(range(8)) == "O O B-LOC I-LOC I-LOC - - -"


def test_a_binding_rules_match_is_settled(visit, script_model):
    script_model("Nora")
    with visit(TEXT, heuristics=[BindingRules([("Oban", "LOC")])]) as (page, tab):
        expect(page("#sentence .rule")).to_have_attribute("data-caption", "LOC · rule")
        page.click_word("Oban")
        page.press("1")
        page.expect_saves(f"Saves {REST}")
        page.accept(1)
        assert tab.get_tags(range(9)) == "O O O O O B-LOC O O O"


def test_a_pending_digit_is_shown_and_ends(visit, script_model):
    script_model("Nora")
    with visit(TEXT, labels=MANY_LABELS) as (page, _):
        page.clock.install(time=0)
        page.clock.pause_at(3600)
        page.press("1")
        expect(page("#labels-filter")).to_have_attribute("placeholder", "1… another digit?")
        page.press("2")
        page.expect_text("#saves", "“Nora” as Category_L")
        page.press("1")
        page.clock.run_for(1500)
        page.press("2")
        page.expect_text("#saves", "“Nora” as Category_B")
        page.press("f")
        page.keyboard.press("Enter")
        page.press("1 Escape 3")
        page.expect_text("#saves", "“Nora” as Category_C")


def test_a_label_is_chosen_by_name_with_the_likeliest_first(visit, sailors):
    tags = [["O", "B-Category_M", *["O"] * 5]] * 11 + [["O", None, *["O"] * 5]]
    text = Corpus.from_sentences(list(sailors.sentences()), tags)
    with visit(text, labels=MANY_LABELS) as (page, tab):
        page.press("l")
        page.keyboard.type("gory")
        expect(page("#labels button").first).to_have_text("13Category_M")
        page.keyboard.type("_q")
        expect(page("#labels button")).to_have_text(["17Category_Q"])
        page.press("Enter")
        page.accept(1)
        assert tab.list_spans()[-1] == ("Nora", "Category_Q")


@pytest.mark.parametrize("device", [{"size": (1024, 700)}, PHONE], ids=["laptop", "phone"])
def test_the_word_every_label_and_accept_are_in_view(visit, script_model, device):
    script_model("Nora")
    with visit(create_long_text(300), device, labels=MANY_LABELS) as (page, _):
        boxes = []
        for answer_count in 1, 2:
            buttons = page("#labels button").all()
            assert len(buttons) == 18
            for node in page("#sentence .asked"), *buttons[::4], buttons[-1], page("#accept"):
                expect(node).to_be_in_viewport(ratio=0.99)
            boxes.append(page("#accept").bounding_box())
            page.accept(answer_count)
        assert boxes[0] == boxes[1]


def test_a_double_press_is_one_answer(visit, script_model):
    script_model("Nora")
    with visit(TEXT) as (page, tab):
        page.wait_until_read()
        page.clock.install(time=0)
        page.clock.pause_at(3600)  # from here on, no time passes between presses
        page.keyboard.press("Enter")
        expect(page("#answer-count")).to_have_text("1")
        page.keyboard.press("Enter")
        page.clock.run_for(300)
        page("#accept").dispatch_event("click", {"detail": 2})  # a slow double click's second
        page.press("u")
        expect(page("#answer-count")).to_have_text("0")
        assert tab.get_status()["undo"] is None


def test_markup_is_only_text_and_the_check_has_no_guesses(visit):
    words = ["<script>document.title='x'</script>", "<img", "src=x", "onerror=alert(1)>"]
    options = {"labels": {"<i>A</i>": "<u>bold</u>"}, "answers": "span", "check_sentences": 1}
    with visit(Corpus.from_sentences([words] * 10), **options) as (page, _):
        expect(page("#sentence")).to_have_text(" ".join(words))
        page.press("1 Enter")
        page.expect_text("#history li", "<i>A</i>")
        page("#try").fill(words[0])
        expect(page("#tried")).to_have_text(words[0])
        page("#try").fill("a" * 16_000)
        page.expect_text("#try-note", "first 10,000 of these 16,000")
        page.click_button("Search")
        page("#phrase").fill("<img")
        page.expect_text("#mention-count", "9 mentions")
        assert page("body script, body img, body i, body u").count() == 0
        assert page.title() == "leaqi annotate"
        page.click_button("Close")

        page.click_button("Label sentences")
        expect(page("#prompt")).to_have_text("Check: mark every span in this sentence")
        assert page("#sentence mark").count() == 0
        page.press("ArrowDown 1 ArrowRight Enter")
        page.expect_text("#check", "1 of the 30 spans")
        page.click_button("Reserve more sentences")
        page.expect_text("#prompt", "Check: mark")
        expect(page("#answer-count")).to_have_text("1")


def test_plain_tags_keep_the_order_of_mixed_scripts(visit, script_model):
    script_model("חדש")
    orders = {"Google פתחה משרד חדש": [3, 2, 1, 0], "משרד חדש של New York": [3, 4, 2, 1, 0]}
    text = Corpus.from_sentences([sentence.split() for sentence in orders])
    with visit(text, labels=["A"], plain_tags=True) as (page, tab):
        for answer_count, (sentence, left_to_right) in enumerate(orders.items(), 1):
            page.press("ArrowUp " * 4)
            for _ in sentence.split():
                page.press("1 ArrowDown")
            xs = [page.get_point(word)[0] for word in sentence.split()]
            assert sorted(range(len(xs)), key=xs.__getitem__) == left_to_right
            page.accept(answer_count)
        assert tab.get_tags(range(9)) == " ".join("A" * 9)


def test_letters_work_on_other_layouts(visit, sailors):
    with visit(sailors) as (page, _):

        def press_key(key, code):
            page.wait_until_read()
            page("#card").dispatch_event("keydown", {"key": key, "code": code})

        press_key("\N{CYRILLIC SMALL LETTER YERU}", "KeyS")
        page.expect_text("#totals", "Skipped: 1")
        press_key("\N{HEBREW LETTER VAV}", "KeyU")
        page.expect_text("#message", "Took back the skip")
        press_key("n", "KeyL")  # Dvorak
        expect(page("#label-dialog")).to_be_visible()


def test_context_is_spaced_as_written(visit, script_model):
    script_model("Nora")
    texts = ["First record.", "It rained.  Nora  left,(twice). We ate."]
    with visit(corpus_from_texts(texts)) as (page, _):
        assert page("#sentence").inner_text() == "It rained.\nNora  left,(twice).\nWe ate."
        page.press("c")
        page.expect_text("#note", "Record 2 of 2")
        expect(page("#before")).to_have_text("First record.")
        page.press("c")
        expect(page("#before")).to_be_hidden()

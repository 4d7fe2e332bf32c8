"""Search, focus, review, labels and advice, through the page's own requests."""

import json
from dataclasses import replace

import numpy as np
import pytest

from leaqi_torch import Corpus, Gazetteer, Learner, Tagger, project_labels, train
from leaqi_torch.active_learning.stopping import Change
from leaqi_torch.annotate.cards import Card
from leaqi_torch.annotate.page_expert import PageConfig
from leaqi_torch.annotate.review import add_progress
from leaqi_torch.annotate.search import find_mentions
from leaqi_torch.annotate.status import (
    build_advice,
    describe_check,
    describe_quality,
    describe_trend,
)
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.experts import CallableExpert
from leaqi_torch.metrics import Check

LABELS = ["LOC", "ORG", "PER"]


@pytest.fixture
def tab(open_project, ferries):
    with open_project(ferries[0], **ferries[1]) as tab:
        yield tab


def test_search_finds_whole_words_within_a_sentence(open_project):
    texts = ["The US  gave us a type-2 bus.", "Us", "gave", "ha ha ha"]
    with open_project(corpus_from_texts(texts), labels=["A"]) as tab:

        def search(phrase):
            return [item["text"] for item in tab.list_mentions(phrase)]

        assert (search("us"), search("US")) == (["US", "us", "Us"], ["US"])
        assert (search("us gave"), search("type-2 bus")) == (["US  gave"], ["type-2 bus"])
        assert search("ha ha") == ["ha ha"]
        assert search(" ") == search("u") == search("ha " * 50) == []
        first = tab.list_mentions("US")[0]
        assert (first["before"], first["after"][:9]) == ("The ", "  gave us")


def test_labelling_all_mentions_spares_the_check_and_answers_and_is_one_undo(tab):
    items = tab.list_mentions("oban")
    assert len(items) == 30 - len(tab.index.check_sentences) == 27
    tab.label_mention(items[0], "PER")
    tab.label_mention(items[0], "LOC", 409)  # only a card shows what would be replaced
    reply = tab.post("label-all", phrase="oban", label="LOC")
    assert reply["message"] == "Saved “Oban” as LOC, and 25 more."
    assert (tab.count_examples(), reply["status"]["answerCount"]) == ({"PER": 1, "LOC": 26}, 0)
    tab.take_step("undo")
    assert tab.count_examples() == {"PER": 1, "LOC": 0}
    reserved = tab.get_revision(tab.index.corpus.sentence_offsets[tab.index.check_sentences[0]])
    assert "check sentence" in tab.label_mention(reserved["target"], "PER", 400)["error"]


@pytest.mark.parametrize("phrase", ["Ingrid", "Zelda"])
def test_similar_phrases_are_new_and_like_the_phrase(open_project, small_corpus, ferries, phrase):
    text = corpus_from_texts([*small_corpus.texts[:40], *ferries[0].read_text().splitlines()])
    with open_project(text, labels=LABELS) as tab:
        items = tab.post("similar", phrase=phrase, limit=6)["items"]
        assert len({item["text"] for item in items} - {phrase}) == 6
        assert sum(not item["text"].islower() for item in items) >= 5  # all this encoder knows
        for item in items:  # it would fail in a check sentence
            tab.label_mention(item, "PER", is_query=True)
        assert tab.get_status()["answerCount"] == 6


def test_questions_about_one_label(open_project, example_corpus):
    gold = example_corpus.select(range(200))
    with open_project(gold.unlabelled(), labels=[*LABELS, "GENE"], answers="span") as tab:
        tab.answer_from_gold(gold, 16)
        status = tab.wait_until_idle()
        assert (status["advice"]["step"], "GENE" in status["advice"]["text"]) == ("search", True)
        tab.focus = "PER"
        asked = tab.answer_from_gold(gold, 20)
        share = np.mean([tag.endswith("PER") for tag in gold.tags])
        assert np.mean([gold.tags[position].endswith("PER") for position in asked]) > 2 * share
        tab.focus = "GENE"
        assert tab.answer_from_gold(gold, 1)[0] not in asked


def test_review_shows_disagreements_and_doubts_until_they_are_settled(tab):
    ana, ben = tab.open_another("a", "Ana"), tab.open_another("b", "Ben")
    first, second = (words.start for words in find_mentions(tab.expert.session, "Oban")[:2])
    ana.revise(first, (5, 6, "PER"))
    for phrase, label in [("Oban", "LOC"), ("Nora", "PER"), ("Mei", "PER"), ("sailed to", "")]:
        ana.post("label-all", phrase=phrase, label=label)
    ben.revise(second - 2, (3, 4, "LOC"))
    ana.mode = ben.mode = "review"
    disputed = ana.get_question()
    assert disputed["position"] == second - 2
    assert disputed["note"].startswith("Ana said no label; Ben said LOC. 0 reviewed")
    assert "1 reviewed, 1 changed" in ana.answer(disputed, (3, 4, None))["question"]["note"]
    assert ana.take_step("undo")["question"]["note"] == disputed["note"]
    ana.take_step("redo")
    doubted = ana.get_question()
    assert (doubted["position"], "would choose LOC" in doubted["note"]) == (first, True)
    ana.answer(doubted, (5, 6, "PER"))  # unchanged
    ana.post("leave")
    while question := ben.post("state")["question"]:
        assert ben.add_positions(question)["position"] not in (first, second - 2)
        ben.skip(question)


def test_review_advises_stopping_after_ten_unchanged_cards():
    def get_note(changes):
        return add_progress(Card(0, 1), changes, 7).note

    assert "11 reviewed, 1 changed, 7 left. You can stop" in get_note([True, *[False] * 10])
    assert "stop" not in get_note([False] * 9) + get_note([*[False] * 10, True])


def test_names_reach_the_export_and_a_persons_skip_stays(tab, tmp_path):
    ana = tab.open_another("a", " Ana  Vale ")
    position = ana.answer_word("PER")["position"]
    ana.skip(ana.get_question())
    lines = tab.finish("jsonl").label_files[1].read_text().splitlines()
    authors = [name for line in lines for name in json.loads(line)["who"]]
    assert {i: name for i, name in enumerate(authors) if name} == {position: "Ana Vale"}
    tab.index.store.reopen_final_skips()
    tab.index.load()
    assert "skipped: 1" in tab.get_status()["totals"]


def test_labels_change_under_a_running_learner(open_project, ferries, tmp_path):
    path, options = ferries
    test = Corpus.from_sentences([["to", "Oban"]], [["O", "B-LOC"]])
    with open_project(path, test=test, **options) as tab:
        tab.post("label-all", phrase="Oban", label="LOC")
        tab.post("label-all", phrase="Nora", label="PER")
        tab.finish()
    with open_project(path, test=test) as tab:
        question, epoch = tab.get_question(), tab.queue.epoch
        assert "two labels" in tab.post("add-label", name="per", description="")["message"]
        tab.post("edit-label", old="PER", name="PER", description="")
        assert tab.get_question()["position"] == question["position"]
        reply = tab.post("edit-label", old="LOC", name="Body part", description="Where")
        assert "out of date until the next Finish" in reply["message"]
        assert "labels have changed" in tab.answer(question, status=409, epoch=epoch)["error"]
        assert Tagger.load(tmp_path / "run").tagset.labels == ("PER", "Body part")
        tab.post("edit-label", old="PER", name="per", description="")
        nora_count = tab.count_examples()["per"]
        tab.post("drop-label", name="per")
        assert list(tab.count_examples()) == ["Body part"]
        assert "must stay" in tab.post("drop-label", 400, name="Body part")["error"]
        assert "no label" in tab.post("edit-label", 400, old="X", name="X", description="")["error"]
        tab.post("add-label", name="per", description="")
        assert tab.count_examples() == {"Body part": 27, "per": nora_count} and nora_count
        tab.wait_until_idle()
        assert tab.expert.offer.task.heuristic[5] == tab.expert.offer.tagger.tagset.ids(
            ["B-Body part"]
        )
        assert tab.finish().metrics.scores["test"].overall.gold == 1
    assert [(row.name, row.description) for row in project_labels(tmp_path / "run")] == [
        ("Body part", "Where"),
        ("per", ""),
    ]


def test_a_description_and_a_heuristic_column_follow_an_edit(open_project):
    text = replace(Corpus.from_sentences([["to", "Oban"]] * 9), heuristic_tags=["O", "B-LOC"] * 9)
    with open_project(text, labels=["LOC"]) as tab:
        for old, description in (("LOC", "Old"), ("Place", "A port")):
            tab.post("edit-label", old=old, name="Place", description=description)
            tab.wait_until_idle()
        assert tab.expert.session.problem.descriptions == {"Place": "A port"}
        assert tab.expert.session.problem.heuristic_ids[:2].tolist() == [0, 1]


def test_labels_that_differ_only_in_case_get_a_warning(open_project, ferries, caplog):
    with open_project(ferries[0], labels=["Disease", "B-cell", "Body part", "disease"]):
        assert "Disease and disease are two labels" in caplog.text


def test_the_check_grows_to_half_of_the_text(open_project, ferries, caplog):
    with open_project(ferries[0], **ferries[1]) as tab:
        first = tab.index.check_sentences.tolist()
    with open_project(ferries[0], check_sentences=8) as tab:
        assert len(tab.index.check_sentences) == 8
        assert tab.index.check_sentences[:3].tolist() == first
        assert tab.post("grow-check")["message"] == "Reserved 7 more sentences."
        tab.wait_until_idle()
        asked = tab.expert.offer._locate(tab.expert.offer.cards[""])
        assert not np.isin(tab.index.corpus.find_sentences(asked), tab.index.check_sentences).any()
    with open_project(ferries[0], check_sentences=100) as tab:
        assert "allows only 15" in caplog.text


def test_fits_get_rarer_as_labels_grow_and_none_is_lost(open_project, example_corpus, monkeypatch):
    gold, fits, teacher = example_corpus.select(range(150)), [], Learner.teacher
    with open_project(gold.unlabelled(), labels=LABELS) as tab:
        directory = tab.index.store.path.parent
    expert = CallableExpert(lambda question: ["O"] * len(question.asked))
    train(gold.unlabelled(), out=directory, resume=True, expert=expert, budget=250)
    monkeypatch.setattr(Learner, "teacher", lambda self: fits.append(self.queries) or teacher(self))
    with open_project(gold.unlabelled(), resume=True, config=PageConfig(fast_fit_size=30)) as tab:
        assert fits[0] == 250
        fits.clear()
        tab.answer_from_gold(gold, 12)
        tab.take_step("undo")
        tab.wait_until_idle()
        assert fits == []
        assert tab.finish().metrics.expert_queries == 261


def test_the_next_question_reflects_an_answer_before_any_fit(open_project):
    text = Corpus.from_sentences([[str(n), "Oban"] for n in range(9)], [["O", None]] * 9)
    with open_project(text, labels=LABELS, heuristics=[Gazetteer({"Oban": "LOC"})]) as tab:
        question = tab.get_question()
        with tab.expert.pause_training():
            following = tab.answer(question, (1, 2, "PER"))["question"]
        assert [span["label"] for span in following["spans"]] == ["PER"]


def test_stopping_is_advised_only_after_convergence():
    def get_step(share, answer_count, example_count=9):
        change = Change(round(answer_count / 1.5), answer_count, share)
        advice = build_advice(change, answer_count, "answers", {"A": 99, "B": example_count})
        return advice.get("step")

    assert get_step(0.03, 1200) == "finish"
    assert get_step(0.03, 500) is get_step(0.1, 1200) is get_step(0, 40) is None
    assert get_step(0, 1200, example_count=2) == get_step(0.5, 20, example_count=0) == "search"
    assert "too early" in describe_trend(Change(20, 30, 0), 30)


def test_a_score_is_as_precise_as_the_check_allows():
    assert "roughly 7 in 10" in describe_quality(Check(score=0.72, low=0.55, high=0.86))
    assert "72 in 100" in describe_quality(Check(score=0.72, low=0.66, high=0.78))
    assert describe_quality(Check()) == ""
    assert "too short" in describe_check(Check(sentences=10, spans=2), 60, "span")
    assert "2 of the 30" in describe_check(Check(sentences=10, spans=2), 600, "span")

"""Questions, answers and refusals, through the page's own requests."""

import json

import pytest

from leaqi_torch import Corpus, Gazetteer
from leaqi_torch.annotate import queue
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.annotation_store import Kind

GOLD = [(0, 1, None), (1, 3, "PER"), (3, 5, None), (5, 6, "LOC"), (6, 8, None)]
"""Of every sentence of ``ferries``."""


def read_answers(tab):
    """Return each word's tag and kind, from the file."""
    index = AnnotationIndex(tab.index.store, tab.index.corpus, tab.index.schema)
    return {position: (answer.tag, answer.kind) for position, answer in index.answers.items()}


def list_history(tab, search=""):
    items = tab.post("history", search=search, limit=20)["items"]
    return [(item["text"], item["caption"]) for item in items]


@pytest.fixture
def tab(open_project, ferries):
    with open_project(ferries[0], **ferries[1]) as tab:
        yield tab


def test_a_sentence_answer_is_one_query_and_one_undo(tab):
    question = tab.get_question()
    tab.answer(question, *GOLD, isSentence=True)
    assert tab.get_tags(question["range"]) == "O B-PER I-PER O O B-LOC O O"
    queries = [position for position, (_, kind) in read_answers(tab).items() if kind is Kind.ASKED]
    assert queries == [question["position"]]
    status = tab.wait_until_idle()
    assert (status["answerCount"], status["totals"]) == (1, "Words labelled: 8, whole sentences: 1")
    assert list_history(tab) == [(question["text"], "sentence")]
    assert tab.take_step("undo")["message"] == f"Took back the sentence “{question['text']}”."
    assert read_answers(tab) == {}


def test_the_model_learns_from_the_answers(tab):
    for _ in range(6):
        tab.answer(tab.get_question(), *GOLD)
    tab.wait_until_idle()
    spans = tab.post("try", text="🚲 Then Ada Norason sailed to Oban again.")["spans"]
    found = [(span["start"], span["text"], span["label"]) for span in spans]
    assert found[-2:] == [(7, "Ada Norason", "PER"), (29, "Oban", "LOC")]


def test_only_the_marks_are_stored(tab):
    question = tab.answer_word("PER")
    assert read_answers(tab) == {question["position"]: ("B-PER", Kind.ASKED)}


def test_undo_gives_the_question_back_and_the_learner_forgets(tab):
    question = tab.get_question()
    entry = tab.answer(question, *GOLD)["status"]["undo"]
    answers, _ = read_answers(tab), tab.wait_until_idle()
    assert tab.post("undo", entry=entry)["question"]["target"] == question["target"]
    tab.post("undo", 409, entry=entry)  # sent twice
    assert (read_answers(tab), tab.wait_until_idle()["answerCount"]) == ({}, 0)
    assert (tab.expert.offer.learner.labels.tags[question["range"]] < 0).all()
    assert tab.post("redo", entry=entry)["question"]["target"] != question["target"]
    tab.post("redo", 409, entry=entry)
    assert read_answers(tab) == answers


def test_a_correction_stays_one_query_and_can_be_undone(tab):
    question = tab.get_question()
    index, position = question["asked"], question["position"]
    tab.answer(question, (0, 8, "PER"))
    assert tab.get_revision(position)["spans"] == [
        question["sentence"] | {"label": "PER", "source": "saved"}
    ]
    tab.revise(position, *((i, i + 1, "LOC" if i == index else None) for i in range(8)))
    word = tab.index.corpus.words[position]
    assert (tab.list_spans(), tab.get_status()["answerCount"]) == ([(word, "LOC")], 1)
    assert list_history(tab) == list_history(tab, "loc") == [(word, "LOC")]
    assert tab.take_step("undo")["message"] == f"Took back “{word}” as LOC."
    assert tab.list_spans() == [(question["text"], "PER")]


def test_a_skipped_question_can_be_answered_later(tab):
    tab.skip(question := tab.get_question())
    assert read_answers(tab) == {question["position"]: (None, Kind.SKIPPED)}
    tab.revise(question["position"], *GOLD)
    status = tab.get_status()
    assert (status["answerCount"], "skipped" in status["totals"]) == (1, False)


def test_a_skipped_sentence_is_not_asked_about_again(open_project, ferries):
    with open_project(
        corpus_from_texts(ferries[0].read_text().splitlines()[:4]), **ferries[1]
    ) as tab:
        for _ in range(4):
            tab.skip(question := tab.get_question(), is_sentence=True)
        status = tab.wait_until_idle()
        assert (status["isExhausted"], status["totals"]) == (True, "Skipped: 4")
        assert [caption for _, caption in list_history(tab)] == ["skipped"] * 4
        assert tab.take_step("undo")["question"]["target"] == question["target"]
        tab.answer(tab.get_question(), *GOLD, isSentence=True)
        assert tab.finish().metrics.expert_queries == 1


def test_nobody_undoes_anothers_step(tab):
    ben, question = tab.open_another("second", "Ben"), tab.answer_word("PER")
    index, position, entry = question["asked"], question["position"], tab.get_status()["undo"]
    ben.revise(position, (index, index + 1, "LOC"))
    for stranger in (ben, tab.open_another("third"), tab.open_another("first", "Cleo")):
        stranger.post("undo", 409, entry=entry)
    assert "Another answer about it stands" in tab.take_step("undo")["message"]
    assert read_answers(tab)[position][0] == "B-LOC"
    tab.take_step("redo")
    ben.take_step("undo")
    assert read_answers(tab) == {position: ("B-PER", Kind.ASKED)}
    answers = tab.index.labels.answers
    tab.index.load()
    assert tab.index.labels.answers == answers


def test_an_answer_to_an_outdated_card_is_refused(tab):
    question = tab.get_question()
    other = 7 - question["asked"]
    tab.open_another("second").revise(question["position"], (other, other + 1, "LOC"))
    assert "just changed" in tab.answer(question, *GOLD, status=409)["error"]
    assert len(read_answers(tab)) == 1


def test_tabs_never_share_a_sentence(tab, monkeypatch):
    tabs = [tab.open_another(str(n)) for n in range(12)]
    questions = [each.get_question() for each in tabs]
    assert len({question["range"] for question in questions}) == 12
    assert tabs[0].get_question() == questions[0]
    assert "another tab" in tabs[1].answer(questions[0], *GOLD, status=409)["error"]
    tabs[1].answer(questions[1], *GOLD)
    tabs[1].answer(questions[1], *GOLD, status=409)  # sent twice
    tabs[0].post("leave")
    assert "0" not in tab.queue.tabs
    monkeypatch.setattr(queue, "TAB_TIMEOUT", 0)
    tab.get_question()
    assert list(tab.queue.tabs) == ["first"]


def test_parts_of_a_word_are_learnt_and_exported(open_project):
    texts = [f"Take {amount}mg daily" for amount in range(100, 900, 50)]
    with open_project(corpus_from_texts(texts), labels=["DOSE", "UNIT"], check_sentences=0) as tab:
        for record in range(6):
            origin = int(tab.index.corpus.text_offsets[record])
            ranges = [(0, 4, None), (5, 8, "DOSE"), (8, 10, "UNIT"), (11, 16, None)]
            marks = [{"start": origin + a, "end": origin + b, "label": c} for a, b, c in ranges]
            card = tab.post("state", revising=marks)["revision"]
            tab.post("revise", **card["target"], version=card["version"], marks=marks, isNew=True)
            tab.wait_until(lambda: tab.index.corpus.words[1:3] == ["100", "mg"])
            tab.wait_until_idle()
        assert tab.list_spans()[:2] == [("100", "DOSE"), ("mg", "UNIT")]
        run = tab.finish("jsonl")
    expected = [("750", "DOSE"), ("mg", "UNIT")]
    assert [(span.text, span.label) for span in run.tagger("Take 750mg daily").spans] == expected
    first = json.loads(run.label_files[1].read_text().splitlines()[0])
    assert [span["text"] for span in first["spans"]] == ["100", "mg"]


def test_a_gazetteer_outlives_a_new_label_and_a_restart(open_project, ferries):
    path, options = ferries[0], {"heuristics": [Gazetteer(["Oban"])]}
    with open_project(path, labels=["LOC"], **options) as tab:
        tab.post("add-label", name="PER", description="A name")
        for name, message in [("PER", "already"), ("O", "is a tag")]:
            assert message in tab.post("add-label", 400, name=name, description="")["error"]
        tab.answer(tab.get_question(), *GOLD)
    with open_project(path, **options) as tab:
        assert tab.count_examples() == {"LOC": 1, "PER": 1}
        assert tab.index.schema.descriptions["PER"] == "A name"
        tagger = tab.expert.offer.tagger
        assert tagger.heuristics[0].tag(tab.index.corpus, tagger.tagset)[5] == "B-LOC"


def test_plain_tags_to_the_last_question(open_project):
    sentences = [["dogs", "bark"], ["cats", "sleep", "often"]]
    gold = Corpus.from_sentences(sentences, [["N", "V"], ["N", "V", "ADV"]])
    with open_project(gold.unlabelled(), labels="N,V,ADV", plain_tags=True) as tab:
        assert "no label None" in tab.answer(tab.get_question(), (0, 1, None), status=400)["error"]
        assert sorted(tab.answer_from_gold(gold, 5)) == [0, 1, 2, 3, 4]
        assert tab.wait_until_idle()["advice"]["step"] == "finish"
        assert tab.post("state")["question"] is None
        assert tab.finish().tagger([sentences[1]])[0].tags == ["N", "V", "ADV"]


def test_a_wrong_token_host_or_origin_is_refused(tab):
    def get_code(path="/secret/", **headers):
        with tab.client.get(path, headers=headers) as response:
            return response.status_code

    assert get_code() == get_code("/secret/main.js") == 200
    assert get_code(Host="lab.example:80") == get_code(Host="[::1]:9") == 200
    assert get_code(Host="localhost:9", Origin="http://localhost:9") == 200
    for path in ("/", "/main.js", "/wrong/", "/sécret/", "/secre/api/status"):
        assert get_code(path) == 403
    assert get_code(Host="other.example") == get_code(Host="localhost.other.example") == 403
    for origin in ("http://other.example", "null", "http://localhost:9"):
        assert get_code(Origin=origin) == 403
    assert get_code("/secret/web.py") == get_code("/secret/..%2Fweb.py") == 404
    with tab.client.get("/secret/") as page:
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]


def test_malformed_requests_get_a_reason(tab):
    def send(data, kind="application/json"):
        return tab.client.post("/secret/api/try", data=data, content_type=kind).status_code

    assert [send("{"), send("[]"), send("[" * 100_000), send('{"text": "\\ud800"}')] == [400] * 4
    assert (send("{}", "text/plain"), send(" " * 1_000_001)) == (415, 413)
    assert "10,000 characters" in tab.post("try", 413, text="a" * 10_001)["error"]
    assert tab.post("try", text="")["spans"] == []
    question = tab.get_question()
    other = 7 - question["asked"]
    for spans, message in [
        ([], "at least one mark"),
        ([(0, 8, "B-PER")], "no label 'B-PER'"),
        ([(0, 8, "PER"), (0, 2, None)], "overlap"),
        ([(other, other + 1, "PER")], "or skip it"),
    ]:
        assert message in tab.answer(question, *spans, status=400)["error"]
    assert "'start'" in tab.answer(question, *GOLD, status=400, start="1")["error"]
    assert "Each mark" in tab.answer(question, status=400, marks=[{"start": 0}])["error"]
    assert "mode" in tab.post("state", 400, mode="peek")["error"]
    assert "format" in tab.post("finish", 400, format="pdf", finetune=False)["error"]
    assert "restarted" in tab.answer(question, *GOLD, status=409, epoch="")["error"]
    for action in "undo", "redo":
        tab.post(action, 409, entry=10**30)
    for start, end in ((-1, 2), (3, 2), (0, 100), (3, 10**30), (10**30, 0)):
        tab.label_mention({"start": start, "end": end}, "PER", 400)
    assert read_answers(tab) == {}

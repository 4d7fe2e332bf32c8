import json
import threading

import numpy as np
from chat_server import tag_capitals

from leaqi_torch.corpus.excerpts import get_sentence_range, get_text
from leaqi_torch.heuristics import LanguageModelHeuristic


def test_questions_come_before_its_replies_which_then_guide_them(open_project, ferries, server):
    may_reply = threading.Event()
    server.reply = lambda question: (may_reply.wait(120), tag_capitals(question))[1]
    heuristics = [LanguageModelHeuristic(server.url, "small")]
    with open_project(ferries[0], labels=["PER"], heuristics=heuristics) as tab:
        tab.answer_word(None)
        assert "has read 0 of at most 500" in tab.wait_until_idle()["heuristic"]
        may_reply.set()
        corpus, reserved = tab.index.corpus, tab.index.check_sentences
        expected = len(corpus) - len(corpus.get_positions(reserved))
        tab.wait_until(lambda: np.sum(tab.expert.offer.task.heuristic >= 0) == expected)
        assert tab.finish().metrics.expert_queries == 1
    sent = [json.loads(request["messages"][1]["content"])["text"] for request in server.requests]
    check = [
        get_text(corpus, get_sentence_range(corpus, corpus.sentence_offsets[s])) for s in reserved
    ]
    assert (len(sent), len(check), set(sent) & set(check)) == (27, 3, set())


def test_the_page_resumes_when_it_fails(open_project, ferries, server):
    server.reply = lambda question: (401, {})
    heuristics = [LanguageModelHeuristic(server.url, "small")]
    with open_project(ferries[0], labels=["PER"], heuristics=heuristics) as tab:
        tab.wait_until(lambda: "--heuristic-key-variable" in tab.get_status()["heuristic"])
        assert tab.get_question()

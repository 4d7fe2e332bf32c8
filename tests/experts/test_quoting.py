import numpy as np
import pytest
from chat_server import completion, quoting

from leaqi_torch import train
from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.experts import AnswerLog, Kind, LanguageModelExpert
from leaqi_torch.experts.prompt import tag_quotes
from leaqi_torch.experts.querying import QuotingExpert

TAGSET = TagSet(("PER",))


@pytest.mark.parametrize(
    ("sentence", "quotes", "tags"),
    [
        ("Nora met Nora", [("Nora", "A")], "B-A O B-A"),
        ("Paris left Paris", [("Paris", "A"), ("Paris", "B")], "B-A O B-B"),
        ("New York and York", [("York", "A"), ("New York", "B")], "B-B I-B O B-A"),
        ("Zoë O ’ Neil", [("Zoe\u0308 O'Neil", "A")], "B-A I-A I-A I-A"),
        ("US and us", [("US", "A")], "B-A O O"),
        ("NORA went", [("Nora", "A"), (" ", "B")], "B-A O"),
        ("Oslo-based Oslon", [("Oslo", "A")], "B-A O"),
        ("在 北 京 了", [("北京", "A")], "O B-A I-A O"),
        ("Nora met Vance", [("Nora", "A"), ("Vince", "A")], "B-A _ _"),
        ("It rained", [], "O O"),
    ],
)
def test_quotes_become_tags(sentence, quotes, tags):
    assert " ".join(tag or "_" for tag in tag_quotes(sentence.split(), quotes)) == tags


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (quoting(("Vance", "PER")), "misquoted"),
        (quoting(("Nora", "ORG")), "malformed"),
        (quoting((7, "PER")), "malformed"),
        (completion('{"spans": ""}'), "malformed"),
        (completion('{"spans": ["Nora"]}'), "malformed"),
    ],
)
def test_unusable_quotes_are_never_labels(server, reply, reason):
    server.reply = lambda question: reply
    model, corpus = LanguageModelExpert(server.url, "small"), Corpus.from_sentences([["Nora"]])
    (answers,) = QuotingExpert(model).answer(corpus, TAGSET, np.array([0]))
    assert (answers.tags.tolist(), model.usage.unusable) == ([-1], {reason: 1})


def test_span_answers_cost_one_request_a_sentence_and_one_query_each(server, encoder, tmp_path):
    names = ["Nora Vance", "Kwame Ellis", "Ingrid Moss"]
    text = Corpus.from_sentences([f"then {name} went home again".split() for name in names])
    options = {"labels": {"PER": "People"}, "encoder": encoder, "out": tmp_path}
    expert = LanguageModelExpert(server.url, "small")
    run = train(text, expert=expert, answers="span", budget=100, **options)
    assert len(server.requests) == expert.usage.replies == 3
    assert "- PER: People" in server.requests[0]["messages"][0]["content"]
    with AnswerLog(tmp_path / "answers.sqlite") as log:
        logged = log.answers(text, TAGSET)
    assert logged.tags[np.argsort(logged.positions)].tolist() == [0, 1, 2, 0, 0, 0] * 3
    assert (logged.kinds == Kind.ASKED).sum() == run.metrics.expert_queries < len(text)

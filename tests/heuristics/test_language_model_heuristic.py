import json
import subprocess
import sys
import threading

import pytest
from chat_server import KEY, completion, tag_capitals
from click.testing import CliRunner

from leaqi_torch import Corpus, Gazetteer, LeaqiError, TagSet, project_labels, train
from leaqi_torch.cli import main
from leaqi_torch.heuristics import LanguageModelHeuristic

NAMES = ["Nora Vance", "Kwame", "Ingrid", "Tomas", "Beatriz", "Anil", "Mei", "Olu", "Sven", "Ada"]
LINES = [f"then {name} went home" for name in NAMES]


def build_corpus(lines=LINES):
    return Corpus.from_sentences([line.split() for line in lines])


def list_sent_texts(server):
    return [json.loads(request["messages"][1]["content"])["text"] for request in server.requests]


@pytest.fixture
def run(server, encoder, tmp_path):
    def run_training(lines=LINES, *others, model="small", sentences=None, **options):
        given = (
            [LanguageModelHeuristic(server.url, model, budget=sentences, concurrency=1, retries=0)]
            if model
            else []
        )
        options = {"strategy": "heuristic", "resume": True, "out": tmp_path / "run"} | options
        return train(
            build_corpus(lines), heuristics=[*others, *given], encoder=encoder, **options
        ).metrics

    return run_training


def test_alone_it_labels_its_budget_of_sentences_once_and_abstains_elsewhere(server):
    heuristic = LanguageModelHeuristic(server.url, "small", budget=3)
    corpus = build_corpus([*LINES[1:5], *LINES[1:5], "word " * 301])
    tags = heuristic.tag(corpus, TagSet(("PER",)))
    assert heuristic.tag(corpus, TagSet(("PER",))) == tags
    assert len(list_sent_texts(server)) == len(set(list_sent_texts(server))) == 3
    assert (tags.count("B-PER"), tags.count("O"), tags[:16]) == (6, 18, tags[16:32])


def test_under_plain_tags_it_tags_each_word(server):
    server.reply = lambda question: completion('{"0": "PRON", "1": "VERB"}')
    tagset = TagSet(("PRON", "VERB"), spans=False)
    assert LanguageModelHeuristic(server.url, "small").tag(build_corpus(["I go"]), tagset) == [
        "PRON",
        "VERB",
    ]


def test_replies_outlive_a_rename_new_text_and_the_option_itself(run, server, tmp_path):
    assert run(LINES[1:], labels={"PER": "People"}, sentences=4).curve[-1].heuristic_labels == 16
    project_labels(tmp_path / "run", rename={"PER": "Person"})
    assert run(LINES[1:]).curve[-1].heuristic_labels == 16  # the budget is remembered
    assert run(LINES[1:], model=None).curve[-1].heuristic_labels == 16
    assert len(server.requests) == 4
    server.reply = lambda question: completion('{"spans": []}')
    run([f"{line} ." for line in LINES] + LINES[:0:-1], sentences=30)
    assert len(list_sent_texts(server)) == len(set(list_sent_texts(server))) == 19
    assert "- Person: People" in server.requests[-1]["messages"][0]["content"]


def test_each_model_has_its_own_replies(run, server):
    for model in "small", "large", "small":
        run(labels="PER", model=model, sentences=2)
    assert [request["model"] for request in server.requests] == ["small"] * 2 + ["large"] * 2


def test_after_an_outage_it_sends_what_an_uninterrupted_run_would(run, server):
    run(labels="PER", sentences=6, out=None, resume=False)
    uninterrupted, server.requests = list_sent_texts(server), []
    server.reply = lambda question: (
        (500, {}) if len(server.requests) == 3 else tag_capitals(question)
    )
    with pytest.raises(LeaqiError, match="The heuristic at"):
        run(labels="PER", sentences=6)
    run()
    assert list_sent_texts(server) == [*uninterrupted[:3], *uninterrupted[2:]]


def test_nothing_is_sent_for_an_invalid_run_or_one_that_ignores_heuristics(run, server):
    with pytest.raises(LeaqiError, match="None of the labels"):
        run(LINES, Gazetteer({"Nora": "NAME"}), labels="PER")
    gold = Corpus.from_sentences([["Nora", "went"]], [["B-PER", "O"]])
    run(labelled=gold, strategy="active", budget=0)
    assert server.requests == []


def test_the_command_is_killed_and_pays_only_for_the_reply_under_way(
    server, tiny_encoder, tmp_path
):
    (tmp_path / "text.txt").write_text("\n".join(LINES))
    command = ["train", "--train", tmp_path / "text.txt", "--out", tmp_path / "run", "--resume"]
    command += ["--labels", "PER", "--strategy", "heuristic", "--encoder", tiny_encoder]
    command += ["--heuristic-url", server.url, "--heuristic-model", "small,fast"]
    command += ["--heuristic-budget", "8", "--heuristic-concurrency", "1"]
    command, fifth = list(map(str, command)), threading.Event()

    def reply(question):
        if len(server.requests) == 5:
            process.kill()
            fifth.set()
        return tag_capitals(question)

    server.reply = reply
    with subprocess.Popen([sys.executable, "-m", "leaqi_torch", *command]) as process:
        process.wait()
    assert fifth.wait(60)
    assert "heuristic usage   4 replies" in CliRunner().invoke(main, command).stdout
    assert len(set(list_sent_texts(server))) == 8
    assert server.requests[0]["model"] == "small,fast"
    assert not any(KEY in str(request["headers"]) for request in server.requests)

"""Resuming a project with more text, other experts and labels that the user already has."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from leaqi_torch import (
    Encoder,
    FeatureCache,
    Finetuning,
    LeaqiError,
    Tagger,
    Trainer,
    TrainingArguments,
    read_corpus,
    train,
)
from leaqi_torch.cli import main
from leaqi_torch.experts import AnswerLog, CallableExpert
from leaqi_torch.heuristics import FunctionHeuristic, Regexes
from leaqi_torch.modeling.hub import ModelRevision

LABELS = "LOC,ORG,PER"


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def run(small_corpus, encoder, directory):
    def run(data=small_corpus, **options):
        return train(data, **{"encoder": encoder, "out": directory, "test": small_corpus} | options)

    return run


@pytest.fixture
def expert(example_corpus):
    """Knows the example's sentences, and lists the words that it was asked about."""
    bounds = example_corpus.record_word_offsets
    known = {
        text: example_corpus.tags[at:]
        for text, at in zip(example_corpus.texts, bounds, strict=False)
    }

    def knowing(question):
        expert.asked += [(question.text, at) for at in question.asked]
        return [known[question.text][at] for at in question.asked]

    expert = CallableExpert(knowing)
    expert.asked = []
    return expert


def test_earlier_answers_and_heuristics_teach_when_only_new_text_is_given(
    run, example_corpus, small_corpus, gazetteer, directory
):
    first = run(budget=150, heuristics=[gazetteer])
    later = run(example_corpus.select(range(500, 510)), resume=True, budget=155)
    assert later.metrics.expert_queries == 155
    assert later.metrics.score > first.metrics.score - 0.05
    assert [len(h) for h in later.tagger.heuristics] == [len(gazetteer)]
    texts = small_corpus.texts[:20]
    assert Tagger.load(directory / "earlier-1", device="cpu")(texts) == first.tagger(texts)


def test_a_given_heuristic_replaces_the_saved_ones_of_its_kind(run, gazetteer):
    def saved(**options):
        heuristics = run(resume=True, budget=5, **options).tagger.heuristics
        return [h.to_data().get("rules", "list") for h in heuristics]

    function = FunctionHeuristic(lambda words: [None] * len(words))
    saved(heuristics=[function, gazetteer])
    assert saved(heuristics=[function, Regexes([("Oban", "LOC")])]) == [[["Oban", "LOC"]], "list"]
    with pytest.raises(LeaqiError, match=r"used the function <lambda>.*--forget-heuristics"):
        saved()
    with pytest.raises(LeaqiError, match="None of the labels"):
        saved(heuristics=[function, Regexes([("Oban", "TOWN")])])
    assert saved(heuristics=[function]) == [[["Oban", "LOC"]], "list"]
    assert saved(forget_heuristics=True) == saved() == []


def test_labels_that_the_user_has_teach_at_no_cost(run, small_corpus, expert, directory):
    known = small_corpus.record_word_offsets[60]
    partly = replace(
        small_corpus, tags=small_corpus.tags[:known] + [None] * (len(small_corpus) - known)
    )
    done = run(partly, expert=expert, budget=3)
    alone = run(small_corpus.select(range(60)), out=None)
    assert (done.metrics.expert_queries, len(expert.asked)) == (3, 3)
    assert not {text for text, _ in expert.asked} & set(small_corpus.texts[:60])
    assert done.metrics.score > alone.metrics.score - 0.1 > 0.3
    assert done.label_files == (directory / "labels",)
    assert read_corpus(directory / "labels").tags[:known] == small_corpus.tags[:known]
    with AnswerLog(directory / "answers.sqlite") as log:
        assert set(log.answers(small_corpus, done.tagger.tagset).who) == {"the function knowing"}


def test_labelled_text_teaches_beside_gold_labels_and_is_remembered(
    small_corpus, example_corpus, tiny_encoder, example, directory
):
    def score(*options):
        data = ["--train", example / "train.tsv", "--test", example / "test.tsv", "--budget", 2]
        arguments = ["train", *data, "--encoder", tiny_encoder, "--out", directory, *options]
        CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        metrics = json.loads((directory / "metrics.json").read_text())
        assert metrics["expert_queries"] == 2
        return metrics["score"]

    assert score("--labelled", example / "test.tsv") > 0.8
    assert score("--resume") > 0.8


@pytest.mark.parametrize("new", ["FIRM", "LOC"])
def test_a_label_renamed_in_the_data_is_refused(run, small_corpus, directory, new):
    run(budget=80)
    before = {path: path.read_bytes() for path in directory.glob("*.json")}
    renamed = replace(small_corpus, tags=[tag.replace("ORG", new) for tag in small_corpus.tags])
    with pytest.raises(LeaqiError, match="leaqi labels DIR --rename ORG="):
        run(renamed, resume=True, budget=99)
    assert {path: path.read_bytes() for path in directory.glob("*.json")} == before


def test_the_budget_counts_answers_that_no_longer_fit(run, small_corpus, expert):
    run(budget=30)
    glued = replace(
        small_corpus.unlabelled(),
        raw_texts=small_corpus.texts,
        raw_offsets=small_corpus.char_offsets + np.array([0, 1]),
    )
    resumed = run(glued, expert=expert, resume=True, budget=30)
    assert (resumed.metrics.expert_queries, expert.asked) == (30, [])


def test_a_smaller_budget_discards_no_answer(run):
    first = run(budget=40)
    assert run(resume=True, budget=10).metrics.curve == first.metrics.curve


@pytest.mark.parametrize("records", [3, 50])
def test_an_expert_that_skips_everything_fails_and_spoils_nothing(
    run, small_corpus, expert, directory, records
):
    text, options = (
        small_corpus.select(range(records)).unlabelled(),
        {"labels": LABELS, "budget": 12},
    )
    with pytest.raises(LeaqiError, match="skipped all"):
        run(text, expert=CallableExpert(lambda question: [None] * len(question.asked)), **options)
    assert not (directory / "tagger.json").exists()
    assert run(text, expert=expert, resume=True).metrics.expert_queries == 12
    run(text, expert=expert, out=None, **options)
    assert expert.asked[:12] == expert.asked[12:]


def test_the_directory_is_locked_before_encoding(run, monkeypatch):
    def features(*arguments, original=FeatureCache.get_features, **options):
        monkeypatch.undo()
        for flags in {}, {"overwrite": True}, {"resume": True}:
            with pytest.raises(LeaqiError, match="in use by another run"):
                run(budget=9, **flags)
        return original(*arguments, **options)

    monkeypatch.setattr(FeatureCache, "get_features", features)
    assert run(budget=5).metrics.expert_queries == 5


def test_fine_tuning_is_remembered_and_can_be_turned_off(run, small_corpus, encoder):
    few = small_corpus.select(range(8))
    run(few, budget=9, finetune=Finetuning(epochs=1))
    assert run(few, resume=True).tagger.encoder.sources != encoder.sources
    assert run(few, resume=True, finetune=False).tagger.encoder.sources == encoder.sources
    assert run(few, resume=True).tagger.encoder.sources == encoder.sources


@pytest.mark.parametrize("named", [None, "some/model"])
def test_a_hub_encoder_stays_at_its_commit(run, small_corpus, encoder, directory, named):
    from_hub = Encoder(ModelRevision("some/model", "f" * 40), device="cpu")
    copy, original = from_hub.backbones[0], encoder.backbones[0]
    copy.transformer, copy.tokenizer = original.transformer, original.tokenizer
    run(budget=2, encoder=from_hub)
    args = TrainingArguments(output_directory=directory, resume=True)
    with (trainer := Trainer(named, args, train_dataset=small_corpus)).open():
        assert trainer.session.encoder.sources == from_hub.sources

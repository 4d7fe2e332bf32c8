"""The start from names, and the search for labels."""

import numpy as np
import pytest
import torch

from leaqi_torch import (
    Corpus,
    Encoder,
    FeatureCache,
    Features,
    Gazetteer,
    Problem,
    Settings,
    TagSet,
    train,
)
from leaqi_torch.heuristics import from_json, to_json
from leaqi_torch.training.configuration import LearnerConfig
from leaqi_torch.zero_shot.labeling import ZeroShotLabeler
from leaqi_torch.zero_shot.prompts import Prompter, get_category_words, is_catch_all


@pytest.fixture(scope="module")
def masked_model(tiny_encoder, tmp_path_factory):
    from transformers import AutoTokenizer, BertForMaskedLM

    directory = tmp_path_factory.mktemp("masked")
    torch.manual_seed(0)
    model = BertForMaskedLM.from_pretrained(tiny_encoder).eval()
    model.save_pretrained(directory)
    AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(directory)
    return model, Encoder(directory, device="cpu", precision="full")


def test_prompts_score_as_the_plain_model_does_and_are_cached(masked_model, tmp_path, monkeypatch):
    model, encoder = masked_model
    prompter = Prompter(encoder, FeatureCache(tmp_path))
    prompts = prompter.create_prompts(["London", "the old ferry to London", "Zuzu"])
    categories = [
        prompter.find_token_ids(["ferry", "unknownword"]),
        prompter.find_token_ids(["the", "to"]),
    ]
    assert list(map(len, categories)) == [1, 2]
    scores = prompter.score(prompts, categories)
    for row, ids in zip(scores, prompts, strict=True):
        logits = model(torch.tensor([ids])).logits[
            0, ids.index(encoder.backbones[0].tokenizer.mask_token_id)
        ]
        plain = torch.stack([logits.log_softmax(0)[words].logsumexp(0) for words in categories])
        torch.testing.assert_close(row, plain, atol=0.01, rtol=0)
    monkeypatch.setattr("leaqi_torch.zero_shot.prompts.load_model", None)
    assert torch.equal(prompter.score(prompts, categories), scores)


def test_an_encoder_without_a_masked_word_head_scores_nothing(encoder, tmp_path):
    prompter = Prompter(encoder, FeatureCache(tmp_path))
    assert (
        prompter.score(prompter.create_prompts(["London"]), [prompter.find_token_ids(["ferry"])])
        is None
    )


@pytest.mark.parametrize(
    ("name", "description", "nouns"),
    [
        ("X", "A planet, moon or star near ours", ["planet", "moon", "star"]),
        ("X", "A place other than a country", ["place"]),
        ("X", "The name of a drug (not a dose)", ["drug"]),
        ("BodyPart", "", ["part"]),
        ("A", "", []),
        ("PER", "", ["person"]),
        ("PER", "A period", ["period"]),
    ],
)
def test_the_nouns_of_a_label(name, description, nouns):
    assert get_category_words(name, description)[::2] == nouns


def test_catch_all_labels():
    assert is_catch_all("MISC", "") and is_catch_all("person", "Any other person")
    assert not is_catch_all("mother", "")


def test_a_few_examples_find_spans_before_any_answer(masked_model, example, example_corpus):
    few = Gazetteer({"London": "LOC", "Nora Vance": "PER", "Harbour Rowing Club": "ORG"})
    options = {"test": example / "test.tsv", "encoder": masked_model[1], "budget": 0}
    labels = {"LOC": "A town", "ORG": "A club", "PER": "A person"}
    started = train(example_corpus, heuristics=[few], labels=labels, **options)
    plain = train(example_corpus, heuristics=[few], strategy="active", **options)
    found = [run.metrics.scores["test"].overall.predicted for run in (started, plain)]
    assert found[0] > 15 and found[1] == 0


def test_names_serve_where_the_heuristic_is_short_or_misses_a_label(
    encoder, example_corpus, gazetteer
):
    features = Features(corpus=example_corpus, encoder=encoder)

    def uses_names(heuristics, *more):
        return (
            Problem(features, TagSet(("LOC", "ORG", "PER", *more)), heuristics).zero_shot_labels
            is not None
        )

    assert uses_names([]) and uses_names([gazetteer], "DATE")
    assert not uses_names([gazetteer])
    active = Problem(features, TagSet.of(example_corpus)).learner(Settings(strategy="active"))
    assert active.task.zero_shot_labels is None


def test_a_saved_list_keeps_its_examples_as_written():
    saved = from_json(to_json(Gazetteer({"New York": "LOC"})))
    assert saved.examples() == [("New York", "LOC")]


def test_the_summary_names_a_label_that_was_never_found(encoder, small_corpus):
    run = train(small_corpus, labels="DATE,LOC,ORG,PER", encoder=encoder, budget=60)
    assert run.metrics.unfound == ["DATE"]
    assert 0 == run.metrics.answers["DATE"] < run.metrics.answers["PER"]
    assert f"PER {run.metrics.answers['PER']}" in str(run)
    assert "Never found: DATE." in str(run)


def test_prompts_and_examples_each_label_mentions(encoder):
    vectors, kinds = torch.eye(3).repeat_interleave(20, 0), np.zeros(60, dtype=np.int64)
    scores = torch.tensor([[-2.0, -9], [-9, -2], [-14, -14]]).repeat_interleave(10, 0)
    labeler = ZeroShotLabeler(encoder, FeatureCache(), None, LearnerConfig())
    for evidence in (
        ((np.arange(0, 60, 2), scores), (vectors[:0], kinds[:0])),
        (None, (vectors[[0, 20]], np.arange(2))),
    ):
        probabilities = labeler._weigh_evidence(vectors, kinds, *evidence, torch.zeros(2))
        assert (probabilities > 0.5).tolist() == [[1, 0]] * 20 + [[0, 1]] * 20 + [[0, 0]] * 20


def test_an_encoder_that_cannot_use_the_names_says_so(encoder, small_corpus, caplog):
    with caplog.at_level("INFO", "leaqi_torch"):
        train(small_corpus, encoder=encoder, budget=0)
    assert "cannot interpret the labels' names" in caplog.text
    assert "tarting from the labels' names" not in caplog.text


def test_the_search_tries_an_unseen_label_on_a_new_word_and_then_slows_down(encoder):
    corpus = Corpus.from_sentences([list("abbcde")])
    learner = Problem(Features(corpus=corpus, encoder=encoder), TagSet(("A", "B"))).learner(
        Settings()
    )
    marginals = torch.zeros(5, 5)
    marginals[:, 1], marginals[:, 3] = 0.5, torch.tensor([0.4, 0.3, 0.1, 0.2, 0])

    def search():
        return learner.schedule._search_labels(np.arange(1, 6), marginals.numpy()).tolist()

    learner.tell([0], [1])
    assert [search(), search()] == [[1], []]
    learner.tell([1, 3, 5], [0, 0, 0])
    assert search() == [4]

"""Word, span and sentence answers, spans that are no words, and binding rules."""

import json

import numpy as np
import pytest

from leaqi_torch import (
    Corpus,
    LeaqiError,
    Tagger,
    TagSet,
    Trainer,
    TrainingArguments,
    evaluate,
    read_corpus,
    train,
)
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.experts import Answer, AnswerLog, CallableExpert, Kind, LanguageModelExpert
from leaqi_torch.experts.querying import Oracle
from leaqi_torch.heuristics import BindingRules
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.annotation_store import AnnotationStore
from leaqi_torch.storage.label_schema import LabelSchema


def write_records(path, records):
    """Each record is a text and its spans, as pairs of a quote and a label."""
    with path.open("w") as file:
        for text, quotes in records:
            spans = [
                {"start": text.index(quote), "end": text.index(quote) + len(quote), "label": label}
                for quote, label in quotes
            ]
            print(json.dumps({"text": text, "spans": spans}), file=file)
    return path


def read_spans(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [sorted((span["text"], span["label"]) for span in row["spans"]) for row in rows]


def query_gold(gold, position, answer_kind):
    """Return the index after one query."""
    schema = LabelSchema().add_labels(dict.fromkeys(TagSet.of(gold).labels, ""))
    with AnnotationStore(None) as store:
        index = AnnotationIndex(store, gold.unlabelled(), schema)
        Oracle(None, index, answer_kind).query(index, [Answer(position, None)], gold)
    assert (index.query_count, len({a.entry for a in index.annotations})) == (1, 1)
    return index


@pytest.fixture
def doses(tmp_path):
    verbs = ["Take", "Give", "Add", "Use"]
    records = [
        (f"{verbs[n % 4]} {n}mg now", [(str(n), "AMOUNT"), ("mg", "UNIT")]) for n in range(10, 70)
    ]
    return write_records(tmp_path / "doses.jsonl", records)


@pytest.mark.parametrize(
    ("position", "answer_kind", "expected"),
    [
        (0, "span", "O - - - - - - -"),
        (3, "span", "- O B-A I-A - - - -"),
        (4, "span", "- - - - B-B O - -"),
        (6, "span", "- - - - - O B-A -"),
        (3, "word", "- - - I-A - - - -"),
        (3, "sentence", "O O B-A I-A B-B O B-A -"),
        (7, "sentence", "O O B-A I-A B-B O B-A -"),
    ],
)
def test_each_kind_of_answer_is_one_entry_and_one_query(position, answer_kind, expected):
    tags = ["O", "O", "B-A", "I-A", "B-B", "O", "B-A", None]
    labels = query_gold(
        Corpus.from_sentences([list("abcdefgh")], [tags]), position, answer_kind
    ).labels
    assert " ".join(tag or "-" for tag in labels.tagset.names(labels.tags)) == expected


@pytest.mark.parametrize(
    ("answer_kind", "position", "expected"),
    [
        ("word", 1, ["250", "mg"]),
        ("word", 4, ["York"]),
        ("span", 4, ["New York", "New"]),
        ("sentence", 0, ["250", "mg", "New York", "New"]),
    ],
)
def test_gold_spans_are_stored_as_written_and_only_where_asked(
    tmp_path, answer_kind, position, expected
):
    text = "Take 250mg in New Yorkers today"
    quotes = [("250", "A"), ("mg", "B"), ("New York", "A"), ("New", "B")]
    gold = read_corpus(write_records(tmp_path / "data.jsonl", [(text, quotes)]))
    annotations = query_gold(gold, position, answer_kind).annotations
    spans = [a for a in annotations if a.kind is Kind.VOLUNTEERED and a.label_id]
    assert sorted(text[a.start : a.end] for a in spans) == sorted(expected)


@pytest.mark.parametrize("answer_kind", ["span", "sentence"])
def test_a_resumed_run_equals_an_uninterrupted_one(encoder, small_corpus, tmp_path, answer_kind):
    options = {"encoder": encoder, "test": small_corpus}
    train(small_corpus, out=tmp_path, budget=17, answers=answer_kind, **options)
    resumed = train(small_corpus, out=tmp_path, resume=True, budget=40, **options)
    uninterrupted = train(small_corpus, budget=40, answers=answer_kind, **options)
    assert resumed.metrics.curve == uninterrupted.metrics.curve
    with AnswerLog(tmp_path / "answers.sqlite") as log:
        logged = log.answers(small_corpus, resumed.tagger.tagset)
    assert (logged.kinds == Kind.ASKED).sum() == len(set(logged.entries)) == 40 < len(logged)
    expected = [small_corpus.tags[position] for position in logged.positions]
    assert resumed.tagger.tagset.names(logged.tags) == expected
    assert f"kind of answer    {answer_kind}" in str(resumed)


def test_a_function_answers_sentences_and_their_cost_is_reported(encoder, tmp_path):
    questions = []

    def tag_names(question):
        questions.append(question)
        return ["B-PER" if question.words[i].istitle() else "O" for i in question.asked]

    text = corpus_from_texts([f"then Nora met Olu at {n}" for n in range(30)])
    options = {"labels": "PER", "expert": CallableExpert(tag_names), "encoder": encoder}
    run = train(text, answers="sentence", budget=7, out=tmp_path, **options)
    assert [question.asked for question in questions] == [tuple(range(6))] * 7
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    names = "expert_queries", "sentences_shown", "words_read", "spans_marked"
    assert [metrics[name] for name in names] == [7, 7, 42, 14]
    assert "words read        42\nspans marked      14" in str(run)
    with pytest.raises(LeaqiError, match="--answers word or sentence"):
        train(text, answers="span", **options)


def test_a_language_models_sentence_answer_is_one_request(server, encoder):
    text = corpus_from_texts([f"then Nora Vance met Olu at {n}" for n in range(30)])
    expert = LanguageModelExpert(server.url, "small")
    run = train(text, labels="PER", expert=expert, answers="sentence", budget=6, encoder=encoder)
    assert (len(server.requests), run.metrics.curve[-1].spans_marked) == (6, 12)


@pytest.mark.parametrize("answer_kind", ["word", "span", "sentence"])
def test_word_boundaries_are_learnt_from_answers(doses, encoder, tmp_path, answer_kind):
    options = {"encoder": encoder, "test": doses, "answers": answer_kind, "resplit_at": [8]}
    assert train(doses, budget=0, **options).tagger("Take 5mg").words == ["Take", "5mg"]
    train(doses, budget=12, out=tmp_path / "run", **options)
    run = train(doses, budget=40, out=tmp_path / "run", resume=True, **options)
    assert run.metrics.curve == train(doses, budget=40, **options).metrics.curve
    assert run.metrics.expert_queries == 40
    assert run.metrics.score == evaluate(tmp_path / "run", doses).score > 0.9
    spans = Tagger.load(tmp_path / "run")("Give 35mg now").spans
    assert [(span.text, span.label) for span in spans] == [("35", "AMOUNT"), ("mg", "UNIT")]


@pytest.mark.parametrize(("min_growth", "expected"), [(0.01, 240), (0.5, 180)])
def test_only_boundaries_that_split_many_words_interrupt_a_run(
    doses, encoder, min_growth, expected
):
    args = TrainingArguments(
        budget=12, answers="span", resplit_at=[8], min_resplit_growth=min_growth
    )
    run = (trainer := Trainer(encoder, args, train_dataset=doses)).train()
    assert len(trainer.session.corpus) == expected
    assert run.tagger("Take 5mg").words == ["Take", "5", "mg"]


def test_overlapping_and_subword_spans_are_exported_as_given(encoder, tmp_path):
    records = [
        ("the Oban Rowing Club won", [("Oban Rowing Club", "ORG"), ("Oban", "LOC")]),
        ("from Obanside Club now", [("Oban", "LOC"), ("Obanside Club", "ORG")]),
    ]
    labelled = write_records(tmp_path / "given.jsonl", records)
    options = {"encoder": encoder, "out": tmp_path / "run", "label_formats": ["jsonl"], "budget": 0}
    train(corpus_from_texts(["so"]), labelled=labelled, **options)
    run = train(corpus_from_texts(["so"]), resume=True, **options)
    assert read_spans(run.label_files[0])[1:] == [sorted(spans) for _, spans in records]


def test_rule_matches_cost_no_query_and_override_answers(encoder, tmp_path):
    asked = []

    def tag_nothing(question):
        asked.extend(question.words[i] for i in question.asked)
        return ["O"] * len(question.asked)

    text = corpus_from_texts([f"mail ref{n}x{n} to Nora" for n in range(9)])
    options = {"labels": "PER", "expert": CallableExpert(tag_nothing), "encoder": encoder}
    options |= {"out": tmp_path, "resume": True, "label_formats": ["jsonl"]}
    train(text, budget=3, answers="sentence", **options)
    asked.clear()
    rules = BindingRules([(r"\d+x\d+", "CODE")])
    run = train(text, heuristics=[rules], budget=99, answers="word", **options)
    assert run.tagger.tagset.labels == ("PER", "CODE")
    assert asked and not any("x" in word for word in asked)
    assert read_spans(run.label_files[0]) == [[(f"{n}x{n}", "CODE")] for n in range(9)]
    row = json.loads(run.label_files[0].read_text().splitlines()[0])
    assert np.array(row["words"])[np.array(row["sources"]) == "rule"].tolist() == ["0x0"]


@pytest.mark.parametrize(
    "options", [{"labels": "PER"}, {"heuristics": [BindingRules([("N", "PER")])]}]
)
def test_raw_text_with_a_budget_of_zero_gives_a_tagger(encoder, tmp_path, options):
    train(
        corpus_from_texts(["We met N today."]), budget=0, encoder=encoder, out=tmp_path, **options
    )
    assert Tagger.load(tmp_path).tagset.labels == ("PER",)

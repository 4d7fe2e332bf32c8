import json

import numpy as np
import pytest
from click.testing import CliRunner

from leaqi_torch.cli import main
from leaqi_torch.corpus import (
    FORMATS,
    Corpus,
    Tagged,
    TagSet,
    corpus_from_texts,
    write_tagged,
)
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import PredictionsHeuristic, Regexes, heuristic_ids
from leaqi_torch.heuristics.base import run_heuristics

TAGSET = TagSet(("LOC", "PER"))


@pytest.fixture
def write_predictions(tmp_path):
    def write(*records):
        """Each record is a text, and labels by phrase. The spans are formatted as GLiNER's are."""
        lines = []
        for text, labels in records:
            spans = [
                {"start": text.index(p), "end": text.index(p) + len(p), "text": p, "label": label}
                for p, label in labels.items()
            ]
            lines.append(json.dumps({"text": text, "spans": [s | {"score": 0.9} for s in spans]}))
        (tmp_path / "spans.jsonl").write_text("\n".join(lines))
        return tmp_path / "spans.jsonl"

    return write


def build_corpus(*sentences, tags=None):
    return Corpus.from_sentences([s.split() for s in sentences], tags and [t.split() for t in tags])


def format_tags(heuristic, corpus, tagset=TAGSET):
    return " ".join(tag or "_" for tag in tagset.names(heuristic_ids([heuristic], corpus, tagset)))


def test_order_spacing_word_splitting_and_unicode_form_do_not_matter(write_predictions):
    path = write_predictions(
        ("An Oslo-based  firm.\n", {"Oslo": "LOC"}),
        ("Not in the corpus: Oban.", {"Oban": "LOC"}),
        ("Zoe\u0308 O'Neil didn't.", {"Zoe\u0308 O'Neil": "PER"}),
    )
    corpus = build_corpus("Zoë O ' Neil didn't .", "Oslo", "An Oslo-based firm.")
    assert (
        format_tags(PredictionsHeuristic(path), corpus) == "B-PER I-PER I-PER I-PER O O _ O B-LOC O"
    )


def test_records_and_sentences_may_be_split_differently(write_predictions):
    documents = write_predictions(("Rain fell. Go to Yahoo! Park now. Nora went.", {"Nora": "PER"}))
    corpus = build_corpus("Nora went .", "New .", "Go to Yahoo ! Park now .")
    assert format_tags(PredictionsHeuristic(documents), corpus) == "B-PER O O _ _ O O O O O O O"
    lines = write_predictions(("Chapter 1", {}), ("Nora went.", {"Nora": "PER"}))
    corpus = corpus_from_texts(["Chapter 1 Nora went. Rain fell."])
    assert format_tags(PredictionsHeuristic(lines), corpus) == "O O B-PER O O _ _ _"


def test_a_match_grows_over_lines_that_the_source_ran_together(write_predictions):
    path = write_predictions(
        ("A B C Oban\nNews. It rained. W X Y Nora", {"Oban": "LOC", "Nora": "PER"})
    )
    corpus = build_corpus(
        "Else", "A", "B", "C", "Oban", "News .", "It rained .", *"WXY", "Nora", "Else"
    )
    assert (
        format_tags(PredictionsHeuristic(path), corpus) == "_ O O O B-LOC O O O O O O O O B-PER _"
    )


def test_neighbours_tell_copies_apart_and_adjacent_spans_stay_two():
    sentences = "a", "Paris Paris", "b", "Paris Paris", "c"
    given = "O", "B-LOC B-LOC", "O", "B-PER I-PER", "O"
    heuristic = PredictionsHeuristic(build_corpus(*sentences, tags=given))
    assert format_tags(heuristic, build_corpus(*sentences)) == " ".join(given)


def test_unlabelled_words_abstain_and_hide_no_labelled_copy():
    source = Corpus.from_sentences([["Nora", "went"]] * 2, [[None, None], ["B-PER", None]])
    assert format_tags(PredictionsHeuristic(source), build_corpus("Nora went")) == "B-PER _"


def test_plain_tags():
    heuristic = PredictionsHeuristic(build_corpus("I do n't", tags=["PRON VERB PART"]))
    tagset = TagSet(("PART", "PRON", "VERB"), spans=False)
    assert format_tags(heuristic, build_corpus("I don't"), tagset) == "PRON VERB"


def test_label_map(write_predictions):
    path = write_predictions(("Nora of Acme", {"Nora": "person", "Acme": "firm"}))
    heuristic = PredictionsHeuristic(path, {"person": "PER", "firm": "O"})
    assert format_tags(heuristic, build_corpus("Nora of Acme")) == "B-PER O O"
    with pytest.raises(LeaqiError, match=r"names place, but .* are firm, person"):
        PredictionsHeuristic(path, {"place": "LOC"})


def test_other_text_and_no_labels_are_reported(write_predictions, caplog):
    assert (
        format_tags(
            PredictionsHeuristic(write_predictions(("Nora", {"Nora": "PER"}))), build_corpus("Oban")
        )
        == "_"
    )
    assert "Nothing in the data is matched by the predictions in" in caplog.text
    with pytest.raises(LeaqiError, match="holds no predictions"):
        PredictionsHeuristic(build_corpus("Nora"))


@pytest.mark.parametrize("output_format", FORMATS)
def test_each_format_that_is_written_gives_its_tags_back(small_corpus, tmp_path, output_format):
    tagset = TagSet.of(small_corpus)
    names = {"dataset": "set", "columns": "a.tsv", "csv": "a.csv", "parquet": "a.parquet"}
    path = tmp_path / names.get(output_format, "a.json")
    write_tagged([Tagged(small_corpus, tagset)], path, output_format)
    assert (
        format_tags(PredictionsHeuristic(path), small_corpus, tagset).split() == small_corpus.tags
    )


def test_a_spans_score_is_its_words_confidence_unless_another_heuristic_comes_first(
    write_predictions,
):
    path = write_predictions(("Nora Vance left Oban", {"Nora Vance": "PER", "Oban": "LOC"}))
    heuristics = [Regexes([("Oban", "LOC")]), PredictionsHeuristic(path)]
    _, confidence = run_heuristics(heuristics, build_corpus("New", "Nora Vance left Oban"), TAGSET)
    np.testing.assert_allclose(confidence, [np.nan, 0.9, 0.9, np.nan, np.nan])
    path.write_text(path.read_text().replace("0.9", "12.5", 1))  # no probability
    assert np.isnan(
        run_heuristics([PredictionsHeuristic(path)], build_corpus("Nora Vance left Oban"), TAGSET)[
            1
        ]
    ).all()


@pytest.mark.parametrize("annotated", [False, True])
def test_of_label_studios_tasks_the_predictions_are_read(tmp_path, annotated):
    def build_result(label, **score):
        value = {"start": 0, "end": 5, "text": "Paris", "labels": [label]}
        return {"result": [{"type": "labels", "value": value, **score}]}

    task = {
        "id": 1,
        "data": {"text": "Paris fell"},
        "predictions": [build_result("LOC", score=0.75)],
    }
    task["annotations"] = [build_result("PER")] * annotated
    (tmp_path / "tasks.json").write_text(json.dumps([task]))
    heuristic = PredictionsHeuristic(tmp_path / "tasks.json")
    spans, confidence = heuristic.tag_with_confidence(build_corpus("Paris fell"), TAGSET)
    assert (spans, confidence[0]) == (["B-LOC", "O"], 0.75)


def test_the_option(write_predictions, tiny_encoder, tmp_path):
    path = write_predictions(("Nora rode home.", {"Nora": "person"}))
    (tmp_path / "text.txt").write_text("Nora rode home.\nIt rained.\n")
    command = ["train", "--train", tmp_path / "text.txt", "--out", tmp_path / "run"]
    command += ["--labels", "PER", "--strategy", "heuristic", "--encoder", tiny_encoder]
    command += ["--heuristic-predictions", f"{path},person=PER"]
    result = CliRunner().invoke(main, list(map(str, command)))
    assert "4 of 7 words have the predictions in" in result.stderr
    assert "heuristic labels  4" in result.stdout

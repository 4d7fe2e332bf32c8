from dataclasses import replace

import numpy as np
import pytest

from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import (
    ColumnHeuristic,
    FunctionHeuristic,
    Gazetteer,
    RandomHeuristic,
    from_json,
    heuristic_ids,
    is_portable,
    to_json,
)

SPANS = TagSet(("A", "B"))


def combine(*tag_rows, tagset=SPANS, quiet=False):
    """Each row is a string of tags in which ``?`` abstains."""
    rows = [[None if tag == "?" else tag for tag in tag_row.split()] for tag_row in tag_rows]
    heuristics = [FunctionHeuristic(lambda words, row=row: row) for row in rows]
    corpus = Corpus.from_sentences([["w"] * len(rows[0])])
    ids = heuristic_ids(heuristics, corpus, tagset, quiet=quiet)
    return " ".join(tag or "?" for tag in tagset.names(ids))


@pytest.mark.parametrize(
    ("tag_rows", "expected"),
    [
        (["B-A I-A O ?", "O B-B I-B I-B"], "B-A I-A O ?"),
        (["O O ? ?", "B-B I-B O ?"], "B-B I-B O ?"),
        (["B-A O O", "O B-A I-A"], "B-A B-A I-A"),
        (["I-A I-A ? I-B"], "B-A I-A ? B-B"),
        (["A A O B"], "B-A I-A O B-B"),
        (["S-A B-A E-A U-B"], "B-A B-A I-A B-B"),
    ],
)
def test_earlier_span_beats_later_span_beats_outside_beats_abstention(tag_rows, expected):
    assert combine(*tag_rows) == expected


def test_first_tag_row_wins_under_plain_tags():
    assert combine("N ? ?", "V V ?", tagset=TagSet(("N", "V"), spans=False)) == "N V ?"


def test_no_heuristics_abstain_everywhere():
    assert heuristic_ids([], Corpus.from_sentences([["a", "b"]]), SPANS).tolist() == [-1, -1]


def test_unknown_label_abstains_and_is_named(caplog):
    assert combine("B-A B-GPE I-GPE O") == "B-A ? ? O"
    assert "no label GPE" in caplog.text


def test_no_known_label_is_an_error_unless_quiet(caplog):
    with pytest.raises(LeaqiError, match=r"\(GPE\) is one of the task's \(A, B\)"):
        combine("B-GPE O")
    assert combine("B-GPE O", quiet=True) == "? O"
    assert not caplog.text


def test_a_known_label_counts_even_if_it_never_fires():
    gazetteer = Gazetteer({"x": "A", "y": "GPE"})
    assert heuristic_ids([gazetteer], Corpus.from_sentences([["y"]]), SPANS).tolist() == [-1]


def test_a_heuristic_without_matches_is_reported(caplog):
    assert combine("O O") == "O O"
    assert "Nothing in the data is matched" in caplog.text


def test_task_without_labels_still_runs():
    corpus = Corpus.from_sentences([["x"]])
    for gazetteer in (Gazetteer(["x"]), Gazetteer({"x": "A"})):
        assert heuristic_ids([gazetteer], corpus, TagSet(())).tolist() == [0]


def test_heuristics_never_see_gold_tags():
    class Peek:
        def tag(self, corpus, tagset):
            return corpus.tags or [None] * len(corpus)

    assert heuristic_ids([Peek()], Corpus.from_sentences([["x"]], [["B-A"]]), SPANS)[0] == -1


def test_column():
    corpus = Corpus.from_sentences([["x", "y"]])
    with pytest.raises(LeaqiError, match="no heuristic column"):
        heuristic_ids([ColumnHeuristic()], corpus, SPANS)
    corpus = replace(corpus, heuristic_tags=[None, "B-B"])
    assert heuristic_ids([ColumnHeuristic()], corpus, SPANS).tolist() == [-1, 3]


def test_random_tags_are_uniform_and_seeded():
    corpus = Corpus.from_sentences([["w"] * 5000])
    tags = RandomHeuristic(1).tag(corpus, SPANS)
    assert np.bincount(SPANS.ids(tags)) == pytest.approx([1000] * 5, rel=0.1)
    assert tags == RandomHeuristic(1).tag(corpus, SPANS) != RandomHeuristic(2).tag(corpus, SPANS)


@pytest.mark.parametrize("result", [["O"], None, "OO"])
def test_function_must_tag_every_word(result):
    heuristic = FunctionHeuristic(lambda words: result)
    with pytest.raises(LeaqiError, match="one tag or None for each word"):
        heuristic.tag(Corpus.from_sentences([["x", "y"]]), SPANS)


def test_only_data_is_portable():
    assert is_portable(Gazetteer(["x"]))
    assert not is_portable(FunctionHeuristic(list))
    with pytest.raises(LeaqiError, match="cannot be saved"):
        to_json(ColumnHeuristic())
    with pytest.raises(LeaqiError, match="Unknown kind"):
        from_json({"kind": "my_rules.tag"})
    with pytest.raises(LeaqiError, match="damaged"):
        from_json({"kind": "gazetteer", "entries": 3})

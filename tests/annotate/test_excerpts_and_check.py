"""Excerpts of a corpus, and the check's interval."""

import numpy as np
import pytest

from leaqi_torch import TagSet
from leaqi_torch.corpus import corpus_from_texts
from leaqi_torch.corpus.excerpts import make_excerpt
from leaqi_torch.metrics import Check

SPANS = TagSet(("PER", "LOC"))


def encode_tags(text):
    return SPANS.ids(text.split())


def test_an_excerpt_cuts_into_records_and_keeps_their_text():
    whole = corpus_from_texts(["Go on. Nora  left. It rained. We ate.", "Oban, at last."])
    part = make_excerpt(whole, np.array([1, 2, 4]))
    assert part.corpus.texts == ["Nora  left. It rained.", "Oban, at last."]
    assert part.corpus.char_offsets[[1, 6]].tolist() == [[6, 10], [0, 4]]
    assert part.find(np.array([0, 3, 9, 12, 16])).tolist() == [-1, 0, -1, 6, 10]


def test_the_check_gives_no_figure_below_thirty_spans():
    right = (encode_tags("B-PER O"), encode_tags("B-PER O"))
    too_small = Check.estimate([right] * 29, SPANS)
    assert (too_small.spans, too_small.score) == (29, None)
    perfect = Check.estimate([right] * 30, SPANS)
    jaccard = 0.025 ** (1 / 30)
    assert (perfect.score, perfect.high) == (1, 1)
    assert perfect.low == pytest.approx(2 * jaccard / (1 + jaccard))


def test_the_interval_covers_the_true_score_when_errors_are_correlated():
    gold = encode_tags("B-PER O B-LOC O B-PER")
    random, covered = np.random.default_rng(0), 0
    for _ in range(60):
        check = Check.estimate([(gold, gold * (random.random() < 0.6)) for _ in range(25)], SPANS)
        covered += check.low <= 2 * 0.6 / 1.6 <= check.high
    assert covered >= 54

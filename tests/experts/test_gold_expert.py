import numpy as np
import pytest

from leaqi_torch.corpus import NO_TAG, Corpus, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts import GoldExpert

CORPUS = Corpus.from_sentences([["Nora", "rode", "home"]])


def test_looks_up_by_name():
    expert = GoldExpert(["B-PER", "O", None])
    for labels, person in [(("PER",), 1), (("LOC", "PER"), 3)]:
        (answers,) = expert.answer(CORPUS, TagSet(labels), np.array([2, 0, 1]))
        assert answers.positions.tolist() == [2, 0, 1]
        assert answers.tags.tolist() == [NO_TAG, person, 0]


def test_refuses_another_corpus():
    with pytest.raises(LeaqiError, match="1 gold tags but the corpus has 3 words"):
        list(GoldExpert(["O"]).answer(CORPUS, TagSet(("PER",)), np.array([0])))

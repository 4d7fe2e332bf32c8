import numpy as np

from leaqi_torch import Corpus
from leaqi_torch.active_learning.variance_reduction import select_covering_sentences


def test_new_words_come_before_repeats_and_a_longer_choice_begins_the_same():
    sentences = [["Oban", "ferry", "late"]] * 3 + [["1", "2", "3", "4"], ["Nora", "sang"]]
    corpus = Corpus.from_sentences(sentences)
    two, every = (select_covering_sentences(corpus, n, np.random.default_rng(0)) for n in (2, 9))
    assert every[0] < 3 and every[1] == 4 and every[-1] == 3
    assert two.tolist() == every[:2].tolist() and sorted(every) == list(range(5))

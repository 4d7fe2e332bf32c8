import numpy as np
import pytest

from leaqi_torch.corpus import TagSet, corpus_from_texts
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts import CallableExpert, Question

CORPUS = corpus_from_texts(["", "It rained. Nora,  soaked, left.", "Oslo"])
TAGSET = TagSet(("PER",))


def test_one_question_a_sentence():
    seen = []

    def ask(question):
        seen.append(question)
        return [{"Nora": "B-PER", "soaked": "O"}.get(question.words[i]) for i in question.asked]

    answers = list(CallableExpert(ask).answer(CORPUS, TAGSET, np.array([9, 5, 3])))
    assert [(a.positions.tolist(), a.tags.tolist()) for a in answers] == [
        ([3, 5], [1, 0]),
        ([9], [-1]),
    ]
    words = ("Nora", ",", "soaked", ",", "left", ".")
    assert seen[0] == Question(words=words, text="Nora,  soaked, left.", asked=(0, 2))


def test_no_positions_no_questions():
    assert not list(CallableExpert(print).answer(CORPUS, TAGSET, np.array([], dtype=np.int64)))


@pytest.mark.parametrize("tags", [["PER"], ["O", "O"], "O", None, [0]])
def test_invalid_tags_are_an_error(tags):
    with pytest.raises(LeaqiError, match=r"of 'Oslo'.*one of O, B-PER, I-PER"):
        list(CallableExpert(lambda question: tags).answer(CORPUS, TAGSET, np.array([9])))

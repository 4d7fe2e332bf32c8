import numpy as np
import pytest
import torch
from synthetic import answer_questions, create_task

from leaqi_torch import Learner, Settings, TagSet
from leaqi_torch.modeling.policy import gather_context
from leaqi_torch.training.label_buffer import Origin

WORD_COUNT, TAGSET = 600, TagSet(("A", "B"), False)
ANSWERED, UNSEEN = np.arange(400), np.arange(400, WORD_COUNT)
KIND, HEURISTIC, IS_CONFIDENT = np.random.default_rng(0).integers(2, size=(3, WORD_COUNT))


def predict_agreement(is_wrong, asked=True):
    task = create_task(torch.eye(8)[KIND], TAGSET, heuristic=HEURISTIC)
    learner = Learner(task, Settings(heuristic_feature="none"))
    learner.labels.confidence[:] = 10 * IS_CONFIDENT - 5
    learner.tell(ANSWERED, (HEURISTIC ^ is_wrong)[ANSWERED], asked=asked)
    context = gather_context(learner.schedule.start.config, task.words, UNSEEN)
    confidence, tags = (torch.tensor(a[UNSEEN]) for a in (learner.labels.confidence, HEURISTIC))
    return learner.difference(context, confidence, tags).sigmoid()


@pytest.mark.parametrize(
    "is_wrong",
    [KIND, HEURISTIC, 1 - IS_CONFIDENT, KIND ^ HEURISTIC],
    ids=["word", "tag", "confidence", "both"],
)
def test_it_learns_where_the_heuristic_is_wrong(is_wrong):
    assert (predict_agreement(is_wrong) > 0.9).tolist() == (is_wrong[UNSEEN] == 0).tolist()


def test_only_the_experts_answers_earn_trust():
    assert (predict_agreement(0, asked=False) == 0.5).all()


def test_a_heuristics_own_confidence_says_where_to_trust_it():
    confidence = np.where(IS_CONFIDENT, 0.99, 0.01).astype(np.float32)
    task = create_task(
        torch.eye(8)[KIND], TAGSET, heuristic=HEURISTIC, heuristic_confidence=confidence
    )
    learner = Learner(task, Settings(schedule="stream", b=100))
    answer_questions(learner, np.where(IS_CONFIDENT, HEURISTIC, 1 - HEURISTIC))
    trusted = learner.labels.find_positions(Origin.HEURISTIC)
    assert len(trusted) > 50 and IS_CONFIDENT[trusted].all()

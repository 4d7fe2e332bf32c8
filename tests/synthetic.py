"""Tasks on hand-made vectors, and a minimal query loop."""

import numpy as np
from torch.nn.functional import normalize

from leaqi_torch import Corpus
from leaqi_torch.corpus import NO_TAG
from leaqi_torch.modeling.token_features import TokenFeatures
from leaqi_torch.training.task import Task


def create_task(vectors, tagset, *, sentence_length=1, heuristic=None, **fields):
    corpus = Corpus.from_sentences([["w"] * sentence_length] * (len(vectors) // sentence_length))
    words = TokenFeatures(normalize(vectors), corpus.sentence_offsets, corpus.sentence_offsets)
    heuristic = np.full(len(vectors), NO_TAG) if heuristic is None else heuristic
    return Task(corpus=corpus, tagset=tagset, words=words, heuristic=heuristic, **fields)


def answer_questions(learner, gold, budget=None):
    budget = len(gold) if budget is None else budget
    while learner.queries < budget and len(positions := learner.ask(budget - learner.queries)):
        learner.tell(positions, gold[positions])
    return learner

from itertools import pairwise

import numpy as np
import pytest
import torch

from leaqi_torch.corpus import NO_TAG, Corpus, TagSet
from leaqi_torch.modeling.token_features import TokenFeatures
from leaqi_torch.review.ranking import ReviewConfig, compute_evidence, find_suspects
from leaqi_torch.training.task import Task

SPANS = TagSet(("LOC", "PER"))
SENTENCE = ["O", "B-PER", "I-PER", "O", "O", "B-LOC", "O", "O"]


def build_task(tagset, sentence, count=80):
    """Every word is spelt differently, and its vector gives its true tag away."""
    tags, length = tagset.ids(sentence * count), len(sentence)
    corpus = Corpus.from_sentences([[f"w{s}.{i}" for i in range(length)] for s in range(count)])
    noise = torch.randn(len(tags), 32, generator=torch.Generator().manual_seed(0))
    vectors = torch.nn.functional.normalize(torch.eye(32)[tags] + 0.05 * noise)
    words = TokenFeatures(vectors, corpus.sentence_offsets, corpus.sequence_offsets)
    silent = np.full(len(tags), NO_TAG)
    return Task(corpus=corpus, tagset=tagset, words=words, heuristic=silent), tags


def test_right_labels_are_left_alone():
    assert find_suspects(*build_task(SPANS, SENTENCE)) == []


def test_each_kind_of_error_is_found_once_with_its_remedy():
    task, tags = build_task(SPANS, SENTENCE)
    tags[[1, 2, 13, 18, 27, 28]] = SPANS.ids(["O", "O", "B-PER", "O", "B-LOC", "I-LOC"])
    found = find_suspects(task, tags)
    assert sorted(suspect[:4] for suspect in found) == [
        (1, 3, None, "PER"),
        (13, 14, "PER", "LOC"),
        (17, 19, "PER", "PER"),
        (27, 29, "LOC", None),
    ]
    cut = next(suspect for suspect in found if suspect.start == 17)
    assert (cut.given_spans, cut.suggested_spans) == (((17, 18, "PER"),), ((17, 19, "PER"),))
    assert all(a.score >= b.score for a, b in pairwise(found))


def test_scattered_answers_are_not_blamed_for_what_they_leave_unsaid():
    task, tags = build_task(SPANS, SENTENCE)
    tags[np.random.default_rng(0).random(len(tags)) > 0.3] = NO_TAG
    tags[8:16] = NO_TAG
    assert find_suspects(task, tags) == []
    tags[10] = 0
    assert [suspect[:4] for suspect in find_suspects(task, tags)] == [(9, 11, None, "PER")]


def test_plain_tags():
    tagset = TagSet(("DET", "NOUN", "VERB"), spans=False)
    task, tags = build_task(tagset, ["DET", "NOUN", "VERB"])
    tags[[4, 6]] = 2, NO_TAG
    assert [suspect[:4] for suspect in find_suspects(task, tags)] == [(4, 5, "VERB", "NOUN")]


@pytest.mark.parametrize("known", [0, 3])
def test_labels_without_others_to_judge_them_by(known):
    task, tags = build_task(SPANS, SENTENCE)
    tags[known:] = NO_TAG
    assert find_suspects(task, tags) == []


def test_a_sentences_own_labels_are_no_evidence():
    task, tags = build_task(SPANS, SENTENCE, 30)
    task.corpus.words[:] = list("abcdefgh") * 30
    positions, folds = np.arange(240), np.arange(240) // 8 % 20
    before = compute_evidence(task, positions, tags, folds, ReviewConfig()).sum(0)
    tags[:8] = 1
    after = compute_evidence(task, positions, tags, folds, ReviewConfig()).sum(0)
    assert torch.allclose(before[:8], after[:8], atol=1e-3)
    assert not torch.allclose(before[8:16], after[8:16], atol=1e-2)

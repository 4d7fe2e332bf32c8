"""The saved policy: it generalises, can be trained further, and identifies no training text."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from synthetic import create_task
from torch.nn.functional import normalize

from leaqi_torch import Features, Learner, Problem, Settings, Tagger, TagSet, train
from leaqi_torch.modeling.token_features import TokenFeatures
from leaqi_torch.training.configuration import FitConfig, LearnerConfig
from leaqi_torch.training.task import IsolatedSentences

PLAIN = TagSet(("A", "B"), False)


def create_learner(vectors, tags, tagset=PLAIN, **fields):
    learner = Learner(create_task(vectors, tagset, **fields), Settings(strategy="active"))
    learner.tell(np.arange(len(tags)), tags, asked=False)
    return learner


def compute_accuracy(policy, vectors, tags):
    return (policy(create_task(vectors, PLAIN).words).argmax(1).numpy() == tags).mean()


def score_membership(rows, tagger, candidates):
    """Regress each row on its 40 nearest words, and credit their texts with how well that fits."""
    vectors = tagger.words(candidates).vectors.float()
    rows, scores = normalize(rows[:, : vectors.shape[1]]), np.zeros(candidates.record_count)
    nearest = (rows @ vectors.T).topk(40).indices
    bases = vectors[nearest].mT
    weights = torch.linalg.lstsq(bases, rows[..., None], driver="gelsd").solution
    residuals = (bases @ weights - rows[..., None]).norm(dim=(1, 2))
    credit = weights[..., 0].clamp(0, 0.1) / (residuals[:, None] + 1e-3)
    np.maximum.at(scores, candidates.find_records(nearest.numpy()), credit.numpy())
    return scores


def test_a_checkpoint_identifies_its_training_texts_no_better_than_chance(
    example_corpus, encoder, tmp_path
):
    candidates = example_corpus.select(range(400))
    is_member = np.random.default_rng(0).permutation(400) < 200
    members = candidates.select(np.flatnonzero(is_member))
    tagger = train(members, encoder=encoder, budget=150, out=tmp_path).tagger

    def compute_auc(rows):
        scores = score_membership(rows, tagger, candidates.unlabelled())
        return (1 + np.sign(scores[is_member, None] - scores[~is_member]).mean()) / 2

    vectors = tagger.words(members).vectors.float()
    assert compute_auc(vectors[(vectors[::3] @ vectors.T).topk(6).indices].mean(1)) > 0.85
    saved = safetensors.torch.load_file(next(tmp_path.glob("heads-*"))).values()
    size = vectors.shape[1]
    rows = torch.cat([t[:, :size] for t in saved if t.dim() == 2 and t.shape[1] >= size])
    assert compute_auc(rows) == pytest.approx(0.5, abs=0.08)


def test_the_hidden_layer_learns_what_a_linear_policy_cannot():
    vectors = torch.randn(1200, 8)
    tags = (vectors[:, 0] * vectors[:, 1] > 0).long().numpy()
    learner = create_learner(vectors[:900], tags[:900])
    assert compute_accuracy(learner.teacher(), vectors[900:], tags[900:]) < 0.65
    assert compute_accuracy(learner.policy(), vectors[900:], tags[900:]) > 0.75


def test_many_labels_are_fitted_through_a_sample_that_keeps_the_rare_tag():
    tags = (np.arange(6000) % 100 == 0).astype(np.int64)
    vectors = torch.eye(16)[tags] + 0.2 * torch.randn(6000, 16)
    config = LearnerConfig(fit=FitConfig(max_row_count=300))
    policy = create_learner(vectors[:4000], tags[:4000], config=config).policy()
    assert compute_accuracy(policy, vectors[4000:], tags[4000:]) > 0.997


def test_a_loaded_policy_trains_further_with_autograd(trained, example_corpus):
    tagger, more = Tagger.load(trained[1], device="cpu"), example_corpus.select(range(300, 340))
    words, tags = tagger.words(more.unlabelled()), tagger.tagset.ids(more.tags)
    optimizer, losses = torch.optim.Adam(tagger.policy.parameters(), lr=0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(tagger.policy.loss(words, tags))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]
    assert all(p.grad.isfinite().all() and p.grad.any() for p in tagger.policy.parameters())


def test_it_learns_sentences_as_they_look_without_their_record():
    tags, offsets = np.arange(400) % 2, np.arange(201)
    within, alone = (
        normalize(torch.eye(16)[tags + k] + 0.2 * torch.randn(400, 16)) for k in (0, 2)
    )
    isolated = IsolatedSentences(np.arange(200), TokenFeatures(alone[:200], offsets, offsets))
    policy = create_learner(within, tags, encode_isolated=lambda: isolated).policy()
    assert compute_accuracy(policy, alone[200:], tags[200:]) > 0.9
    assert compute_accuracy(create_learner(within, tags).policy(), alone[200:], tags[200:]) < 0.75


def test_isolated_sentences_come_only_from_records_of_several(encoder, small_corpus):
    def encode_isolated(corpus):
        problem = Problem(Features(corpus=corpus, encoder=encoder), TagSet.of(corpus))
        return problem.create_task(Settings(strategy="active")).encode_isolated()

    assert encode_isolated(small_corpus) is None
    mixed = replace(small_corpus, record_offsets=np.array([0, *range(60, 121)]))
    assert len(positions := encode_isolated(mixed).positions) > 50
    assert positions.max() < mixed.sentence_offsets[60]


@pytest.mark.parametrize(("interval", "is_adjusted"), [(300, True), (5, False)])
def test_the_logit_adjustment_applies_only_where_spans_are_rare(interval, is_adjusted):
    tags = (np.arange(900) % interval == 0).astype(np.int64)
    vectors = torch.eye(16)[tags] + 0.3 * torch.randn(900, 16)
    scores = create_learner(vectors, tags, TagSet(("X",))).policy().transition_scores
    assert bool(scores[-1, 1] - scores[-1, 0] > 1) == is_adjusted

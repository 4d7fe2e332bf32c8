"""Over J calls, the expected number of wrong labels is at most FP + 4 sqrt(J (FN + 1)).

A `Learner` reads a stream of words of a few kinds. FP and FN are the mistakes of a twin of its
difference classifier that is shown every label.
"""

import numpy as np
import pytest
import torch
from synthetic import create_task

from leaqi_torch import Learner, Settings, TagSet
from leaqi_torch.modeling.difference_classifier import DifferenceClassifier
from leaqi_torch.modeling.policy import gather_context
from leaqi_torch.training.head_fitting import fit_difference_classifier
from leaqi_torch.training.label_buffer import LabelBuffer, Origin

SENTENCES, LENGTH, KINDS, RUNS = 200, 50, 8, 3
CALLS = SENTENCES * LENGTH

# The chance that the heuristic is wrong, by kind of word and by how much of the stream has passed.
STREAMS = {
    "perfect": lambda kinds, x: 0 * x,
    "always wrong on some kinds": lambda kinds, x: kinds < 2,
    "noisy": lambda kinds, x: 0.02 + 0 * x,
    "goes wrong for good": lambda kinds, x: x > 0.1,
    "comes and goes": lambda kinds, x: (kinds < 1) & (x * 6 % 2 > 1),
}


def run_stream(stream, tasting, tag_count, seed):
    """The wrong labels taken, the tastes, and the lemma's bound."""
    random = np.random.default_rng(seed)
    kinds, tagset = random.integers(KINDS, size=CALLS), TagSet(tuple("abcde"), False)
    task = create_task(
        torch.eye(KINDS)[kinds], tagset, sentence_length=LENGTH, heuristic=kinds % tag_count
    )
    settings = Settings(
        schedule="stream", b=1e9, tasting=tasting, heuristic_feature="none", seed=seed
    )
    learner, shown = Learner(task, settings), LabelBuffer(CALLS)
    shown.confidence = learner.labels.confidence
    twin, gold = DifferenceClassifier.create(learner.schedule.start), task.heuristic.copy()
    was_read, false_positives, false_negatives = np.zeros(SENTENCES, bool), 0, 0
    while learner.next_round():
        batch = task.corpus.get_positions(np.flatnonzero(learner.schedule.is_read & ~was_read))
        passed = (was_read.sum() * LENGTH + np.arange(len(batch))) / CALLS
        wrong = random.random(len(batch)) < STREAMS[stream](kinds[batch], passed)
        gold[batch[wrong]], was_read = 4, learner.schedule.is_read.copy()
        context = gather_context(learner.schedule.start.config, task.words, batch)
        logits = twin(
            context, torch.tensor(shown.confidence[batch]), torch.tensor(task.heuristic[batch])
        )
        agrees = (logits.sigmoid() > settings.trust).numpy()
        false_positives += (~agrees & ~wrong).sum()
        false_negatives += (agrees & wrong).sum()
        shown.add(batch, gold[batch], Origin.EXPERT)
        twin = fit_difference_classifier(twin, task, shown, shown.answered.sample(2048, random))
        asked = batch[learner.labels.origins[batch] == Origin.NONE]
        asked = learner.ask() if len(asked) else asked
        learner.tell(asked, gold[asked])
    tastes = np.isfinite(learner.labels.taste_probabilities).sum()
    bound = false_positives + 4 * np.sqrt(CALLS * (false_negatives + 1))
    return (learner.labels.tags != gold).sum(), tastes, bound


def average_runs(stream, tasting="stap", tag_count=1):
    return np.mean([run_stream(stream, tasting, tag_count, seed) for seed in range(RUNS)], 0)


@pytest.mark.parametrize("stream", STREAMS)
def test_tasting_keeps_the_bound_without_asking_about_everything(stream):
    wrong, tastes, bound = average_runs(stream, tag_count=2)
    assert wrong <= bound < 0.8 * CALLS
    assert 0 < tastes <= bound


def test_without_tasting_misplaced_trust_is_never_found_and_the_bound_breaks():
    wrong, tastes, bound = average_runs("goes wrong for good", tasting="none")
    assert tastes == 0
    assert wrong > bound


def test_counters_per_tag_cost_the_root_of_the_number_of_tags():
    shared, separate = (average_runs("perfect", tag_count=tag_count)[1] for tag_count in (1, 4))
    assert separate / shared == pytest.approx(2, rel=0.15)

"""The answers to review: those on which people disagree, and those that the others make unlikely.

`leaqi review` needs whole labelled sentences. This ranking also works on a few scattered answers.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot, pad

from leaqi_torch.annotate.cards import Card, Via, get_offsets
from leaqi_torch.annotate.suggestions import Offer
from leaqi_torch.corpus import NO_TAG, Ints
from leaqi_torch.corpus.corpus import compute_offsets, concatenate_ranges
from leaqi_torch.storage.annotation_index import WordLabels
from leaqi_torch.storage.annotation_store import Kind

_MAX_SPAN_COUNT, _STOPPING_STREAK = 20_000, 10
# Tuned on other corpora than the benchmark reports on.
_RIDGE_PENALTY, _RIDGE_WEIGHT, _GUIDE_WEIGHT, _MAJORITY_PENALTY = 1.0, 8.0, 0.25, 3.0
_SHAPE_SCALE, _CONTEXT_SCALE, _GUIDE_SCALE, _BIAS_SCALE = 0.6, 0.7, 0.7, 0.3


@lru_cache(1)
def list_doubts(offer: Offer, labels: WordLabels) -> list[Card]:
    """Disagreements come first. A reviewed word returns only if someone overrules the review."""
    index, doubts, reviewed = offer.session.index, [], set[int]()
    origins, tags_by_author = index.store.read_origins(), defaultdict[int, dict[str, str]](dict)
    for answer in index.decode([a for a in index.annotations if a.entry in origins]):
        if origins[answer.entry] == Via.REVIEW:
            tags_by_author[answer.position].clear()
            reviewed.add(answer.position)
        if answer.tag:
            tags_by_author[answer.position][str(answer.author)] = answer.tag
    for position, tags in tags_by_author.items():
        if len(set(tags.values())) > 1:
            names = {who: index.schema.get_label(tag) or "no label" for who, tag in tags.items()}
            note = "; ".join(f"{who} said {name}" for who, name in names.items())
            if len(set(names.values())) == 1:
                note = f"{' and '.join(names)} disagree on where it begins"
            doubts.append((range(position, position + 1), f"{note}."))
    doubts += [doubt for doubt in _rank_labels(offer, labels) if reviewed.isdisjoint(doubt[0])]
    return [Card(*get_offsets(index.corpus, words), note=note) for words, note in doubts]


def _rank_labels(offer: Offer, labels: WordLabels) -> Iterator[tuple[range, str]]:
    """Yield the labels that all others make less than twice as likely as chance, worst first."""
    corpus, positions = offer.excerpt
    tags, names = labels.training_tags[positions], labels.tagset.labels
    # A word without a label counts if it was asked about, or its whole sentence was labelled.
    is_complete = np.minimum.reduceat(tags, corpus.sentence_offsets[:-1]) != NO_TAG
    is_stated = is_complete.repeat(np.diff(corpus.sentence_offsets))
    is_stated |= np.isin(positions, [p for p, a in labels.answers.items() if a.kind is Kind.ASKED])
    outside = np.flatnonzero(is_stated & (tags == 0) & labels.tagset.spans)
    spans = labels.tagset.find_spans(tags, corpus.sequence_offsets)
    spans = spans[labels.rule_tags[positions[spans[:, 0]]] == NO_TAG]
    spans = np.r_[spans + np.array([0, 0, 1]), np.c_[outside, outside + 1, 0 * outside]]
    if len(spans := spans[:_MAX_SPAN_COUNT]) < 2:
        return
    probabilities = _compute_logits(offer, spans, len(names) + 1).softmax(1).numpy()
    given = probabilities[np.arange(len(spans)), spans[:, 2]]
    for row in np.argsort(given, kind="stable")[: (given < min(0.5, 2 / (len(names) + 1))).sum()]:
        words = range(positions[spans[row, 0]], positions[spans[row, 1] - 1] + 1)
        best = ("no label", *names)[probabilities[row].argmax()]
        yield words, f"Going by the other answers, the model would choose {best}."


@torch.no_grad()
def _compute_logits(offer: Offer, spans: Ints, class_count: int) -> Tensor:
    """[span, no label and each label]: from leave-one-out ridge regression, and from the guide,
    which has seen no answer."""
    task, (starts, ends, classes) = offer.task, spans.T
    rows, offsets = concatenate_ranges(starts, ends), compute_offsets(ends - starts)

    def get_vectors(positions: Ints) -> Tensor:
        return task.words.vectors[torch.from_numpy(positions % len(task.words))].float().cpu()

    def pool_words(values: Tensor) -> Tensor:
        return embedding_bag(torch.arange(len(rows)), values, torch.from_numpy(offsets[:-1]))

    guide = offer.learner.schedule.start(task.words, rows).softmax(1).cpu()
    guide = pool_words(guide @ torch.eye(class_count)[task.tagset.label_ids + 1])
    initials = (task.corpus.words[start][:1] for start in starts)
    blocks = [
        normalize(pool_words(get_vectors(rows))),
        _SHAPE_SCALE * torch.tensor([[c.isupper(), not c.isalnum()] for c in initials]),
        _CONTEXT_SCALE * normalize(get_vectors(starts - 1) + get_vectors(ends)),
        _GUIDE_SCALE * guide.sqrt(),
    ]
    inputs = pad(torch.cat(blocks, 1), (0, 1), value=_BIAS_SCALE)
    targets = one_hot(torch.from_numpy(classes), class_count).float()
    covariance = inputs.T @ inputs + _RIDGE_PENALTY * torch.eye(inputs.shape[1])
    solved = torch.linalg.solve(covariance, inputs.T)
    leverage = (inputs * solved.T).sum(1, keepdim=True)
    logits = _RIDGE_WEIGHT * (inputs @ (solved @ targets) - leverage * targets) / (1 - leverage)
    # In sentence answers most words have no label, and that class would outweigh every span.
    logits[:, 0] -= _MAJORITY_PENALTY * max(0, np.mean(classes == 0) - 0.5)
    return logits + _GUIDE_WEIGHT * (guide + 0.01).log()


def add_progress(card: Card, changes: list[bool], remaining_count: int) -> Card:
    """``changes`` says, for each card that was reviewed, whether a label changed."""
    note = f"{card.note} {len(changes)} reviewed, {sum(changes)} changed, {remaining_count} left."
    if len(changes) >= _STOPPING_STREAK and not any(changes[-_STOPPING_STREAK:]):
        note += f" You can stop: the last {_STOPPING_STREAK} were right, and the rest rank lower."
    return card._replace(note=note)

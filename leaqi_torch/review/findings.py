"""Review a labelled corpus or a project."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leaqi_torch.active_learning.problem import Features, Problem
from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.corpus import (
    NO_TAG,
    Corpus,
    ReadOptions,
    Source,
    TagSet,
    WordSplitter,
    read_corpus,
)
from leaqi_torch.corpus.excerpts import Excerpt, make_excerpt
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.differences import Difference
from leaqi_torch.modeling.checkpoint import MANIFEST
from leaqi_torch.modeling.devices import Precision
from leaqi_torch.review.ranking import find_suspects
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.annotation_store import AnnotationStore
from leaqi_torch.storage.label_schema import MAX_TAG_COUNT
from leaqi_torch.storage.run_directory import ANSWERS, ProjectState
from leaqi_torch.training_args import TrainingArguments
from leaqi_torch.training_data import append_stored_records, load_encoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Finding(Difference):
    """A doubtful label, as it stands in the text."""

    sides, judged = ("given", "suggested"), 0

    given: str | None
    suggested: str | None
    score: float

    def __str__(self) -> str:
        return f"{self.score:.3f}  {super().__str__()}"


def review_labels(
    source: Source,
    *,
    data: Source | None = None,
    read: ReadOptions | None = None,
    encoder: object = None,
    device: str = "auto",
    precision: Precision = "fast",
) -> list[Finding]:
    """Return the labels of a corpus or a run directory that are most likely wrong, worst first.

    A project's records are numbered as in its store, or as in ``data``, the text that it was given.
    """
    directory = Path(source) if isinstance(source, str | Path) else None
    if directory and (directory / ANSWERS).is_file():
        with AnnotationStore(directory / ANSWERS, read_only=True) as store:
            state, schema = ProjectState.read(store), store.read_schema()
            splitter = WordSplitter.from_json(state.splitter or {})
            options = replace(read or ReadOptions(), splitter=splitter)
            corpus = Corpus.from_sentences([]) if data is None else read_corpus(data, options)
            corpus = append_stored_records(corpus.unlabelled(), store, schema, splitter)
            tagset, tags = schema.tagset, AnnotationIndex(store, corpus, schema).labels.tags
    elif directory and (directory / MANIFEST).is_file():
        raise LeaqiError(f"{source} holds a checkpoint, but no {ANSWERS} with labels to review.")
    elif data is not None:
        raise LeaqiError("--data is for reviewing a run directory. Give just the labelled data.")
    else:
        corpus, state = read_corpus(source, read), ProjectState()
        logger.info("%s", corpus.reading)
        if not 0 < len((tagset := TagSet.of(corpus)).labels) <= len(tagset) <= MAX_TAG_COUNT:
            raise LeaqiError(
                f"{corpus.reading.source} has no labels to review, or too many to be labels."
            )
        tags = tagset.ids(corpus.tags or [None] * len(corpus))
    sentences = np.unique(corpus.find_sentences(np.flatnonzero(tags != NO_TAG)))
    if len(sentences) < 2:
        raise LeaqiError(
            f"{len(sentences)} sentences have labels, and a review needs at least two."
        )
    args = TrainingArguments(device=device, precision=precision)
    features = Features(
        corpus=corpus, encoder=load_encoder(encoder, args, corpus, state, directory)
    )
    # Unless all is cached, encode only the labelled sentences and their neighbours in a record.
    before, after = (sentences[~np.isin(sentences + i, corpus.record_offsets)] for i in (0, 1))
    needed, excerpt = np.unique([*before - 1, *sentences, *after + 1]), Excerpt.whole(corpus)
    if len(needed) < corpus.sentence_count and not features.cache.contains(
        features.encoder, corpus, context=features.context
    ):
        excerpt = make_excerpt(corpus, needed)
        features = replace(features, corpus=excerpt.corpus)
    findings, task = [], Problem(features, tagset).create_task(Settings(strategy="active"))
    for suspect in find_suspects(task, tags[excerpt.positions]):
        shift = int(excerpt.positions[suspect.start]) - suspect.start
        sides = ([(a + shift, b + shift, label) for a, b, label in side] for side in suspect[-2:])
        findings.append(Finding.at(corpus, *sides, score=round(suspect.score, 6)))
    return findings

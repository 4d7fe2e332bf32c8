"""What the students learn from: the teacher, its weights and augmented text."""

import logging
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from leaqi_torch.corpus import Corpus, Ints, ReadOptions, Source, read_batches, read_corpus
from leaqi_torch.corpus.corpus import concatenate_ranges
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.scores import evaluate
from leaqi_torch.modeling.backbone import Backbone
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.quantization import multiply_transposed
from leaqi_torch.tagger import Tagger

logger = logging.getLogger(__name__)

NOTHING_FOUND = "The tagger finds nothing in --data. Give text like the text it was trained on."


@dataclass(frozen=True)
class Distilled:
    words: int
    epochs: int
    metric: str
    teacher_score: float | None
    """From 0 to 1, on the test data."""
    student_score: float | None

    def __str__(self) -> str:
        text = f"Distilled on {self.words:,} words; epochs: {self.epochs}."
        if self.teacher_score is None or self.student_score is None:
            return text
        scores = f"tagger {100 * self.teacher_score:.1f}, student {100 * self.student_score:.1f}"
        return f"{text} Test {self.metric.replace('f1', 'F1')}: {scores}."


class Teacher:
    """A tagger, and its score on the ``test`` data."""

    def __init__(self, tagger: Tagger | str | Path, test: Source | None, read: ReadOptions | None):
        self.tagger = tagger = tagger if isinstance(tagger, Tagger) else Tagger.load(tagger)
        if not tagger.tagset.labels:
            raise LeaqiError("This tagger has no labels, so there is nothing to distil.")
        if tagger.encoder.backbones[0].network:
            raise LeaqiError("This is a fast export. Distil from the checkpoint that it came from.")
        self._read, self.gold, self._score = read or ReadOptions(), None, None
        if test is not None:
            options = replace(self._read, split=None, splitter=tagger.splitter)
            self.gold = read_corpus(test, options, split="test")
            self._score = evaluate(tagger, self.gold).score

    def read_batches(self, data: Source, word_count: int) -> Iterator[Corpus]:
        options = replace(self._read, splitter=self.tagger.splitter)
        batches = filter(len, read_batches(data, options, words=word_count, split="train"))
        return (self.tagger.split(replace(batch.unlabelled(), fields=None)) for batch in batches)

    def resolve_encoder(self, student: Encoder | str | Path | None) -> Encoder:
        own = self.tagger.encoder
        if student is None or isinstance(student, Encoder):
            return student or own
        return Encoder(student, device=own.inference_device, precision=own.precision)

    def compare(self, word_count: int, epoch_count: int, score: float | None) -> Distilled:
        if score is not None and self._score is not None and self._score - score > 0.015:
            logger.warning("The student is over 1.5 points below the tagger. More --data may help.")
        return Distilled(word_count, epoch_count, self.tagger.tagset.metric, self._score, score)


def check_epoch_count(epochs: int | None) -> None:
    if epochs is not None and epochs < 1:
        raise LeaqiError(f"Distillation needs epochs of at least 1, not {epochs}.")


def copy_layers(backbone: Backbone, auto_class: Any, layer_count: int, **settings: Any) -> Any:
    """Return a model of a transformers ``auto_class``, with the backbone's lowest layers."""
    config = deepcopy(backbone.transformer.config)
    config.update(settings | {"num_hidden_layers": layer_count})
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layer_count]
    if type(config) in auto_class._model_mapping:
        model, weights = auto_class.from_config(config), backbone.transformer.state_dict()
        if not model.base_model.load_state_dict(weights, strict=False).missing_keys:
            return model.float()
    raise LeaqiError(f"A {config.model_type} encoder cannot be a student. Name another --student.")


def swap_mentions(
    sentence_offsets: Ints, spans: Ints, rate: float, random: np.random.Generator
) -> tuple[Ints, Ints]:
    """Replace spans by others of their label. Return the words' positions and sentence offsets."""
    spans = spans[np.equal(*sentence_offsets.searchsorted(spans[:, :2] - [0, 1], "right").T)]
    donors, is_chosen = spans.copy(), random.random(len(spans)) < rate
    for label in np.unique(spans[:, 2]):
        donors[spans[:, 2] == label] = random.permutation(spans[spans[:, 2] == label])
    old, new = spans[is_chosen, :2], donors[is_chosen, :2]
    starts = np.append(0, np.stack([new[:, 0], old[:, 1]], 1))
    stops = np.append(np.stack([old[:, 0], new[:, 1]], 1), sentence_offsets[-1])
    growth = np.append(0, (np.diff(new) - np.diff(old)).cumsum())
    shifts = growth[old[:, 1].searchsorted(sentence_offsets, "right")]
    return concatenate_ranges(starts, stops), sentence_offsets + shifts


def substitute_words(
    corpus: Corpus, spans: Ints, backbone: Backbone, word_count: int, random: np.random.Generator
) -> Corpus:
    """Return copies of records, mostly of those with spans, of about ``word_count`` words.

    70% of the words in spans and 15% of the others are replaced by words with similar embeddings,
    so that the teacher's tags cover words that the text lacks. A word's mentions change alike.
    """
    in_span = np.isin(np.arange(len(corpus)), concatenate_ranges(spans[:, 0], spans[:, 1]))
    bounds, subwords = corpus.record_word_offsets, backbone.word_tokenizer(corpus)
    sizes, has_span = np.diff(bounds), np.diff(np.append(0, in_span.cumsum())[bounds]) > 0
    odds = np.where(has_span, 1, 0.1) * (sizes > 0)
    counts = odds * word_count / (odds @ sizes) + random.random(len(sizes))
    records = np.arange(len(sizes)).repeat(counts.astype(int))
    table = backbone.transformer.get_input_embeddings().weight[: len(backbone.tokenizer)].detach()
    table, (ids, rows) = normalize(table - table.mean(0)), np.unique_inverse(subwords.ids)
    chunks = torch.from_numpy(ids).to(table.device).split(512)
    nearest = (multiply_transposed(table[c], table).topk(min(100, len(table))) for c in chunks)
    neighbours = torch.cat([part.indices for part in nearest]).cpu().numpy()

    def substitute_word(position: int) -> str:
        word, pieces = corpus.words[position], rows[slice(*subwords.offsets[position:][:2])]
        is_word = any(map(str.isalpha, word))
        if random.random() >= (0.7 if in_span[position] else 0.15) or not is_word:
            return word
        chosen = neighbours[pieces, random.integers(neighbours.shape[1], size=len(pieces))]
        text = backbone.word_tokenizer.backend.decode(chosen.tolist())
        return "".join(text.split()).lstrip("#") or word

    words: list[str] = []
    for start, stop in zip(bounds[records], bounds[records + 1], strict=True):
        positions = {corpus.words[position]: position for position in range(start, stop)}
        changes = {word: substitute_word(position) for word, position in positions.items()}
        words += map(changes.__getitem__, corpus.words[start:stop])
    return replace(corpus.select(records), words=words, raw_texts=None, raw_offsets=None)

"""The pipeline around a trained model: text or words in, tags and character spans out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.corpus import (
    NO_TAG,
    Corpus,
    Prediction,
    ReadOptions,
    Source,
    Tagged,
    Tags,
    corpus_from_texts,
    read_batches,
    records_of,
    resplit,
)
from leaqi_torch.corpus.files import STDIN
from leaqi_torch.corpus.predictions import Predictions
from leaqi_torch.corpus.segmentation import is_missing, write_span_tags
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.rules import apply_rules
from leaqi_torch.modeling.batching import split_evenly
from leaqi_torch.modeling.decoding import decode
from leaqi_torch.modeling.devices import Precision
from leaqi_torch.modeling.model import LeaqiModel
from leaqi_torch.modeling.threads import prefetch
from leaqi_torch.modeling.token_features import TokenFeatures

_CPU_BATCH_WORDS, _GPU_BATCH_WORDS = 20_000, 50_000
_CHARACTERS_PER_WORD = 6


class Tagger:
    """``Tagger.load(directory)("Nora rode to Oban.").spans``"""

    def __init__(self, model: LeaqiModel) -> None:
        self._model, config = model, model.config
        self.encoder, self.projection = model.encoder, model.projection
        self.policy, self.difference = model.policy, model.difference_classifier
        self.tagset, self.splitter, self.heuristics = (
            config.tagset,
            config.splitter,
            config.heuristics,
        )

    @classmethod
    def load(
        cls,
        source: str | Path,
        *,
        device: str | torch.device = "auto",
        precision: Precision = "fast",
    ) -> Self:
        """Open a checkpoint, by directory or Hugging Face model id."""
        return cls(
            LeaqiModel.from_pretrained(source, device=device, precision=precision, lazy=True)
        )

    def save(self, directory: str | Path, *, with_encoder: bool = False) -> None:
        self._model.save_pretrained(directory, with_encoder=with_encoder)

    @property
    def model(self) -> LeaqiModel:
        """With the encoder's trainable weights, which prediction alone does not load."""
        self.encoder.load_weights()
        return self._model

    def __repr__(self) -> str:
        return f"<Tagger of {', '.join(self.tagset.labels)} on {self.encoder.name}>"

    @overload
    def predict(self, inputs: str, **options: Any) -> Prediction: ...
    @overload
    def predict(
        self, inputs: Sequence[str] | Sequence[Sequence[str]], **options: Any
    ) -> list[Prediction]: ...
    def predict(
        self, inputs: str | Sequence[str] | Sequence[Sequence[str]], **options: Any
    ) -> Prediction | list[Prediction]:
        """Tag one text, a list of texts, or a list of lists of words. ``options`` are `tag`'s."""
        if isinstance(inputs, str):
            return self.predict([inputs], **options)[0]
        if hasattr(inputs, "columns") or isinstance(inputs, Mapping):
            raise LeaqiError('Give the column that holds the texts, as in tagger(table["text"]).')
        items: list[Any] = list(inputs)
        texts = [item for item in items if isinstance(item, str) or is_missing(item)]
        batches: Iterator[Corpus]
        if len(texts) == len(items):
            sizes = np.array([len(text) if isinstance(text, str) else 0 for text in texts], int) + 1
            parts = split_evenly(sizes, self._batch_words * _CHARACTERS_PER_WORD)
            batches = (corpus_from_texts(texts[part], self.splitter) for part in parts)
            batches = self._prefetch(batches) if len(parts) > 1 else batches
        elif any(isinstance(item, str) for item in texts):
            raise TypeError("Give either texts or lists of words, not a mix of the two.")
        else:
            sentences = [[] if is_missing(words) else list(words) for words in items]
            return self._predict_words(Corpus.from_sentences(sentences), **options)
        return Predictions(chain.from_iterable(records_of(self.tag(b, **options)) for b in batches))

    __call__ = predict

    def stream(
        self, source: Source, read: ReadOptions | None = None, **options: Any
    ) -> Iterator[Tagged]:
        """Tag a source of any size, batch by batch. ``options`` are `tag`'s."""
        read = replace(read or ReadOptions(), splitter=self.splitter)
        batches = read_batches(source, read, words=self._batch_words)
        is_stdin = isinstance(source, str | Path) and str(source) == STDIN  # Ctrl-C stops no thread
        return (self.tag(b, **options) for b in (batches if is_stdin else self._prefetch(batches)))

    @torch.no_grad()
    def tag(
        self,
        corpus: Corpus,
        vectors: Tensor | None = None,
        *,
        threshold: float | None = None,
        cover: bool = False,
    ) -> Tagged:
        """Return the corpus, in the words of `split`, with predicted tags.

        Spans more probable than ``threshold`` are kept: a higher one trades recall for precision.
        With ``cover``, as for redaction, every word that is so likely to be in a span is kept.
        """
        if threshold is not None and not (self.tagset.spans and 0 < threshold < 1):
            raise LeaqiError("A threshold is for spans, and lies above 0 and below 1.")
        corpus, fixed = apply_rules(self.heuristics, resplit(corpus, self.splitter), self.tagset)
        policy, tokens, config = self.policy, self.words(corpus, vectors), self.policy.config
        ids, scores = decode(
            policy(tokens),
            policy.transitions,
            tokens.sequence_offsets,
            self.tagset,
            threshold or (config.coverage_threshold if cover else config.span_threshold),
            fixed=fixed if (fixed != NO_TAG).any() else None,
            cover=cover,
        )
        return Tagged(replace(corpus, tags=self.tagset.names(ids)), self.tagset, scores)

    def split(self, corpus: Corpus) -> Corpus:
        """Return the corpus with its raw text split as in training, and at the rules' matches."""
        return apply_rules(self.heuristics, resplit(corpus, self.splitter), self.tagset)[0]

    def words(self, corpus: Corpus, vectors: Tensor | None = None) -> TokenFeatures:
        """Return the corpus as ``policy`` reads it. Pass its vectors if you have them."""
        config = self._model.config
        if vectors is None:
            chunks = map(
                self.projection.project, self.encoder.stream(corpus, context=config.context)
            )
            vectors = torch.cat([self.projection.axes.T[:0].half(), *chunks])
        offsets = corpus.sentence_offsets, config.get_sequence_offsets(corpus)
        return TokenFeatures(vectors, *offsets, config.compute_hints(corpus))

    @property
    def _batch_words(self) -> int:
        return _CPU_BATCH_WORDS if self.encoder.device.type == "cpu" else _GPU_BATCH_WORDS

    def _predict_words(self, corpus: Corpus, **options: Any) -> list[Prediction]:
        """Each given word gets one tag, even if the model reads it in parts."""
        tagged = self.tag(corpus, **options)
        if len(tagged.corpus) != len(corpus):
            firsts = tagged.corpus.find_words(corpus.joined_offsets)[:, 0]
            tags: Tags = (
                ["O"] * len(corpus)
                if self.tagset.spans
                else [(tagged.corpus.tags or [])[i] for i in firsts]
            )
            if self.tagset.spans:
                write_span_tags(tags, corpus, tagged.get_spans())
            tagged = Tagged(replace(corpus, tags=tags), self.tagset, spans=tagged.get_spans())
        return records_of(tagged)

    def _prefetch(self, batches: Iterator[Corpus]) -> Iterator[Corpus]:
        """Each batch is read, split and tokenized while the encoder works on the one before."""
        tokenizers = [backbone.word_tokenizer for backbone in self.encoder.backbones]

        def tokenize(batch: Corpus) -> Corpus:
            for tokenizer in tokenizers:
                tokenizer.update_cache(batch.words)
            return batch

        return prefetch(map(tokenize, batches))

"""The model: a policy and a difference classifier on one pretrained encoder."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from leaqi_torch.corpus import NO_TAG, Corpus, Ints, TagSet, WordSplitter
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.heuristics import BindingRules, Heuristic, heuristic_ids, relabelled
from leaqi_torch.modeling.batching import SubwordBatch, collate, get_output_positions, to_tensor
from leaqi_torch.modeling.checkpoint import read_checkpoint, write_checkpoint
from leaqi_torch.modeling.crf import PackedSequences, compute_partial_label_loss
from leaqi_torch.modeling.devices import Precision
from leaqi_torch.modeling.difference_classifier import DifferenceClassifier
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.policy import Policy, gather_context
from leaqi_torch.modeling.token_features import Projection, TokenFeatures, select_offsets
from leaqi_torch.modeling.tokenization import Subwords


@dataclass(frozen=True, kw_only=True)
class LeaqiConfig:
    """The labels, and how text is prepared for the model."""

    tagset: TagSet
    splitter: WordSplitter
    heuristics: tuple[Heuristic, ...] = ()
    """The binding rules, and the heuristics whose tags the policy reads."""
    context: bool = True
    """Whether words see the other sentences of their record."""
    spans_cross_sentences: bool = True
    """Whether a span may cross a guessed sentence end. In formats 1 and 2 it may not."""

    def compute_hints(self, corpus: Corpus) -> Ints | None:
        sources = [h for h in self.heuristics if not isinstance(h, BindingRules)]
        return heuristic_ids(sources, corpus, self.tagset, quiet=True) if sources else None

    def get_sequence_offsets(self, corpus: Corpus) -> Ints:
        return corpus.sequence_offsets if self.spans_cross_sentences else corpus.sentence_offsets


class Batch(NamedTuple):
    """What `LeaqiModel.forward` reads. Arrays have an entry per word."""

    subwords: list[SubwordBatch]
    sentence_offsets: Ints
    sequence_offsets: Ints
    hints: Ints | None
    labels: Ints | None
    """Tag ids, or ``NO_TAG`` for an unlabelled word."""
    heuristic_tags: Ints | None


class LeaqiOutput(NamedTuple):
    scores: Tensor  # [word, tag]; add ``policy.transitions[previous tag]`` for a state's logits
    agreement_logits: Tensor | None  # [word]: that the expert agrees with ``heuristic_tags``
    loss: Tensor | None


class TokenizedCorpus(NamedTuple):
    """A corpus from which batches of windows are drawn."""

    subwords: list[Subwords]
    windows: Ints
    sentence_offsets: Ints
    sequence_offsets: Ints
    hints: Ints | None
    labels: Ints | None
    heuristic_tags: Ints | None

    def collate(self, windows: Ints, device: torch.device) -> Batch:
        positions = get_output_positions(windows)
        return Batch(
            [collate(windows, part, device, pad=True) for part in self.subwords],
            select_offsets(self.sentence_offsets, positions),
            select_offsets(self.sequence_offsets, positions),
            *(None if column is None else column[positions] for column in self[-3:]),
        )


class LeaqiModel(nn.Module):
    """``model(model.collate(corpus)).loss.backward()`` reaches both heads and the encoder."""

    def __init__(
        self,
        config: LeaqiConfig,
        encoder: Encoder,
        projection: Projection,
        policy: Policy,
        difference_classifier: DifferenceClassifier | None = None,
    ) -> None:
        super().__init__()
        self.config, self.encoder, self.projection, self.policy = (
            config,
            encoder,
            projection,
            policy,
        )
        self.difference_classifier = difference_classifier or DifferenceClassifier.create(policy)
        self.training = encoder.training

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        device: str | torch.device = "auto",
        precision: Precision = "fast",
        lazy: bool = False,
    ) -> Self:
        """Load a checkpoint by directory or Hub id. If ``lazy``, the encoder's weights wait."""
        config, encoder, heads = read_checkpoint(source, device=device, precision=precision)
        return cls(LeaqiConfig(**config), encoder if lazy else encoder.load_weights(), **heads)

    def save_pretrained(self, directory: str | Path, *, with_encoder: bool = False) -> None:
        """Write a checkpoint, replacing the directory's earlier one in a single step.

        An unchanged Hub encoder is named by its commit, unless ``with_encoder``.
        """
        write_checkpoint(self, Path(directory), with_encoder=with_encoder)

    def tokenize(self, corpus: Corpus) -> TokenizedCorpus:
        """The corpus's tags, whole or partial, are the labels."""
        config, hints = self.config, self.config.compute_hints(corpus)
        labels, column = (
            None if tags is None else config.tagset.ids(tags)
            for tags in (corpus.tags, corpus.heuristic_tags)
        )
        return TokenizedCorpus(
            *self.encoder.tokenize(corpus, context=config.context),
            corpus.sentence_offsets,
            config.get_sequence_offsets(corpus),
            hints,
            labels,
            column if hints is None else hints,
        )

    def collate(self, corpus: Corpus) -> Batch:
        """Return all of a small corpus, such as ``corpus.select(range(16))``, as one batch."""
        tokenized = self.tokenize(corpus)
        return tokenized.collate(tokenized.windows, self.encoder.device)

    def forward(self, batch: Batch, difference_weight: float = 0.1) -> LeaqiOutput:
        """With labels, the loss is the CRF's, plus the weighted difference classifier's."""
        features, policy, device = self.encoder(batch.subwords), self.policy, self.encoder.device
        with torch.autocast(device.type, enabled=False):
            tokens = TokenFeatures(self.projection(features.float()), *batch[1:4])
            scores, logits, loss = policy(tokens), None, None
            if batch.labels is not None:
                sequences = PackedSequences(batch.sequence_offsets)
                loss = compute_partial_label_loss(
                    scores, policy.transitions, sequences, batch.labels
                )
            if (heuristic := batch.heuristic_tags) is not None:
                tags = to_tensor(heuristic.clip(0), device)
                confidence = scores.detach().softmax(1).gather(1, tags[:, None])[:, 0].logit(1e-3)
                context = gather_context(policy.config, tokens, np.arange(len(tokens)))
                logits = self.difference_classifier(context, confidence, tags)
                if loss is not None and batch.labels is not None:
                    is_compared = (batch.labels != NO_TAG) & (heuristic != NO_TAG)
                    rows = np.array([batch.labels == heuristic, is_compared], np.float32)
                    agreed, weights = to_tensor(rows, device)
                    total = binary_cross_entropy_with_logits(
                        logits, agreed, weights, reduction="sum"
                    )
                    loss = loss + difference_weight * total / max(1, int(is_compared.sum()))
        return LeaqiOutput(scores, logits, loss)

    def replace(self, **parts: Any) -> Self:
        """Return a model with this ``config``, ``encoder`` or heads, which shares the rest."""
        return type(self)(**{"config": self.config, **self._modules, **parts})

    def relabel(self, changes: Relabelling) -> Self:
        """Return the model with labels renamed, merged or dropped. Merged probabilities add up."""
        before, heads = self.config.tagset, dict[str, nn.Module]()
        if len(tagset := changes.tagset(before)) < len(before):
            ids = torch.from_numpy(tagset.ids(changes.tags(before.tags)))
            tag_map = (ids[:, None] == torch.arange(len(tagset))).to(self.policy.weight)
            heads["policy"] = self.policy.merge_tags(tag_map)
            heads["difference_classifier"] = self.difference_classifier.merge_tags(tag_map)
        heuristics = tuple(relabelled(h, changes, before) for h in self.config.heuristics)
        return self.replace(
            config=replace(self.config, tagset=tagset, heuristics=heuristics), **heads
        )

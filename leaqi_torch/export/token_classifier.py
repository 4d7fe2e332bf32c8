"""Distil a tagger into a directory that ``AutoModelForTokenClassification`` loads."""

import json
import logging
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from leaqi_torch.corpus import Corpus, Ints, ReadOptions, Source, Span, Tagged, TagSet, WordSplitter
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.scores import score
from leaqi_torch.export import distillation
from leaqi_torch.export.directory import create_export_directory, write_card
from leaqi_torch.heuristics import BindingRules
from leaqi_torch.modeling.batching import split_evenly
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.hub import save_model
from leaqi_torch.modeling.model import LeaqiConfig
from leaqi_torch.tagger import Tagger
from leaqi_torch.training.loop import run_training_loop, seed_torch

logger = logging.getLogger(__name__)

_NO_RULES = "A transformers model cannot carry binding rules: it only learns from their matches."
_USAGE = """{result} {note}
Each label has a `B-` tag for its first subword, and an `I-` tag for the others. Run this in the
model's directory, or replace the dot. Without `stride`, the pipeline truncates a long text.

```python
from transformers import pipeline

tag = pipeline("token-classification", ".", {arguments})
print(tag("Nora Vance rode to Oban."))
```
"""


def export_transformers(
    tagger: Tagger | str | Path,
    out: str | Path,
    *,
    data: Source,
    test: Source | None = None,
    student: Encoder | str | Path | None = None,
    epochs: int | None = None,
    seed: int = 0,
    read: ReadOptions | None = None,
    overwrite: bool = False,
) -> distillation.Distilled:
    """Train a token classifier on the tagger's tags for ``data``, whose own labels are not used.

    It starts from the first backbone of ``student``, or of the tagger. ``test`` only reports.
    """
    from transformers import AutoModelForTokenClassification, pipeline

    distillation.check_epoch_count(epochs)
    with create_export_directory(Path(out), overwrite=overwrite) as directory:
        teacher = distillation.Teacher(tagger, test, read)
        tagset, device = teacher.tagger.tagset, teacher.tagger.encoder.device
        if note := _NO_RULES * any(isinstance(h, BindingRules) for h in teacher.tagger.heuristics):
            logger.warning("%s Use --format onnx or fast to enforce them.", note)
        backbone = teacher.resolve_encoder(student).backbones[0]
        names = dict(enumerate(TagSet(tagset.labels).tags))  # a pipeline needs BIO, for any tags
        tokenizer, settings = deepcopy(backbone.tokenizer), {v: k for k, v in names.items()}
        limit = backbone.architecture.get("max_position_embeddings") or -1
        tokenizer.model_max_length = min(512, limit - 2) if limit > 0 else 512
        texts = list(map(teacher.tagger.tag, teacher.read_batches(data, 200_000)))
        with seed_torch(seed, device):
            arguments = backbone, AutoModelForTokenClassification, backbone.layer_count
            model = distillation.copy_layers(*arguments, id2label=names, label2id=settings)
            epochs = _train_classifier(model.to(device), tokenizer, texts, epochs, seed)
        save_model(model, tokenizer, directory)
        # Without WordPiece's ## marks, "first" finds words by spaces and joins punctuation to them.
        prefix = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        options: Any = {"aggregation_strategy": "first" if prefix else "simple"}
        options["stride"] = tokenizer.model_max_length // 4
        options |= {"ignore_labels": []} if "O" in tagset.labels else {}
        tag = pipeline("token-classification", model, tokenizer=tokenizer, device=device, **options)
        value = None if teacher.gold is None else score_pipeline(tag, teacher.gold, tagset)
        result = teacher.compare(sum(len(text.corpus) for text in texts), epochs, value)
        keywords = ", ".join(f"{key}={json.dumps(value)}" for key, value in options.items())
        usage = _USAGE.format(result=result, note=note, arguments=keywords)
        config = LeaqiConfig(tagset=tagset, splitter=WordSplitter())
        write_card(directory, config, Encoder(backbone.source, device="cpu"), "transformers", usage)
    return result


def score_pipeline(tag: Callable[[str], Any], gold: Corpus, tagset: TagSet) -> float:
    """Return a token-classification pipeline's F1 or accuracy, by character offsets."""
    spans: list[list[Span]] = [[] for _ in gold.texts]
    for text, found in zip(gold.texts, spans, strict=True):
        for entity in tag(text) if text.strip() else ():
            end, label = entity["end"], entity["entity_group"]
            if quote := text[entity["start"] : end].lstrip():  # a subword may include its space
                found.append(Span(end - len(quote), end, label, quote))
    return score(gold, Tagged(gold, tagset, spans=spans)).score


def encode_examples(tagged: Tagged, tokenizer: Any, bounds: Ints) -> Iterator[Tensor]:
    """Yield [subword, 2], the token ids and tag ids of each window between the word ``bounds``."""
    corpus, tagset, offsets = tagged.corpus, tagged.tagset, tagged.corpus.joined_offsets
    first, stop, labels = tagset.find_spans(
        tagset.ids(corpus.tags or ()), corpus.sequence_offsets
    ).T
    text, tags = "\n".join(corpus.texts), np.arange(2 * len(tagset.labels) + 1)
    starts, ends = (np.append(a, len(text)) for a in (offsets[first, 0], offsets[stop - 1, 1]))
    begin, inside, labels = tags[1::2], tags[2::2], np.append(labels, 0)
    for left, right in pairwise(np.unique(bounds)):
        origin, options = offsets[left, 0], {"truncation": True, "return_overflowing_tokens": True}
        for window in tokenizer(text[origin : offsets[right - 1, 1]], **options).encodings:
            lower, upper = origin + np.array(window.offsets).reshape(-1, 2).T
            spans = ends.searchsorted(upper)
            continues = (lower > starts[spans]) | np.append(False, lower[1:] < upper[:-1])
            targets = np.where(continues, inside[labels[spans]], begin[labels[spans]])
            targets[upper <= starts[spans]] = 0
            targets[np.array(window.special_tokens_mask, bool)] = -100
            if (targets >= 0).any():
                yield torch.from_numpy(np.stack([window.ids, targets], 1))


def _train_classifier(
    model: Any, tokenizer: Any, texts: list[Tagged], epoch_count: int | None, seed: int
) -> int:
    """Epochs alternate between single sentences and whole records. Return their number."""
    views, random = [], np.random.default_rng(seed)
    for name in "sentence_offsets", "record_word_offsets":
        rows = [r for t in texts for r in encode_examples(t, tokenizer, getattr(t.corpus, name))]
        if not any((row[:, 1] > 0).any() for row in rows):
            raise LeaqiError(distillation.NOTHING_FOUND)
        rows.sort(key=len)
        views.append([rows[part] for part in split_evenly(np.array([*map(len, rows)]), 512)])
    epoch_count = epoch_count or min(20, max(3, -(-600 // len(views[0]))))
    epochs = [views[index % 2] for index in range(epoch_count)]
    epochs = [[epoch[i] for i in random.permutation(len(epoch))] for epoch in epochs]
    head = nn.ModuleList(part for part in model.children() if part is not model.base_model)
    # Starting at the tags' frequencies spares the encoder from learning that most are O.
    targets, last = torch.cat(rows)[:, 1], [*head.parameters()][-1]
    if last.ndim == 1:
        logits = targets[targets >= 0].bincount(minlength=len(last)).log1p()
        last.data.copy_(logits - logits.mean())

    def compute_loss(rows: list[Tensor]) -> Tensor:
        ids, targets = pad_sequence(rows, True, -100).permute(2, 0, 1).contiguous().to(model.device)
        inputs = ids.masked_fill(ids < 0, tokenizer.pad_token_id or 0)
        return model(input_ids=inputs, attention_mask=(ids >= 0).long(), labels=targets).loss

    rate = min(3e-3, 6e-5 * (768 / model.config.hidden_size) ** 1.5)  # higher for narrow encoders
    rates = {model.train().base_model: rate, head: 10 * rate}
    run_training_loop(compute_loss, epochs, rates, title="Distilling")
    model.eval()
    return epoch_count

"""The shared encoder: one or more backbones that give a feature vector per word."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from leaqi_torch.corpus import Corpus, Ints
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.backbone import Backbone
from leaqi_torch.modeling.batching import (
    SubwordBatch,
    collate,
    get_output_positions,
    split_evenly,
    split_windows,
    to_tensor,
)
from leaqi_torch.modeling.configuration import BackboneConfig
from leaqi_torch.modeling.devices import CPU, Precision, choose_device, get_autocast_dtype
from leaqi_torch.modeling.distributed import call_on_all_processes, map_across_processes
from leaqi_torch.modeling.hub import ModelRevision
from leaqi_torch.modeling.quantization import has_onednn
from leaqi_torch.modeling.tokenization import Subwords

logger = logging.getLogger(__name__)

ENGLISH_ENCODER = "FacebookAI/roberta-base,sentence-transformers/all-mpnet-base-v2:6"
MULTILINGUAL_ENCODER = "FacebookAI/xlm-roberta-base,google-bert/bert-base-multilingual-cased:6"
_ENGLISH_WORDS = frozenset({"the", "and", "to", "with", "you", "that"})

BackboneSource = str | Path | ModelRevision | Backbone
EncoderSource = BackboneSource | Sequence[BackboneSource]
OnProgress = Callable[[int], object]
"""Receives the number of words that were just encoded. It may raise, to cancel."""


def choose_encoder(corpus: Corpus) -> str:
    """The English default, unless English's commonest words are under 2% of the text."""
    words = [word.lower() for word in corpus.words[:100_000] if word.isalpha()]
    if len(words) < 100 or sum(word in _ENGLISH_WORDS for word in words) >= len(words) / 50:
        return ENGLISH_ENCODER
    logger.info("The text does not look English: using %s.", MULTILINGUAL_ENCODER)
    return MULTILINGUAL_ENCODER


def format_backbone(name: str, layer_count: int | None) -> str:
    return f"{name}:{layer_count}" if layer_count else name


class Encoder(nn.Module):
    """Hugging Face encoders, by Hub id or directory, whose features are concatenated.

    ``source`` is one, a list, or names joined by commas. ``NAME:6`` runs only the lowest six
    layers. Weights load when first needed.
    """

    def __init__(
        self,
        source: EncoderSource = ENGLISH_ENCODER,
        *,
        device: str | torch.device = "auto",
        precision: Precision = "fast",
    ) -> None:
        super().__init__()
        device = choose_device(device)
        self.precision, self._uses_mps = precision, device.type == "mps"
        if isinstance(source, str) and not Path(source).is_dir():
            source = [name.strip() for name in source.split(",")]
        items = [source] if isinstance(source, BackboneSource) else source
        self.backbones: Any = nn.ModuleList(map(_create_backbone, items))
        self.to(CPU if self._uses_mps else device).eval()  # MPS lacks float64, which fitting needs

    @classmethod
    def from_json(cls, value: Mapping[str, Any], **options: Any) -> Self:
        """A single backbone may stand without the list, as runs of format 2 stored it."""
        backbones = [
            Backbone(
                ModelRevision(name, commit) if commit else ModelRevision.resolve(name),
                BackboneConfig(layer_count=entry.get("layer_count")),
            )
            for entry in value.get("backbones", [value])
            for name, commit in [(entry["name"], entry.get("revision"))]
        ]
        return cls(backbones, **options)

    def to_json(self) -> dict[str, Any]:
        """A Hub model is stored with its commit, and a directory by its absolute path."""
        entries = []
        for backbone in self.backbones:
            name, commit, is_local = backbone.source
            entry = (
                {"name": str(Path(name).resolve())}
                if is_local
                else {"name": name, "revision": commit}
            )
            entries.append(entry | {"layer_count": backbone.config.layer_count})
        return {"backbones": entries}

    @property
    def sources(self) -> list[ModelRevision]:
        return [backbone.source for backbone in self.backbones]

    @property
    def name(self) -> str:
        """As ``source`` would spell it."""
        return ",".join(
            format_backbone(b.source.name, b.config.layer_count) for b in self.backbones
        )

    @property
    def width(self) -> int:
        return sum(backbone.width for backbone in self.backbones)

    @property
    def device(self) -> torch.device:
        """Where the trainable weights and the features are."""
        return self.backbones[0]._anchor.device

    @property
    def inference_device(self) -> torch.device:
        return torch.device("mps") if self._uses_mps else self.device

    @property
    def inference_dtype(self) -> torch.dtype:
        """Under ``precision="fast"``, the fastest format that the hardware supports."""
        device, dtype = self.inference_device, None
        if self.precision == "fast":
            dtype = get_autocast_dtype(device) if device != CPU else has_onednn() and torch.int8
        return dtype or torch.float32

    @property
    def batch_size(self) -> int:
        """Subwords in a batch for inference. A small one stays in a CPU's caches."""
        if self.inference_device != CPU:
            return 65_536
        return 512 if self.backbones[0].layer_count else 2048

    def load_weights(self) -> Self:
        for backbone in self.backbones:
            _ = backbone.transformer
        return self

    def tokenize(self, corpus: Corpus, *, context: bool = True) -> tuple[list[Subwords], Ints]:
        """Return each backbone's subwords, and windows that fit all of them."""
        subwords = [backbone.word_tokenizer(corpus) for backbone in self.backbones]
        offsets = np.append(0, np.max([np.diff(part.offsets) for part in subwords], 0).cumsum())
        capacity = min(backbone.capacity for backbone in self.backbones)
        return subwords, split_windows(corpus, offsets, capacity, context=context)

    def forward(self, batches: Sequence[SubwordBatch]) -> Tensor:
        """[word, width], with gradients, from one batch per backbone."""
        pairs = zip(self.backbones, batches, strict=True)
        return torch.cat([backbone(batch) for backbone, batch in pairs], 1)

    def encode(self, corpus: Corpus, *, context: bool = True) -> Tensor:
        """[word, width] in float16. With ``context``, words see their record's other sentences."""
        empty = torch.empty(0, self.width, dtype=torch.half, device=self.device)
        return torch.cat([empty, *self.stream(corpus, context=context)])

    def stream(
        self, corpus: Corpus, *, context: bool = True, on_progress: OnProgress | None = None
    ) -> Iterator[Tensor]:
        """`encode`, as consecutive chunks of bounded size."""
        subwords, windows = self.tokenize(corpus, context=context)
        key, chunk_size = (self.sources, self.precision), 32 * min(self.batch_size, 4096)
        for chunk in split_evenly(windows[:, 3] - windows[:, 2], chunk_size):
            arguments = subwords, windows[chunk]
            yield call_on_all_processes(
                _encode_windows, self, key, *arguments, on_progress=on_progress
            )


def _create_backbone(source: BackboneSource) -> Backbone:
    if isinstance(source, Backbone | ModelRevision):
        return source if isinstance(source, Backbone) else Backbone(source)
    match = None if Path(source).is_dir() else re.fullmatch(r"(.+):([1-9]\d*)", str(source))
    config = BackboneConfig(layer_count=int(match[2]) if match else None)
    return Backbone(ModelRevision.resolve(match[1] if match else source), config)


def _encode_windows(
    encoder: Encoder, subwords: list[Subwords], windows: Ints, on_progress: OnProgress | None = None
) -> Tensor:
    device, dtype, first = encoder.inference_device, encoder.inference_dtype, windows[0, 2]
    runners = [backbone.get_runner(device, dtype) for backbone in encoder.backbones]
    jobs = []
    for index, (_, offsets, prefix, suffix) in enumerate(subwords):
        lengths = offsets[windows[:, 1]] - offsets[windows[:, 0]] + len(prefix + suffix)
        order = np.argsort(lengths, kind="stable")
        jobs += [
            (index, windows[order[s]]) for s in split_evenly(lengths[order], encoder.batch_size)
        ]

    @torch.no_grad()
    def encode_batch(job: tuple[int, Ints]) -> Tensor:
        index, rows = job
        try:
            batch = collate(rows, subwords[index], device, pad=device != CPU)
            return encoder.backbones[index](batch, runners[index]).clamp_(-6e4, 6e4).half()
        except torch.OutOfMemoryError:
            if len(rows) == 1:
                raise LeaqiError(
                    "The GPU is out of memory. Free it, or use --device cpu."
                ) from None
        return torch.cat([encode_batch((index, half)) for half in np.array_split(rows, 2)])

    shape = (windows[-1, 3] - first, encoder.width)
    features = torch.empty(shape, dtype=torch.half, device=encoder.device)
    columns = features.split([backbone.width for backbone in encoder.backbones], 1)
    # Integer sums do not depend on the number of threads, but floating-point sums may.
    results = map_across_processes(encode_batch, jobs, use_threads=dtype == torch.int8)
    for (index, rows), result in zip(jobs, results, strict=True):
        positions = to_tensor(get_output_positions(rows) - first, features.device)
        columns[index].index_copy_(0, positions, result.to(features.device))
        if on_progress:
            on_progress(len(result) // len(columns))
    return features

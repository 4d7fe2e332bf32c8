"""Distil a tagger into a checkpoint whose encoder is a few frozen layers under a word network."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from leaqi_torch.corpus import Corpus, Ints, ReadOptions, Source
from leaqi_torch.corpus.excerpts import concatenate_corpora
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.scores import evaluate
from leaqi_torch.export import distillation
from leaqi_torch.export.directory import create_export_directory, write_card
from leaqi_torch.export.distillation import substitute_words, swap_mentions
from leaqi_torch.export.privacy import check_no_local_model, filter_word_lists
from leaqi_torch.export.sharing import describe_usage
from leaqi_torch.modeling.backbone import Backbone
from leaqi_torch.modeling.batching import collate, get_output_positions, split_evenly, split_windows
from leaqi_torch.modeling.configuration import WordNetworkConfig
from leaqi_torch.modeling.crf import PackedSequences, run_forward_backward
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.feature_cache import FeatureCache
from leaqi_torch.modeling.model import LeaqiConfig, LeaqiModel
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import Projection, TokenFeatures, select_offsets
from leaqi_torch.tagger import Tagger
from leaqi_torch.training.loop import run_training_loop, seed_torch

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class FastConfig:
    """Chosen on dev data."""

    max_words: tuple[int, int] = (250_000, 1_000_000)
    """Read from the data, on a CPU and on a GPU."""
    augmented_words: int = 125_000
    """Less text is augmented to this size, with at most ``max_copy_count`` times as many words."""
    max_copy_count: int = 4
    temperature: float = 0.6
    training_words: int = 900_000
    """Read in all epochs together, of which there are 4 to 20."""
    learning_rate: float = 3e-3
    batch_words: int = 800
    window_words: int = 180
    isolated_rate: float = 0.3
    """The share of records whose sentences are read one by one."""
    swap_rate: float = 0.3
    dropout: float = 0.15
    word_dropout: float = 0.05


def export_fast(
    tagger: Tagger | str | Path,
    out: str | Path,
    *,
    data: Source,
    size: Literal["default", "smallest"] = "default",
    test: Source | None = None,
    student: Encoder | str | Path | None = None,
    epochs: int | None = None,
    seed: int = 0,
    read: ReadOptions | None = None,
    word_lists: bool = True,
    overwrite: bool = False,
) -> distillation.Distilled:
    """Distil the tagger into a checkpoint on a smaller encoder. ``data``'s labels are not used.

    The default size keeps the lowest third of the tagger's first backbone, or all of ``student``.
    The smallest keeps only the embeddings. ``test`` only reports.
    """
    distillation.check_epoch_count(epochs)
    if size not in ("default", "smallest"):
        raise LeaqiError(f"The size is default or smallest, not {size!r}.")
    with create_export_directory(Path(out), overwrite=overwrite) as directory:
        teacher, settings = distillation.Teacher(tagger, test, read), FastConfig()
        model, base = teacher.tagger.model, teacher.resolve_encoder(student)
        check_no_local_model(config := filter_word_lists(model, word_lists))
        limit = settings.max_words[model.encoder.inference_device.type != "cpu"]
        if (corpus := next(batches := teacher.read_batches(data, limit), None)) is None:
            raise LeaqiError(distillation.NOTHING_FOUND)
        if next(batches, None):
            logger.warning("Distilling on the first %s words of --data.", f"{len(corpus):,}")
        with seed_torch(seed, model.encoder.device):
            backbone = _create_backbone(base.backbones[0], size, is_whole=student is not None)
            fast, epochs = _train_student(model, backbone, config, corpus, epochs, seed, settings)
        fast.save_pretrained(directory)
        value = None if teacher.gold is None else evaluate(Tagger(fast), teacher.gold).score
        result = teacher.compare(len(corpus), epochs, value)
        write_card(directory, config, base, "leaqi-torch", f"{result} {describe_usage(config)}")
    return result


def _create_backbone(source: Backbone, size: str, *, is_whole: bool) -> Backbone:
    """The smallest is a BERT of no layers, with the embeddings along their principal axes."""
    from transformers import AutoModel, BertConfig, BertModel

    if size == "default":
        layer_count = source.layer_count if is_whole else source.depths[0]
        model = distillation.copy_layers(source, AutoModel, layer_count)
    else:
        table = source.transformer.get_input_embeddings().weight.detach().cpu()
        table = table - table.mean(0)
        table = table @ torch.linalg.eigh(table.T @ table).eigenvectors.flip(1)[:, :256]
        sizes = {"vocab_size": len(table), "hidden_size": table.shape[1], "num_hidden_layers": 0}
        model = BertModel(BertConfig(num_attention_heads=1, pad_token_id=None, **sizes))
        model.embeddings.word_embeddings.weight.data = table
        model.embeddings.position_embeddings.weight.data.zero_()
        model.embeddings.token_type_embeddings.weight.data.zero_()
    network = WordNetworkConfig(reads_ends=size == "smallest")
    config = replace(source.config, layer_count=None, network=network)
    return Backbone(source.source, config, transformer=model, tokenizer=source.tokenizer)


@torch.no_grad()
def _compute_targets(
    teacher: LeaqiModel, corpus: Corpus, temperature: float
) -> tuple[Tensor, Ints]:
    """Return the teacher's sharpened marginals, and the spans of the most probable tags."""
    features = FeatureCache().get_features(teacher.encoder, corpus, context=teacher.config.context)
    tokens, policy = (
        Tagger(teacher).words(corpus, teacher.projection.project(features)),
        teacher.policy,
    )
    sequences, tagset = PackedSequences(tokens.sequence_offsets), teacher.config.tagset
    targets = run_forward_backward(policy(tokens) / temperature, policy.transitions, sequences)
    spans = tagset.find_spans(targets.marginals.argmax(1).numpy(), tokens.sequence_offsets)
    return targets.marginals, spans if tagset.spans else spans[:0]


@torch.no_grad()
def _compute_inputs(encoder: Encoder, corpus: Corpus, context: bool) -> Tensor:
    """[word, feature]: what the word network reads."""
    [backbone], device = encoder.backbones, encoder.inference_device
    [subwords], windows = encoder.tokenize(corpus, context=context)
    runner, chunks = backbone.get_runner(device, encoder.inference_dtype), []
    for part in split_evenly(windows[:, 3] - windows[:, 2], encoder.batch_size // 2):
        batch = collate(windows[part], subwords, device, pad=device.type != "cpu")
        chunks.append(backbone.pool(runner(batch.tokens, backbone.depths), *batch[1:3]).half())
    return torch.cat(chunks).to(encoder.device)


def _train_student(
    teacher: LeaqiModel,
    backbone: Backbone,
    config: LeaqiConfig,
    corpus: Corpus,
    epoch_count: int | None,
    seed: int,
    settings: FastConfig,
) -> tuple[LeaqiModel, int]:
    random, options = np.random.default_rng(seed), {"precision": teacher.encoder.precision}
    encoder = Encoder(backbone, device=teacher.encoder.inference_device, **options)
    targets, spans = _compute_targets(teacher, corpus, settings.temperature)
    if config.tagset.spans and not len(spans):
        raise LeaqiError(distillation.NOTHING_FOUND)
    count = min(settings.augmented_words - len(corpus), settings.max_copy_count * len(corpus))
    first = teacher.encoder.backbones[0]
    if count > 0 and (copies := substitute_words(corpus, spans, first, count, random)):
        more_targets, more_spans = _compute_targets(teacher, copies, settings.temperature)
        more_spans[:, :2] += len(corpus)
        targets, spans = torch.cat([targets, more_targets]), np.concatenate([spans, more_spans])
        corpus = concatenate_corpora(corpus, copies)
    network, device = encoder.backbones[0].network, encoder.device
    inputs, hints = _compute_inputs(encoder, corpus, config.context), config.compute_hints(corpus)
    targets = targets.to(device)
    axes, offsets = torch.eye(encoder.width).to(device), corpus.sentence_offsets
    scales = replace(teacher.policy.config, word_variance=16.0**2)
    policy = Policy.create(
        TokenFeatures(axes, offsets, offsets, hints), config.tagset, None, scales
    )
    policy.transition_scores.copy_(teacher.policy.transition_scores.detach())
    nn.init.normal_(policy.weight, std=0.05).requires_grad_()

    def create_epoch() -> list[tuple[Ints, Ints, Ints]]:
        positions, bounds = swap_mentions(offsets, spans, settings.swap_rate, random)
        is_isolated = random.random(corpus.record_count) < settings.isolated_rate
        isolated = np.flatnonzero(is_isolated.repeat(np.diff(corpus.record_offsets)))
        records = np.union1d(corpus.record_offsets, isolated)
        text = replace(corpus, sentence_offsets=bounds, record_offsets=records)
        words = np.arange(bounds[-1] + 1)
        windows = split_windows(text, words, settings.window_words, context=config.context)
        windows = random.permutation(windows)
        windows = windows[np.argsort(windows[:, 3] - windows[:, 2], kind="stable")]
        sizes, batches = windows[:, 3] - windows[:, 2], []
        for part in split_evenly(sizes, settings.batch_words):
            read = get_output_positions(windows[part])
            batches.append((positions[read], select_offsets(bounds, read), sizes[part]))
        return [batches[index] for index in random.permutation(len(batches))]

    def compute_loss(batch: tuple[Ints, Ints, Ints]) -> Tensor:
        positions, bounds, word_counts = batch
        is_kept = torch.rand(len(positions), 1).to(device) >= settings.word_dropout
        outputs = network(inputs[positions].float() * is_kept, word_counts, settings.dropout)
        own_hints = None if hints is None else hints[positions]
        scores = policy(TokenFeatures(normalize(outputs.float()), bounds, bounds, own_hints))
        return cross_entropy(scores.float(), targets[positions])

    epoch_count = epoch_count or min(20, max(4, round(settings.training_words / len(corpus))))
    epochs, rate = [create_epoch() for _ in range(epoch_count)], settings.learning_rate
    run_training_loop(compute_loss, epochs, {network: rate, policy: rate}, title="Distilling")
    return LeaqiModel(config, encoder, Projection(0 * axes[0], axes), policy), epoch_count

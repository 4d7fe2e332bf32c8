"""Fine-tune a whole model: the encoder, through the two heads that are saved."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leaqi_torch.corpus import NO_TAG, Ints
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.batching import get_output_positions, split_evenly
from leaqi_torch.modeling.crf import PackedSequences, compute_soft_label_loss
from leaqi_torch.modeling.distributed import call_on_all_processes
from leaqi_torch.modeling.model import LeaqiModel, TokenizedCorpus
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.training.configuration import FinetuningConfig
from leaqi_torch.training.label_buffer import LabelBuffer
from leaqi_torch.training.loop import Optimizer, run_training_loop, seed_torch
from leaqi_torch.training.task import Task, split_batches


@dataclass(frozen=True, kw_only=True)
class Finetuning:
    """What a user can choose about fine-tuning. ``None`` suits the data and the device."""

    layers: int | None = None
    """How many top layers of each backbone to train; by default all."""
    epochs: int | None = None
    learning_rate: float | None = None
    """The encoder's, at the end of the warm-up."""
    batch_size: int | None = None
    """Sentences, on average."""
    refresh_at: tuple[int, ...] = (2000, 8000)
    """The numbers of queries at which the pool schedule fine-tunes and continues."""

    def __post_init__(self) -> None:
        for name in ("layers", "epochs", "learning_rate", "batch_size"):
            if (value := getattr(self, name)) is not None and not 0 < value < np.inf:
                raise LeaqiError(f"Fine-tuning needs {name} above 0, not {value}.")


def finetune(
    model: LeaqiModel,
    task: Task,
    labels: LabelBuffer,
    plan: Finetuning,
    seed: int = 0,
    **callbacks: Any,
) -> LeaqiModel:
    """Return a copy of ``model``, whose heads are fitted already, trained end to end.

    Unlabelled words take the model's own marginals as targets. A student that sees what
    its teacher saw only copies it, so some subwords are masked, and it must learn from the context
    too (Xie et al. 2020). ``callbacks`` are those of `run_training_loop`.
    """
    config, corpus, random = task.config.finetuning, task.corpus, np.random.default_rng(seed)
    text, targets = _tokenize(model, task, labels.certain_tags), None
    windows, on_cpu = text.windows, model.encoder.device.type == "cpu"
    sizes, read_rates = windows[:, 3] - windows[:, 2], np.ones(len(windows))
    inside = (labels.tags > 0) * 1.0
    if (labels.certain_tags == NO_TAG).any():
        batches = split_batches(np.arange(corpus.sentence_count))
        parts = (task.compute_marginals(model.policy, labels.tags, b) for b in batches)
        targets = torch.cat([part.half() for part in parts])
        inside = 1 - targets[:, 0].float().numpy()
        has_label = np.logical_or.reduceat(labels.tags != NO_TAG, windows[:, 2])
        has_span = np.logical_or.reduceat(inside > 0.1, windows[:, 2]) | (not task.tagset.spans)
        read_rates = np.where(has_span, 1, config.spanless_rate) * ~has_label
        limit = config.max_epoch_words[not on_cpu] - sizes @ has_label
        read_rates = read_rates * np.clip(limit / (sizes @ read_rates + 1), 0, 1) + has_label
    outside_rate, inside_rate = config.mask_rates[targets is not None]
    mask_rates = outside_rate + (inside_rate - outside_rate) * inside * task.tagset.spans

    epoch_words = sizes @ read_rates
    epoch_count = plan.epochs or round(
        np.clip(config.target_words / epoch_words, *config.epoch_range)
    )
    batch_words = np.clip(
        epoch_count * epoch_words / config.min_step_count, *config.batch_words[not on_cpu]
    )
    if plan.batch_size:
        batch_words = plan.batch_size * len(corpus) / corpus.sentence_count
    epochs = []
    for _ in range(epoch_count):
        rows = random.permutation(np.flatnonzero(random.random(len(windows)) < read_rates))
        epochs.append(
            [windows[np.sort(rows[s])] for s in split_evenly(sizes[rows], int(batch_words))]
        )
    rate = (
        plan.learning_rate or config.learning_rate * (batch_words / config.reference_words) ** 0.5
    )
    arguments = text, targets, mask_rates, epochs, plan.layers, rate, config, seed
    return call_on_all_processes(_train, deepcopy(model), None, *arguments, **callbacks)


class OnlineFinetuner:
    """Trains a copy of the encoder a step per round, and keeps the round's vectors up to date."""

    def __init__(self, model: LeaqiModel, task: Task, plan: Finetuning) -> None:
        self.model, self._text = deepcopy(model), _tokenize(model, task, None)
        self.words = replace(task.words, vectors=task.words.vectors.clone())
        _unfreeze(self.model, plan.layers)
        rate = plan.learning_rate or task.config.finetuning.online_learning_rate
        self._optimizer = Optimizer({self.model.encoder: rate})

    @torch.no_grad()
    def encode(self, positions: Ints) -> None:
        windows, model = self._find_windows(positions), self.model.eval()
        with self._optimizer.autocast():
            features = model.encoder(self._text.collate(windows, model.encoder.device).subwords)
        self.words.vectors[get_output_positions(windows)] = model.projection.project(features)

    def step(self, policy: Policy, tags: Ints, positions: Ints) -> None:
        """Train through ``policy`` on the known ``tags`` of the windows that hold ``positions``."""
        text, model = self._text._replace(labels=tags), self.model.replace(policy=policy).train()
        batch = text.collate(self._find_windows(positions), model.encoder.device)
        self._optimizer.step(lambda: model(batch, difference_weight=0).loss)

    def _find_windows(self, positions: Ints) -> Ints:
        windows = self._text.windows
        return windows[np.unique(windows[:, 3].searchsorted(positions, side="right"))]


def _tokenize(model: LeaqiModel, task: Task, tags: Ints | None) -> TokenizedCorpus:
    subwords, windows = model.encoder.tokenize(task.corpus, context=model.config.context)
    offsets = task.words.sentence_offsets, task.words.sequence_offsets
    heuristic = task.heuristic if (task.heuristic != NO_TAG).any() else None
    return TokenizedCorpus(subwords, windows, *offsets, task.words.hints, tags, heuristic)


def _unfreeze(model: LeaqiModel, layer_count: int | None) -> None:
    """The word embeddings stay frozen. So does all below the top ``layer_count`` layers."""
    for backbone in model.encoder.backbones:
        transformer, depth = backbone.transformer, backbone.layer_count
        lists = (
            m for m in transformer.modules() if isinstance(m, nn.ModuleList) and len(m) >= depth
        )
        layers = next(lists, None)  # ALBERT has no such list
        is_partial = layers is not None and (layer_count or depth) < depth
        transformer.requires_grad_(not is_partial)
        if layers is not None and layer_count and is_partial:
            layers[depth - layer_count : depth].requires_grad_()
        transformer.get_input_embeddings().requires_grad_(False)


def _train(
    model: LeaqiModel,
    text: TokenizedCorpus,
    targets: Tensor | None,
    mask_rates: np.ndarray,
    epochs: list[list[Ints]],
    layer_count: int | None,
    learning_rate: float,
    config: FinetuningConfig,
    seed: int,
    **callbacks: Any,
) -> LeaqiModel:
    device, policy, backbones = model.encoder.device, model.policy, model.encoder.backbones
    _unfreeze(model.requires_grad_(), layer_count)

    def compute_loss(windows: Ints) -> Tensor:
        batch, positions = text.collate(windows, device), get_output_positions(windows)
        for backbone, subwords, part in zip(backbones, text.subwords, batch.subwords, strict=True):
            if (mask_id := backbone.tokenizer.mask_token_id) is not None:
                counts = subwords.offsets[positions + 1] - subwords.offsets[positions]
                rates = torch.from_numpy(mask_rates[positions].repeat(counts))
                is_masked, ids = torch.bernoulli(rates).bool().to(device), part.tokens.input_ids
                ids[part.subword_indices] = ids[part.subword_indices].masked_fill(
                    is_masked, mask_id
                )
        scores, _, loss = model(batch, config.difference_weight)
        if targets is None:
            return loss
        sequences, soft = PackedSequences(batch.sequence_offsets), targets[positions].float()
        soft_loss = compute_soft_label_loss(scores.cpu(), policy.transitions, sequences, soft)
        return soft_loss + config.answer_weight * float(np.mean(batch.labels != NO_TAG)) * loss

    head_rate = config.head_learning_rate
    rates = {
        model.encoder: learning_rate,
        policy: head_rate,
        model.difference_classifier: head_rate,
    }
    with seed_torch(seed, device):
        model.train()
        run_training_loop(compute_loss, epochs, rates, title="Fine-tuning", **callbacks)
    return model.eval().requires_grad_()

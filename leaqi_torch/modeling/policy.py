"""The policy: the head that scores each tag of a word, given the tag before it."""

from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from leaqi_torch.corpus import Ints, TagSet
from leaqi_torch.modeling.batching import to_tensor
from leaqi_torch.modeling.configuration import PolicyConfig
from leaqi_torch.modeling.crf import PackedSequences, compute_partial_label_loss
from leaqi_torch.modeling.quantization import multiply_transposed
from leaqi_torch.modeling.token_features import TokenFeatures

_CONTINUATION_SCORE, _ADJACENT_SPAN_SCORE = 1.0, -2.0  # the transitions before any answer
_CHUNK_SIZE = 2**21  # activations


class States(NamedTuple):
    inputs: Tensor  # [word, input]
    prior: Tensor  # [word, tag]: the scores before any answer


class Policy(nn.Module):
    """A linear layer and a hidden layer of random Fourier features, under a linear-chain CRF.

    The hidden layer is fixed and independent of the data, so it reveals no training word.
    Checkpoints of formats 1 and 2 have radial basis functions around ``centers`` instead. The
    *guide* is a linear layer fitted to the heuristic's tags or to zero-shot labels: the policy
    starts from its scores, and reads them.
    """

    allowed: Tensor  # [previous tag or start, tag]
    frequencies: Tensor | None  # [hidden unit / 2, dimension]
    centers: Tensor | None  # [hidden unit, input]
    tag_map: Tensor | None  # [tag as trained, tag]: 1 where labels were merged or dropped since

    def __init__(
        self,
        config: PolicyConfig,
        *,
        guide: Tensor,  # [tag, context feature]; it may have no rows
        weight: Tensor,  # [tag, input]
        hidden_weight: Tensor,  # [tag, hidden unit]
        transition_scores: Tensor,  # [previous tag or start, tag]
        **buffers: Tensor,
    ) -> None:
        super().__init__()
        self.config, self.guide, self.weight = config, nn.Parameter(guide), nn.Parameter(weight)
        self.hidden_weight = nn.Parameter(hidden_weight)
        self.transition_scores = nn.Parameter(transition_scores)
        for name in ("allowed", "frequencies", "centers", "tag_map"):
            self.register_buffer(name, buffers.get(name))

    @classmethod
    def create(
        cls,
        tokens: TokenFeatures,
        tagset: TagSet,
        guide: Tensor | None = None,
        config: PolicyConfig | None = None,
    ) -> Self:
        """Return an untrained policy without a hidden layer."""
        config, tag_count = config or PolicyConfig(), len(tagset)
        context = gather_context(config, tokens, np.zeros(0, dtype=np.int64))
        block_count = 2 * (guide is not None) + 3 * (tokens.hints is not None)
        transition_scores = context.new_zeros(tag_count + 1, tag_count)
        if tagset.spans:
            transition_scores[:, tagset.inside_ids] += _CONTINUATION_SCORE
            transition_scores[1:-1, tagset.begin_ids] += _ADJACENT_SPAN_SCORE
        return cls(
            config,
            guide=context if guide is None else guide,
            weight=context.new_zeros(tag_count, context.shape[1] + block_count * tag_count),
            hidden_weight=context.new_zeros(tag_count, 0),
            transition_scores=transition_scores,
            allowed=torch.from_numpy(tagset.transitions).to(context.device),
        ).requires_grad_(False)

    def replace(self, config: PolicyConfig | None = None, **tensors: Tensor) -> Self:
        """Return a policy with these tensors, which shares the others with this one."""
        policy = type(self)(config or self.config, **self.state_dict() | tensors)
        return policy.requires_grad_(self.weight.requires_grad)

    def with_hidden_layer(self, size: int) -> Self:
        """Return a policy with ``size`` random Fourier features, whose weights are zero."""
        frequencies = _draw_frequencies(size // 2, self.dimension).to(self.weight)
        policy = self.replace(
            frequencies=frequencies * self.config.kernel_sharpness**0.5,
            hidden_weight=self.weight.new_zeros(len(self.weight), 2 * len(frequencies)),
        )
        policy.centers = None
        return policy

    def extra_repr(self) -> str:
        (tag_count, input_size), hidden_size = self.weight.shape, self.hidden_weight.shape[1]
        return f"{input_size=}, {hidden_size=}, {tag_count=}"

    @property
    def dimension(self) -> int:
        """Of a word's vector. `compute_context` adds two quarters of that, and three features."""
        size = self.guide.shape[1] - 3
        return next(d for d in range(2 * size // 3, size + 1) if d + 2 * (d // 4) == size)

    @property
    def transitions(self) -> Tensor:
        """[previous tag or start, tag]: ``transition_scores``, and ``-inf`` where forbidden."""
        return self.transition_scores.masked_fill(~self.allowed, -torch.inf)

    def forward(self, tokens: TokenFeatures, positions: Ints | None = None) -> Tensor:
        """[word, tag]. Add ``transitions[previous tag]`` for the logits of a state."""
        positions = np.arange(len(tokens)) if positions is None else positions
        size = _CHUNK_SIZE // max(self.hidden_weight.shape[1], 3 * self.weight.shape[1], 512)
        size *= 1 if self.weight.is_cpu else 128
        chunks = np.split(positions, range(size, len(positions), size))
        return torch.cat([self.compute_scores(self.gather_states(tokens, c)) for c in chunks])

    def loss(self, tokens: TokenFeatures, tags: Ints) -> Tensor:
        """The CRF's loss per labelled word. ``NO_TAG`` marks the other words."""
        sequences = PackedSequences(tokens.sequence_offsets)
        return compute_partial_label_loss(self(tokens), self.transitions, sequences, tags)

    def gather_states(self, tokens: TokenFeatures, positions: Ints) -> States:
        hints = None
        if tokens.hints is not None:
            indices, exists = tokens.find_neighbours(positions)
            hints = to_tensor((tokens.hints[indices] + 1) * exists, self.weight.device)
        return self.compute_states(gather_context(self.config, tokens, positions), hints)

    def compute_states(self, context: Tensor, hints: Tensor | None) -> States:
        """``hints`` is [3, word], for each word and its neighbours: a tag id plus one, or 0."""
        config = self.config
        parts, prior = [context], context.new_zeros(context.shape[0], len(self.weight))
        if len(self.guide):
            log_p = (context @ self.guide.T).log_softmax(1).clamp_min(config.min_guide_logit)
            logits = log_p - log_p.mean(1, keepdim=True)
            parts += [
                config.guide_probability_scale * log_p.exp(),
                config.guide_logit_scale * logits,
            ]
            prior = prior + config.guide_weight * logits
        if hints is not None:
            seen = one_hot(hints, self.allowed.shape[1] + 1)[..., 1:].float()
            own, *sides = seen if self.tag_map is None else seen @ select_first_tags(self.tag_map)
            parts += [config.hint_scale * own, *(config.neighbour_hint_scale * s for s in sides)]
            weighted = config.outside_hint_weight * own[:, :1], config.hint_weight * own[:, 1:]
            prior = prior + torch.cat(weighted, 1)
        return States(torch.cat(parts, 1) if len(parts) > 1 else context, prior)

    def compute_hidden(self, inputs: Tensor) -> Tensor:
        """[word, hidden unit]"""
        config, size = self.config, self.dimension
        words = inputs[:, :size] / config.word_variance**0.5
        if self.frequencies is not None:
            phases = multiply_transposed(words, self.frequencies)
            return torch.cat([phases.cos(), phases.sin()], 1) / len(self.frequencies) ** 0.5
        if self.centers is None:
            return inputs[:, :0]
        cosines = multiply_transposed(words, self.centers[:, :size] / config.word_variance**0.5)
        sides = slice(size, size + 2 * (size // 4))
        context = multiply_transposed(inputs[:, sides], self.centers[:, sides])
        context = 1 + context * (config.context_kernel_weight / config.neighbour_variance)
        return (config.kernel_sharpness * (cosines - 1)).exp() * context

    def compute_scores(self, states: States) -> Tensor:
        scores = states.prior + states.inputs @ self.weight.T
        if self.hidden_weight.numel():
            scores = scores + self.compute_hidden(states.inputs) @ self.hidden_weight.T
        if self.tag_map is None:
            return scores
        return (scores.softmax(1) @ self.tag_map).clamp_min(1e-30).log()

    def merge_tags(self, tag_map: Tensor) -> Self:
        """Return a policy whose tags have the summed probabilities of those that map to them."""
        kept = select_first_tags(tag_map).argmax(1)
        rows = torch.cat([kept, kept.new_full((1,), len(tag_map))])
        return self.replace(
            transition_scores=self.transition_scores.detach()[rows][:, kept],
            allowed=self.allowed[rows][:, kept],
            tag_map=tag_map if self.tag_map is None else self.tag_map @ tag_map,
        )


def select_first_tags(tag_map: Tensor) -> Tensor:
    """[tag, tag as trained]: 1 for the first of the tags that were merged into each."""
    return (tag_map * (tag_map.cumsum(0) == 1)).T


def gather_context(config: PolicyConfig, tokens: TokenFeatures, positions: Ints) -> Tensor:
    """Return `compute_context` of these words."""
    indices, exists = (
        to_tensor(a, tokens.vectors.device) for a in tokens.find_neighbours(positions)
    )
    return compute_context(config, nn.functional.embedding(indices, tokens.vectors), exists)


def compute_context(config: PolicyConfig, vectors: Tensor, exists: Tensor) -> Tensor:
    """[word, feature]: its vector, its neighbours' first quarters, its cosines with them, a bias.

    ``vectors`` and ``exists`` are laid out as in `TokenFeatures.find_neighbours`.
    """
    own, sides, exists = vectors[0].float(), vectors[1:].float(), exists[1:, :, None]
    scale = config.neighbour_variance**0.5 * exists
    neighbours = normalize(sides[..., : own.shape[1] // 4], dim=2) * scale
    cosines = ((sides * own).sum(2, keepdim=True) - config.mean_similarity) * exists
    bias = own.new_full((own.shape[0], 1), config.bias_scale)
    parts = own * config.word_variance**0.5, *neighbours, *cosines * config.similarity_scale, bias
    return torch.cat(parts, 1)


@lru_cache(4)
def _draw_frequencies(count: int, dimension: int) -> Tensor:
    """Orthogonal blocks estimate the kernel better than independent rows (Yu et al. 2016)."""
    shape = (-(-count // dimension), dimension, dimension)
    blocks = torch.linalg.qr(torch.randn(shape, generator=torch.Generator().manual_seed(0))).Q
    return blocks.flatten(0, 1)[:count] * dimension**0.5

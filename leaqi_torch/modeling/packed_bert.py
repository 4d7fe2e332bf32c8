"""The forward pass of BERT, RoBERTa and MPNet on packed sequences.

It reads the weights of a transformers model, or its safetensors file, which saves the seconds that
importing that library's models takes. No linear layer sees padding, and the query, key and value
are one product. Other architectures run through transformers itself.
"""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from leaqi_torch.modeling.batching import AttentionGroup, PackedTokens
from leaqi_torch.modeling.quantization import SharedLinear

Weights = Mapping[str, Tensor]
_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert", "mpnet")
_BERT_NAMES = ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
_MPNET_NAMES = ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new shape, and nearly every batch has a new one."""


def is_supported(config: Mapping[str, Any]) -> bool:
    return (
        config.get("model_type") in _MODEL_TYPES
        and config.get("hidden_act") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
    )


class PackedBert(nn.Module):
    """It shares ``weights`` and registers no parameter. A missing weight raises ``KeyError``."""

    def __init__(self, config: Mapping[str, Any], weights: Weights, layer_count: int) -> None:
        super().__init__()
        kind = config["model_type"]
        self.first_position = {"bert": 0, "mpnet": 2}.get(kind, (config["pad_token_id"] or 0) + 1)
        tables = ["word", "position", *["token_type"] * (kind != "mpnet")]
        self.tables = [weights[f"embeddings.{name}_embeddings.weight"] for name in tables]
        self.relative_bias = (
            [weights["encoder.relative_attention_bias.weight"]] if kind == "mpnet" else []
        )
        self.norm = _LayerNorm(config, weights, "embeddings.LayerNorm")
        self.dropout = nn.Dropout(config["hidden_dropout_prob"])
        self.layers = nn.ModuleList(
            _Layer(config, weights, f"encoder.layer.{index}") for index in range(layer_count)
        )

    def forward(self, tokens: PackedTokens, depths: list[int]) -> list[Tensor]:
        """[token, hidden] after each of these numbers of layers."""
        words, positions, *token_types = self.tables
        states = functional.embedding(tokens.input_ids, words)
        states = states + functional.embedding(tokens.position_ids + self.first_position, positions)
        states = self.dropout(self.norm(sum((table[0] for table in token_types), states)))
        biases, outputs = list(map(self._compute_bias, tokens.groups)), {0: states}
        with sdpa_kernel(_ATTENTION_BACKENDS) if states.is_cuda else nullcontext():
            for depth, layer in enumerate(self.layers, 1):
                states = layer(states, tokens.groups, biases)
                if depth in depths:
                    outputs[depth] = states
        return [outputs[depth] for depth in depths]

    def _compute_bias(self, group: AttentionGroup) -> Tensor | None:
        """The attention mask, with MPNet's bias for each of 32 buckets of relative distance."""
        mask = None if group.mask is None else group.mask[:, None, None]
        if not self.relative_bias:
            return mask
        steps = torch.arange(group.shape[1], device=self.relative_bias[0].device)
        distance = (steps - steps[:, None]).abs()
        logarithmic = 8 + ((distance.clamp_min(8) / 8).log() / math.log(16) * 8).long()
        buckets = torch.where(distance < 8, distance, logarithmic.clamp_max(15))
        buckets = buckets + 16 * (steps > steps[:, None])
        bias = self.relative_bias[0].detach().T[:, buckets][None].contiguous()
        return bias if mask is None else bias.masked_fill(~mask, -torch.inf)


class _LayerNorm(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights, name: str) -> None:
        super().__init__()
        self.arguments = (
            weights[f"{name}.weight"],
            weights[f"{name}.bias"],
            config["layer_norm_eps"],
        )

    def forward(self, states: Tensor) -> Tensor:
        return functional.layer_norm(states, states.shape[1:], *self.arguments)


class _Layer(nn.Module):
    def __init__(self, config: Mapping[str, Any], weights: Weights, prefix: str) -> None:
        super().__init__()

        def share_linear(*names: str) -> SharedLinear:
            parts = ([weights[f"{name}.{part}"] for name in names] for part in ("weight", "bias"))
            return SharedLinear(*parts)

        names = _MPNET_NAMES if config["model_type"] == "mpnet" else _BERT_NAMES
        *projections, output, norm = (f"{prefix}.attention.{name}" for name in names)
        self.head_count = config["num_attention_heads"]
        self.query_key_value, self.attention_output = (
            share_linear(*projections),
            share_linear(output),
        )
        self.attention_norm = _LayerNorm(config, weights, norm)
        self.intermediate = share_linear(f"{prefix}.intermediate.dense")
        self.output = share_linear(f"{prefix}.output.dense")
        self.output_norm = _LayerNorm(config, weights, f"{prefix}.output.LayerNorm")
        self.dropout = nn.Dropout(config["hidden_dropout_prob"])

    def forward(
        self, states: Tensor, groups: list[AttentionGroup], biases: list[Tensor | None]
    ) -> Tensor:
        projected, parts = self.query_key_value(states).unflatten(1, (3, self.head_count, -1)), []
        for group, bias in zip(groups, biases, strict=True):
            query, key, value = group.pad(projected).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(query, key, value, bias)
            parts.append(group.pack(attended.transpose(1, 2)).flatten(1))
        attended = self.attention_output(torch.cat(parts) if len(parts) > 1 else parts[0])
        states = self.attention_norm(states + self.dropout(attended))
        hidden = functional.gelu(self.intermediate(states))
        return self.output_norm(states + self.dropout(self.output(hidden)))

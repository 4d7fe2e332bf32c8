"""The top of a fast export's backbone: convolutions around one attention layer, over words."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from leaqi_torch.corpus import Ints
from leaqi_torch.modeling.batching import AttentionGroup, pack_tokens
from leaqi_torch.modeling.configuration import WordNetworkConfig


class WordNetwork(nn.Module):
    """Words come packed, so that only the attention spends time on padding."""

    def __init__(self, input_size: int, config: WordNetworkConfig) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, config.hidden_size)
        self.blocks = nn.ModuleList([
            *(_Convolution(config.hidden_size) for _ in range(config.lower_layer_count)),
            _Attention(config.hidden_size, config.head_count),
            *(_Convolution(config.hidden_size) for _ in range(config.upper_layer_count)),
        ])  # fmt: skip
        self.norm = nn.LayerNorm(config.hidden_size)
        self.output = nn.Linear(config.hidden_size, config.output_size)

    def forward(self, words: Tensor, word_counts: Ints, dropout: float = 0.0) -> Tensor:
        """[word, input] to [word, output], for consecutive windows of ``word_counts`` words."""
        _, positions, [group] = pack_tokens(np.zeros(0, int), word_counts, words.device, pad=True)
        return self.transform(words, positions, group, dropout)

    def transform(
        self, words: Tensor, positions: Tensor, group: AttentionGroup, dropout: float = 0.0
    ) -> Tensor:
        states = self.input(_apply_dropout(words, dropout))
        for block in self.blocks:
            states = states + _apply_dropout(block(states, positions, group), dropout)
        return self.output(self.norm(states))


def _apply_dropout(rows: Tensor, rate: float) -> Tensor:
    """On a CPU, PyTorch's own dropout takes half as long again."""
    return rows * torch.rand_like(rows).gt_(rate).div_(1 - rate) if rate else rows


class _Convolution(nn.Module):
    """Reads each word with its two neighbours."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(size)
        self.input, self.output = nn.Linear(3 * size, size), nn.Linear(size, size)

    def forward(self, states: Tensor, positions: Tensor, _: AttentionGroup) -> Tensor:
        states, has_left = self.norm(states), positions[:, None] > 0
        left, right = states.roll(1, 0) * has_left, (states * has_left).roll(-1, 0)
        return self.output(self.input(torch.cat([left, states, right], 1)).relu())


class _Attention(nn.Module):
    """Queries equal keys, so from the start a word attends to its other mentions."""

    def __init__(self, size: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.norm = head_count, nn.LayerNorm(size)
        self.input, self.output = nn.Linear(size, 2 * size), nn.Linear(size, size)

    def forward(self, states: Tensor, _: Tensor, group: AttentionGroup) -> Tensor:
        projected = self.input(self.norm(states)).unflatten(1, (2, self.head_count, -1))
        keys, values = group.pad(projected).permute(2, 0, 3, 1, 4)
        mask = None if group.mask is None else group.mask[:, None, None]
        attended = scaled_dot_product_attention(keys, keys, values, mask)
        return self.output(group.pack(attended.transpose(1, 2)).flatten(1))

"""A corpus as the heads see it: a unit vector per word, with no text and no gold tags."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from leaqi_torch.corpus import Ints
from leaqi_torch.modeling.quantization import multiply_transposed

_CHUNK_SIZE = 2048  # words


@dataclass(frozen=True)
class TokenFeatures:
    vectors: Tensor  # [word, dimension]
    sentence_offsets: Ints
    sequence_offsets: Ints
    """The word offsets that no span crosses."""
    hints: Ints | None = None  # [word]: the tag ids of the heuristics that prediction runs

    def __len__(self) -> int:
        return len(self.vectors)

    def find_neighbours(self, positions: Ints) -> tuple[Ints, np.ndarray]:
        """[3, word]: each word, the one before and the one after; and whether those exist."""
        sentences = np.searchsorted(self.sentence_offsets, positions, side="right")
        start, stop = self.sentence_offsets[sentences - 1], self.sentence_offsets[sentences]
        indices = np.stack([positions, positions - 1, positions + 1])
        clipped = indices.clip(start, stop - 1)
        return clipped, clipped == indices


def select_offsets(offsets: Ints, positions: Ints) -> Ints:
    """Return the bounds of the runs of consecutive ``positions`` that cross none of ``offsets``."""
    is_first = offsets[offsets.searchsorted(positions)] == positions
    is_first |= np.diff(positions, prepend=-2) != 1
    return np.append(np.flatnonzero(is_first), len(positions))


class Projection(nn.Module):
    """Reduces the encoder's features to unit vectors along a corpus's principal axes."""

    mean: Tensor  # [width]
    axes: Tensor  # [dimension, width], in order of variance

    def __init__(self, mean: Tensor, axes: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("axes", axes)

    @classmethod
    def fit(cls, sample: Tensor, size: int, variance_exponent: float) -> Self:
        """Standardize, then find the axes by subspace iteration. No labels are involved."""
        mean, scale = sample.mean(0), sample.std(0, correction=0)
        scale = scale.clamp_min(scale.mean() / 100 + 1e-6)  # some dimensions are constant
        rows = (sample - mean) / scale
        columns, generator = rows.T.contiguous(), torch.Generator().manual_seed(0)
        basis = torch.randn(min(size + 128, len(mean)), len(mean), generator=generator).to(mean)
        for _ in range(2):
            basis = multiply_transposed(multiply_transposed(basis, rows), columns)
            basis = torch.linalg.qr(basis.T).Q.T
        scores = multiply_transposed(basis, rows)
        variances, rotation = torch.linalg.eigh(scores @ scores.T / len(rows))
        weights = variances.clamp_min(1e-3) ** variance_exponent  # minor axes are mostly noise
        return cls(mean, ((rotation * weights).T @ basis / scale).flip(0)[:size].contiguous())

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(multiply_transposed(features - self.mean, self.axes))

    @torch.no_grad()
    def project(self, features: Tensor) -> Tensor:
        """[word, dimension] in float16, in chunks, from features on any device."""
        chunks = features.split(_CHUNK_SIZE if self.mean.is_cpu else 16 * _CHUNK_SIZE)
        return torch.cat([self(chunk.to(self.mean.device)).half() for chunk in chunks])

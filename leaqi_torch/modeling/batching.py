"""Split a corpus into windows, and pack windows into batches that hold no padding."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.corpus import Corpus, Ints
from leaqi_torch.corpus.corpus import compute_offsets, concatenate_ranges
from leaqi_torch.modeling.tokenization import Subwords
from leaqi_torch.modeling.windows import iterate_windows


class AttentionGroup(NamedTuple):
    """Consecutive sequences of a packed batch that share one rectangular attention call."""

    tokens: slice
    shape: tuple[int, int]
    """The number of sequences, and the length of the longest."""
    mask: Tensor | None = None  # [sequence, length]; None if the lengths are equal
    padded_indices: Tensor | None = None  # [sequence * length]: the token in each cell
    packed_indices: Tensor | None = None  # [token]: its cell

    def pad(self, packed: Tensor) -> Tensor:
        """[all tokens, ...] to [sequence, length, ...]. Padding repeats the last token."""
        rows, indices = packed[self.tokens], self.padded_indices
        return (rows if indices is None else rows.index_select(0, indices)).unflatten(0, self.shape)

    def pack(self, padded: Tensor) -> Tensor:
        rows, indices = padded.flatten(0, 1), self.packed_indices
        return rows if indices is None else rows.index_select(0, indices)


class PackedTokens(NamedTuple):
    """Sequences of token ids, concatenated."""

    input_ids: Tensor  # [token]
    position_ids: Tensor  # [token]: from 0 in each sequence
    groups: list[AttentionGroup]


class SubwordBatch(NamedTuple):
    """The input of one backbone."""

    tokens: PackedTokens
    subword_indices: Tensor  # the tokens of the output words
    word_offsets: Tensor  # [word + 1]: each word's range in ``subword_indices``
    word_counts: Ints  # [window]


def to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def split_windows(corpus: Corpus, subword_offsets: Ints, capacity: int, *, context: bool) -> Ints:
    """[window, 4], as `iterate_windows` yields. With ``context``, a record's sentences share."""
    sentences = corpus.sentence_offsets
    groups = np.unique(corpus.record_offsets) if context else np.arange(len(sentences))
    starts, stops = sentences[groups[:-1]], sentences[groups[1:]]
    fits = subword_offsets[stops] - subword_offsets[starts] <= capacity
    windows = [np.stack([starts, stops, starts, stops], 1)[fits]]
    offsets = [] if fits.all() else subword_offsets.tolist()
    for first, last in zip(groups[:-1][~fits], groups[1:][~fits], strict=True):
        bounds = sentences[first : last + 1].tolist()
        windows.append(np.array(list(iterate_windows(offsets, bounds, capacity))))
    combined = np.concatenate(windows)
    return combined[combined[:, 2].argsort()]


def split_evenly(sizes: Ints, batch_size: int) -> list[slice]:
    """Return ranges of consecutive items whose ``sizes`` sum to at most about ``batch_size``."""
    offsets = compute_offsets(sizes)
    marks = np.linspace(0, offsets[-1], 1 - (-offsets[-1] // batch_size))[:-1]
    bounds = np.unique([*offsets.searchsorted(marks), len(sizes)]).tolist()
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def pack_tokens(ids: Ints, lengths: Ints, device: torch.device, *, pad: bool) -> PackedTokens:
    """Without ``pad``, only neighbouring sequences of equal length share a group, so that no
    sequence changes another's result even by a rounding error."""
    offsets = compute_offsets(lengths)
    positions, groups = concatenate_ranges(np.zeros_like(lengths), lengths), []
    breaks = [] if pad else (np.flatnonzero(np.diff(lengths)) + 1).tolist()
    for first, stop in pairwise([0, *breaks, len(lengths)]):
        tokens, length = slice(int(offsets[first]), int(offsets[stop])), lengths[first:stop].max()
        padding = []
        if not (mask := np.arange(length) < lengths[first:stop, None]).all():
            padding = [
                to_tensor(a, device) for a in (mask, mask.cumsum() - 1, np.flatnonzero(mask))
            ]
        groups.append(AttentionGroup(tokens, (stop - first, int(length)), *padding))
    return PackedTokens(to_tensor(ids, device), to_tensor(positions, device), groups)


def collate(windows: Ints, subwords: Subwords, device: torch.device, *, pad: bool) -> SubwordBatch:
    offsets, prefix, suffix = subwords.offsets, subwords.prefix, subwords.suffix
    read_start, read_stop, output_start, output_stop = offsets[windows].T
    lengths = read_stop - read_start + len(prefix) + len(suffix)
    starts, ids = compute_offsets(lengths)[:-1], np.empty(lengths.sum(), dtype=np.int64)
    shifts = starts + len(prefix) - read_start
    content = subwords.ids[concatenate_ranges(read_start, read_stop)]
    ids[starts[:, None] + np.arange(len(prefix))] = prefix
    ids[concatenate_ranges(shifts + read_start, shifts + read_stop)] = content
    ids[(shifts + read_stop)[:, None] + np.arange(len(suffix))] = suffix
    positions = get_output_positions(windows)
    return SubwordBatch(
        pack_tokens(ids, lengths, device, pad=pad),
        to_tensor(concatenate_ranges(shifts + output_start, shifts + output_stop), device),
        to_tensor(compute_offsets(offsets[positions + 1] - offsets[positions]), device),
        windows[:, 3] - windows[:, 2],
    )


def get_output_positions(windows: Ints) -> Ints:
    return concatenate_ranges(windows[:, 2], windows[:, 3])

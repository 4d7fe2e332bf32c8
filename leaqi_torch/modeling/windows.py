"""Split a text into windows that fit a transformer.

Every ONNX export carries a copy of this module, so it imports only the standard library.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence


def iterate_windows(
    subword_offsets: Sequence[int], sentence_offsets: Sequence[int], capacity: int
) -> Iterator[tuple[int, int, int, int]]:
    """Yield the range of words that each window reads, then the range that it gives results for.

    Word ``w`` starts at ``subword_offsets[w]``. The sentences may share windows of ``capacity``
    subwords. A longer sentence gets several, which overlap so that every word has context.
    """
    starts = [subword_offsets[offset] for offset in sentence_offsets]
    first, margin = 0, capacity // 8
    while first < len(starts) - 1:
        last = len(starts) - 1
        if (remaining := starts[last] - starts[first]) > capacity:
            even_size = int(min(capacity, 1.15 * remaining / -(-remaining // capacity)))
            last = max(first + 1, bisect_right(starts, starts[first] + even_size) - 1)
        lower = cursor = sentence_offsets[first]
        upper = sentence_offsets[last]
        while cursor < upper:
            left = max(lower, bisect_left(subword_offsets, subword_offsets[cursor] - margin))
            right = min(upper, bisect_right(subword_offsets, subword_offsets[left] + capacity) - 1)
            stop = bisect_left(subword_offsets, subword_offsets[right] - margin)
            stop = upper if right == upper else stop
            yield left, right, cursor, stop
            cursor = stop
        first = last

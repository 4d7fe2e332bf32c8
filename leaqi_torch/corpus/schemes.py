"""Tag schemes: telling span tags from plain ones, and converting any scheme to BIO."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from leaqi_torch.corpus.corpus import Ints, Tags

O_VARIANTS = ("0", "o")
_OUTSIDE = ("O", "B-O", "I-O")
_PREFIXED = re.compile(r"(?P<part>[BIESLUMbi])[-_](?P<label>.+)")
_SUFFIXED = re.compile(r"(?P<label>.+)[-_](?P<part>[BI])")


def parse_tag(tag: str) -> tuple[str, str]:
    """Return ``("B", "PER")`` for ``B-PER``, and ``("", "NN")`` for a tag without a part."""
    if tag in _OUTSIDE:
        return "O", ""
    if tag in ("B", "I", "E", "S", "L", "U", "M"):
        return tag.replace("M", "I"), "ENTITY"
    match = _PREFIXED.fullmatch(tag) or _SUFFIXED.fullmatch(tag)
    return (match["part"].upper().replace("M", "I"), match["label"]) if match else ("", tag)


def extract_labels(tags: Iterable[str]) -> set[str]:
    return {parse_tag(tag)[1] for tag in tags} - {""}


def is_prefixed(tag: str) -> bool:
    """Stricter than `parse_tag`, because prose has ``E-mail`` and ``B-52``."""
    part, label = parse_tag(tag)
    is_named = len(tag) > 2 and tag[0] == part and label[0].isalpha()
    return is_named and (part in "BI" or label[0].isupper())


def are_token_labels(labels: Collection[str]) -> bool:
    """Whether the labels of a source's spans are really tags, unlike a single ``B-cell``."""
    is_clear = any(tag.startswith("I-") or (tag[:2] == "B-" and tag.isupper()) for tag in labels)
    return is_clear and all(tag == "O" or is_prefixed(tag) for tag in labels)


def are_span_tags(counts: Mapping[str, int]) -> bool:
    """Whether tags with these counts mark spans. Bare labels do if ``O`` is common among them."""
    if counts and all(len(tag) == 1 for tag in counts) and not {"B", "I", "O"} & set(counts):
        return False
    bare, total = [n for tag, n in counts.items() if not parse_tag(tag)[0]], sum(counts.values())
    outside = sum(counts.get(tag, 0) for tag in _OUTSIDE + O_VARIANTS * ("1" not in counts))
    is_mostly_prefixed = sum(bare) <= total / 2 or len(bare) <= sum(map(is_prefixed, counts))
    return is_mostly_prefixed or outside >= total / 4


def look_like_span_tags(values: Sequence[str]) -> bool:
    """Whether a column that might hold anything, such as words, is mostly span tags."""
    counts = Counter(values)
    normalize = str.upper if "o" in counts else str
    prefixed = sum(count for tag, count in counts.items() if is_prefixed(normalize(tag)))
    outside = (*_OUTSIDE, "-", *O_VARIANTS) if prefixed else _OUTSIDE
    tag_count = prefixed + sum(counts[tag] for tag in outside)
    return tag_count >= 0.6 * len(values) and (len(values) > 1 or prefixed > 0)


def find_stray_tag(counts: Mapping[str, int]) -> str | None:
    """Return the most frequent bare label, if there are bare labels among prefixed tags."""
    bare = [tag for tag in counts if not parse_tag(tag)[0]]
    has_prefixed = any(len(tag) > 1 and parse_tag(tag)[0] not in ("", "O") for tag in counts)
    return max(bare, key=counts.__getitem__) if bare and has_prefixed else None


class ConvertedTags(NamedTuple):
    tags: Tags
    scheme: str
    repair_count: int
    """The spans that began with a tag that their scheme reserves for the inside or the end."""


def to_bio(tags: Tags, sequence_offsets: Ints) -> ConvertedTags:
    """Convert span tags to BIO. As in conlleval, a tag that continues nothing starts a span."""
    index = {tag: i for i, tag in enumerate(dict.fromkeys(tags))}
    ids = np.fromiter(map(index.__getitem__, tags), dtype=np.int32, count=len(tags))
    parsed = [("?", "") if tag is None else parse_tag(tag) for tag in index]
    label_ids = {label: i for i, (_, label) in enumerate(parsed)}

    def has_part(*parts: str) -> np.ndarray:
        return np.array([part in parts for part, _ in parsed], dtype=bool)[ids]

    def follows_part(*parts: str) -> np.ndarray:
        shifted = np.roll(has_part(*parts), 1)
        shifted[sequence_offsets[:-1]] = False
        return shifted

    labels = np.array([label_ids[label] for _, label in parsed], dtype=np.int32)[ids]
    may_continue = follows_part("B", "I", "") & (labels == np.roll(labels, 1))
    inside, parts, repair_count = has_part("I", "E", "L", ""), {part for part, _ in parsed}, 0
    if parts & {"L", "U", "E", "S"}:
        scheme = "BILOU" if parts & {"L", "U"} else "BIOES"
    elif (inside & ~may_continue).any() and may_continue[has_part("B")].all():
        scheme = "IOB1" if "B" in parts else "IO"
    else:
        scheme = "BIO"
    if scheme not in ("IO", "IOB1"):
        may_continue |= follows_part("?")  # the span's first word may be unlabelled
        repair_count = int((inside & ~may_continue).sum())
    spellings = [
        [f"B-{label}", f"I-{label}"] if label else [tag and "O"] * 2
        for tag, (_, label) in zip(index, parsed, strict=True)
    ]
    table = np.array(spellings, dtype=object).reshape(-1, 2)
    converted = table[ids, (inside & may_continue).astype(np.int8)].tolist()
    return ConvertedTags(converted, scheme, repair_count)

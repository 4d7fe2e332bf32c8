"""Encoded corpora on disk, memory-mapped, so that each is encoded once."""

import errno
import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from leaqi_torch.corpus import Corpus, Ints
from leaqi_torch.corpus.corpus import concatenate_ranges
from leaqi_torch.corpus.outputs import get_cache_directory
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.batching import split_evenly
from leaqi_torch.modeling.encoder import Encoder, OnProgress
from leaqi_torch.progress import progress_bar

logger = logging.getLogger(__name__)

_GPU_MEMORY_SHARE = 0.25
_DRAFT_SUFFIX = ".leaqi-draft"
_CHECKSUM_SIZE = 4
_Content = tuple[tuple[int, ...], Iterable[Tensor]]
"""A matrix's shape, and its rows in chunks."""
Prompts = Sequence[list[int]]


class _Items(NamedTuple):
    """The records or prompts whose rows an entry holds."""

    kind: Path
    """Items of one kind and hash have the same rows."""
    hashes: Ints
    offsets: Ints


_recent_entries: deque[tuple[_Items, Path]] = deque(maxlen=12)


def _read_size_limit() -> int:
    text = os.environ.get("LEAQI_CACHE_GB", "30")
    try:
        return int(float(text) * 1e9)
    except (ValueError, OverflowError):
        raise LeaqiError(f"LEAQI_CACHE_GB must be a number of gigabytes, not {text!r}.") from None


@dataclass(frozen=True)
class FeatureCache:
    directory: Path = field(default_factory=get_cache_directory)
    limit: int = field(default_factory=_read_size_limit)
    """In bytes. The least recently used entries are evicted; the newest always stays."""
    on_batch: OnProgress | None = None

    def get_features(self, encoder: Encoder, corpus: Corpus, *, context: bool = True) -> Tensor:
        """[word, width] in float16, mapped from disk. The corpus is encoded if it is not there.

        A GPU in bfloat16 encodes faster than most disks write, so it keeps what fits its memory.
        """
        if _fits_gpu(encoder, len(corpus)):
            return encoder.encode(corpus, context=context)

        offsets = corpus.record_word_offsets
        words, sentences = pairwise(offsets.tolist()), pairwise(corpus.record_offsets.tolist())
        lengths = np.diff(corpus.sentence_offsets).tolist()
        hashes = [
            hash((context, *corpus.words[start:stop], *lengths[first:last]))
            for (start, stop), (first, last) in zip(words, sentences, strict=True)
        ]

        def encode_records(records: Ints) -> Iterator[Tensor]:
            part = corpus if len(records) == len(hashes) else corpus.select(records)
            with progress_bar("Encoding", len(part), "words") as bar:

                def report(word_count: int) -> None:
                    bar.update(word_count)
                    if self.on_batch:
                        self.on_batch(word_count)

                yield from encoder.stream(part, context=context, on_progress=report)

        items = _Items(self._get_path(encoder, "records"), np.array(hashes, np.int64), offsets)
        path = self._get_corpus_path(encoder, corpus, context)
        return self._load_items(path, items, encoder.width, encode_records)

    def get_prompt_states(
        self, encoder: Encoder, prompts: Prompts, compute: Callable[[Prompts], Tensor]
    ) -> Tensor:
        """[prompt, hidden] in float16. ``compute`` receives the prompts that are new."""
        hashes = np.array([hash(tuple(prompt)) for prompt in prompts], np.int64)
        items = _Items(self._get_path(encoder, "masks"), hashes, np.arange(len(prompts) + 1))
        return self._load_items(
            self._get_path(encoder, ["masks", prompts]),
            items,
            encoder.backbones[0].architecture["hidden_size"],
            lambda indices: [compute([prompts[i] for i in indices]).half()],
        )

    def get_matrix(self, encoder: Encoder, key: object, compute: Callable[[], Tensor]) -> Tensor:
        """Any other matrix that the encoder gives, by a JSON ``key``; in float16."""

        def create_content() -> _Content:
            return tuple((matrix := compute().half()).shape), [matrix]

        return self._load(self._get_path(encoder, key), create_content)

    def get_derived(
        self,
        encoder: Encoder,
        corpus: Corpus,
        context: bool,
        key: object,
        compute: Callable[[], Tensor],
    ) -> Tensor:
        """A matrix that is computed from the corpus's features, and cached where they are."""
        if _fits_gpu(encoder, len(corpus)):
            return compute()
        corpus_key = self._get_corpus_path(encoder, corpus, context).stem
        return self.get_matrix(encoder, [corpus_key, key], compute)

    def contains(self, encoder: Encoder, corpus: Corpus, *, context: bool = True) -> bool:
        return self._get_corpus_path(encoder, corpus, context).exists()

    def estimate_growth(self, encoder: Encoder, corpora: Iterable[Corpus], *, context: bool) -> int:
        """Return at most how many more bytes the cache takes once it has these corpora."""
        counts = [len(c) for c in corpora if not self.contains(encoder, c, context=context)]
        sizes = [2 * encoder.width * count for count in counts if not _fits_gpu(encoder, count)]
        used = sum(path.stat().st_size for path in self.list_entries())
        return min(sum(sizes), max([self.limit, *sizes]) - used)

    def list_entries(self) -> list[Path]:
        """Least recently used first. The directory may hold other files too."""
        paths = filter(_is_entry, self.directory.glob("*.npy"))
        return sorted(paths, key=lambda path: path.stat().st_mtime)

    def clear(self) -> None:
        for path in (*self.list_entries(), *self.directory.glob(f"*{_DRAFT_SUFFIX}")):
            path.unlink(missing_ok=True)

    def _load_items(
        self, path: Path, items: _Items, width: int, compute: Callable[[Ints], Iterable[Tensor]]
    ) -> Tensor:
        """Rows of items that this process loaded recently are copied instead of computed.

        A new word boundary changes few records, and a record's rows depend on no other record.
        """
        shape = int(items.offsets[-1]), width
        matrix = self._load(path, lambda: (shape, _assemble_rows(items, compute)))
        _recent_entries.append((items, path))
        return matrix

    def _load(self, path: Path, create_content: Callable[[], _Content]) -> Tensor:
        size = 0
        try:
            if path.exists() and _is_intact(path):  # without a lock, so it may be read-only
                return _map_file(path)
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(path.with_suffix(".lock")):
                if path.exists() and not _is_intact(path):
                    logger.warning("The cached features in %s are damaged; encoding again.", path)
                    path.unlink()
                if not path.exists():
                    shape, chunks = create_content()
                    self._evict(size := 2 * shape[0] * shape[1])
                    if size > shutil.disk_usage(self.directory).free:
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    self._write(path, shape, chunks)
                return _map_file(path)
        except OSError as error:
            cause = error.strerror
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = f"the disk is full, and this corpus needs {size / 1e9:.2f} GB"
            raise LeaqiError(
                f"Cannot cache features in {self.directory}: {cause}. Run `leaqi cache --clear`, "
                "or set LEAQI_CACHE to another directory."
            ) from error

    def _evict(self, size: int) -> None:
        for path in self.directory.glob(f"*{_DRAFT_SUFFIX}"):  # left by a killed process
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - 3600:
                    path.unlink()
        for path in reversed(self.list_entries()):
            with suppress(OSError):
                size += path.stat().st_size
                if size > self.limit:
                    path.unlink()

    def _write(self, path: Path, shape: tuple[int, ...], chunks: Iterable[Tensor]) -> None:
        # Plain writes, because a full disk kills a process that writes through a memory map.
        handle, name = tempfile.mkstemp(_DRAFT_SUFFIX, dir=self.directory)
        header = {"descr": "<f2", "fortran_order": False, "shape": shape}
        try:
            with os.fdopen(handle, "r+b") as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.writelines(chunk.cpu().contiguous().numpy().data for chunk in chunks)
                file.write(_compute_checksum(file, file.tell()))
                file.flush()
                os.fsync(handle)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)

    def _get_corpus_path(self, encoder: Encoder, corpus: Corpus, context: bool) -> Path:
        groups = corpus.record_offsets if context else np.arange(corpus.sentence_count + 1)
        layout = corpus.sentence_offsets.tobytes() + groups.tobytes()
        return self._get_path(encoder, corpus.words, layout)

    def _get_path(self, encoder: Encoder, key: object, suffix: bytes = b"") -> Path:
        backbones = [(b.source.revision, astuple(b.config)) for b in encoder.backbones]
        text = json.dumps([backbones, str(encoder.inference_dtype), key])
        return self.directory / f"{hashlib.sha256(text.encode() + suffix).hexdigest()[:32]}.npy"


def _assemble_rows(items: _Items, compute: Callable[[Ints], Iterable[Tensor]]) -> Iterator[Tensor]:
    """Yield the rows in chunks, from the recent entry that has most of them, or else computed."""
    sizes, entries = np.diff(items.offsets), list(_recent_entries)
    counts = [sizes @ np.isin(items.hashes, e.hashes) * (e.kind == items.kind) for e, _ in entries]
    earlier, path = entries[np.argmax(counts)] if any(counts) else (items, None)
    if not (path and path.exists() and _is_intact(path)):
        yield from compute(np.arange(len(sizes)))
        return
    known, order = _map_file(path), earlier.hashes.argsort()
    matches = order[earlier.hashes.searchsorted(items.hashes, sorter=order) % len(order)]
    for part in split_evenly(sizes, 2**14):
        is_new, starts = (
            earlier.hashes[matches[part]] != items.hashes[part],
            earlier.offsets[matches[part]],
        )
        rows = known[
            torch.from_numpy(concatenate_ranges(starts, starts + sizes[part]) % len(known))
        ]
        if sizes[part][is_new].any():
            chunks = compute(part.start + np.flatnonzero(is_new))
            rows[torch.from_numpy(is_new.repeat(sizes[part]))] = torch.cat(list(chunks)).cpu()
        yield rows


def _fits_gpu(encoder: Encoder, word_count: int) -> bool:
    if encoder.inference_dtype != torch.bfloat16:
        return False
    free_bytes = torch.cuda.mem_get_info(encoder.device)[0]
    return 2 * encoder.width * word_count < _GPU_MEMORY_SHARE * free_bytes


def _map_file(path: Path) -> Tensor:
    with suppress(OSError):
        os.utime(path)  # it is the most recently used now
    return torch.from_numpy(np.load(path, mmap_mode="c"))


def _compute_checksum(file: BinaryIO, size: int) -> bytes:
    """Of the first ``size`` bytes. An entry ends with this, where NumPy does not read."""
    file.seek(0)
    checksum = 1
    for start in range(0, size, 2**20):
        checksum = zlib.crc32(file.read(min(2**20, size - start)), checksum)
    return checksum.to_bytes(_CHECKSUM_SIZE)


def _is_entry(path: Path) -> bool:
    """Whether it has an entry's name, and a checksum after its array."""
    if re.fullmatch(r"[0-9a-f]{32}", path.stem):
        with suppress(OSError, ValueError, EOFError):
            array = np.load(path, mmap_mode="r")
            return array.offset + array.nbytes + _CHECKSUM_SIZE == path.stat().st_size
    return False


def _is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return _compute_checksum(file, path.stat().st_size - _CHECKSUM_SIZE) == file.read()

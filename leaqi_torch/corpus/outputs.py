"""Writing output so that a failure or a kill leaves either the earlier version or the new one."""

import ctypes
import gzip
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from leaqi_torch.errors import LeaqiError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def get_cache_directory() -> Path:
    try:
        from platformdirs import user_cache_dir
    except ImportError:
        return Path(os.environ.get("LEAQI_CACHE") or Path.home() / ".cache" / "leaqi")
    return Path(os.environ.get("LEAQI_CACHE") or user_cache_dir("leaqi"))


def compute_fingerprint(path: Path) -> str | None:
    """Return a digest of a file or of a directory's files, or ``None`` if it cannot be read."""
    digest = hashlib.sha256()
    try:
        for part in sorted(path.rglob("*")) if path.is_dir() else [path]:
            digest.update(os.fsencode(part.relative_to(path)))
            if part.is_file():
                with part.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return None
    return digest.hexdigest() if path.exists() else None


@contextmanager
def claim_output(path: Path, *, overwrite: bool) -> Iterator[None]:
    """Refuse a ``path`` that holds anything but what was last written there, unchanged."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    receipt = get_cache_directory() / "leaqi-outputs" / name
    holds_data = any(path.iterdir()) if path.is_dir() else path.is_file() and path.stat().st_size
    with suppress(OSError):
        overwrite = overwrite or receipt.read_text() == compute_fingerprint(path)
    if holds_data and not overwrite:
        raise LeaqiError(
            f"{path} exists, and is not earlier output of ours. Choose another --output, or "
            "replace it with --overwrite."
        )
    yield
    with suppress(OSError):  # without a receipt, the next write needs --overwrite
        get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        receipt.parent.mkdir(exist_ok=True)
        receipt.write_text(compute_fingerprint(path) or "")


def make_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LeaqiError(f"Cannot make the directory {path}: {error.strerror}.") from None


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or directory, which replaces ``path`` on success.

    The umask decides the modes of its files, whatever library wrote them.
    """
    from filelock import FileLock

    try:
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(target.parent)
        scratch = Path(mkdtemp(dir=target.parent, prefix=".leaqi-"))
        with FileLock(scratch / "lock"):
            try:
                draft = scratch / "draft" / target.name
                draft.parent.mkdir()
                yield draft
                for part in [draft, *draft.rglob("*")]:
                    if part.is_file() and not part.is_symlink():
                        part.chmod(draft.parent.stat().st_mode & 0o666)
                if not (draft.is_dir() and target.is_dir()):
                    draft.replace(target)
                elif not _exchange_directories(draft, target):
                    (scratch / "backup").mkdir()
                    target.rename(scratch / "backup" / target.name)
                    draft.rename(target)
            finally:
                _remove_scratch(scratch)
    except OSError as error:
        raise LeaqiError(f"Cannot write {path}: {error.strerror or error}.") from None


def remove_leftovers(directory: Path) -> None:
    """Remove the scratch directories that killed writers left in ``directory``."""
    from filelock import FileLock

    for draft in list(directory.glob(".leaqi-*/draft")):
        # A running writer holds its lock, and filelock's Timeout is an OSError.
        with suppress(OSError), FileLock(draft.with_name("lock"), timeout=0):
            _remove_scratch(draft.parent)


def _remove_scratch(scratch: Path) -> None:
    for backup in scratch.glob("backup/*"):
        if not (scratch.parent / backup.name).exists():  # interrupted between the two renames
            backup.rename(scratch.parent / backup.name)
    shutil.rmtree(scratch, ignore_errors=True)


def _exchange_directories(first: Path, second: Path) -> bool:
    """Swap two paths in one system call. Return False where the system does not support it."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = _AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE
    return rename is not None and rename(*arguments) == 0


def write_pieces(pieces: Iterable[str], path: Path | None) -> None:
    """Write UTF-8 text to ``path``, compressed if it ends in ``.gz``, or to standard output."""
    encoded = (piece.encode() for piece in pieces)
    if path is None and not hasattr(sys.stdout, "buffer"):  # a notebook
        sys.stdout.writelines(pieces)
    elif path is None:
        sys.stdout.flush()
        for rest in encoded:
            while rest:  # an unbuffered stream may accept only a part, without an error
                rest = rest[sys.stdout.buffer.write(rest) :]
        sys.stdout.flush()
    elif path.is_dir():
        raise LeaqiError(f"{path} is a directory. Give --output the name of a file.")
    elif path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as device:
            device.writelines(encoded)
    else:
        opener = gzip.open if path.suffix.lower() == ".gz" else open
        with replace_atomically(path) as draft, opener(draft, "wb") as file:
            file.writelines(encoded)

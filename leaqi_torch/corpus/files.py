"""Bytes to text: the one place that opens, decompresses and decodes a file."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from leaqi_torch.errors import LeaqiError

STDIN = "-"
MAX_LINE_LENGTH = 10_000_000
MAX_FILE_LENGTH = 500_000_000
"""In characters, for files that cannot be streamed: a JSON array, a brat text, a gazetteer."""
MAX_COMPRESSION_RATIO = 200
MIN_DECOMPRESSION_LIMIT = 32 * 2**20
_HEAD_LENGTH, _HEAD_LINES = 2**18, 2_000
_ENCODING_ADVICE = (
    "Save the file as UTF-8, or name its encoding with --encoding (such as cp1252, latin-1 or "
    "utf-16)."
)


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Return a file's text, decompressed if it ends in ``.gz``, with ``\\n`` line ends."""
    return TextFile(path, encoding).read().replace("\r\n", "\n").replace("\r", "\n")


def get_suffix(path: str | Path) -> str:
    """Return the suffix that names a file's format: ``.csv`` for ``Train.CSV.gz``."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def check_decompressed_size(path: Path, size: int) -> None:
    if size > max(MIN_DECOMPRESSION_LIMIT, MAX_COMPRESSION_RATIO * path.stat().st_size):
        raise LeaqiError(
            f"{path} unpacks to over {MAX_COMPRESSION_RATIO} times its size, which real text "
            "does not. If you trust it, unpack it first."
        )


class TextFile:
    """A file or standard input, read once. Lines keep their ends, and U+2028 ends none."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self.path = Path(path)
        self.name = "standard input" if str(path) == STDIN else str(path)
        self._rest = self._decode_lines(encoding or "utf-8")

    @cached_property
    def head(self) -> list[str]:
        """The first lines, for choosing a reader."""
        lines, length = [], 0
        for line in self._rest:
            lines.append(line)
            if (length := length + len(line)) > _HEAD_LENGTH or len(lines) == _HEAD_LINES:
                break
        return lines

    def read(self) -> str:
        text = io.StringIO(newline="")
        for line in chain(self.head, self._rest):
            if text.write(line) and text.tell() > MAX_FILE_LENGTH:
                raise LeaqiError(
                    f"{self.name} has over {MAX_FILE_LENGTH:,} characters, too many to read in "
                    "one piece. Split it, or save it with one record a line."
                )
        return text.getvalue()

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(chain(self.head, self._rest), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise LeaqiError(
                    f"{self.name}, line {number}: longer than {MAX_LINE_LENGTH:,} characters. "
                    "Put each text or record on a line of its own."
                )
            yield line

    def read_lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number, and the line without its end."""
        return enumerate((line.rstrip("\r\n") for line in self), 1)

    def _decode_lines(self, encoding: str) -> Iterator[str]:
        number = 0
        try:
            with ExitStack() as stack:
                codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
                stream = io.TextIOWrapper(self._open(stack), codec, newline="")
                stack.callback(lambda: stream.closed or stream.detach())  # keeps stdin open
                for line in iter(partial(stream.readline, MAX_LINE_LENGTH + 1), ""):
                    if "\0" in line:
                        raise UnicodeError
                    number += 1
                    yield line
        except LookupError:
            raise LeaqiError(f"Unknown encoding {encoding!r}. {_ENCODING_ADVICE}") from None
        except UnicodeError as error:
            cause = "a NUL byte or no BOM, so "
            if isinstance(error, UnicodeDecodeError):
                cause, number = "", number + error.object.count(b"\n", 0, error.start)
            message = f"{self.name}, line {number + 1}: {cause}not {encoding} text."
            raise LeaqiError(f"{message} {_ENCODING_ADVICE}") from None
        except FileNotFoundError:
            raise LeaqiError(f"{self.name}: no such file. Check the path.") from None
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise LeaqiError(
                f"{self.name} is cut off, damaged or not gzip. Get it again."
            ) from None
        except OSError as error:
            raise LeaqiError(f"Cannot read {self.name}: {error.strerror or error}.") from None

    def _open(self, stack: ExitStack) -> Any:
        if str(self.path) == STDIN:
            return sys.stdin.buffer
        if self.path.suffix.lower() != ".gz":
            return stack.enter_context(self.path.open("rb"))
        stream = stack.enter_context(gzip.open(self.path))  # noqa: SIM115
        while stream.read(2**20):  # refuses a decompression bomb before any of it is parsed
            check_decompressed_size(self.path, stream.tell())
        stream.seek(0)
        return stream

"""An export's directory, which replaces nothing but an earlier export, and its model card."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from leaqi_torch.corpus.outputs import replace_atomically
from leaqi_torch.errors import LeaqiError
from leaqi_torch.export.privacy import describe_word_lists
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.model import LeaqiConfig

logger = logging.getLogger(__name__)

_INDEX = "leaqi-export.json"
_CARD = """---
{metadata}
---

# Sequence tagger

A leaqi-torch tagger that gives {output}.

## Labels

{fence}json
{labels}
{fence}

## What it holds

- Weights, and no answers or training sentences. As with any model, the weights can reveal something
  of the training text.
- {word_lists}

## Use

{usage}"""


@contextmanager
def create_export_directory(path: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory, which becomes ``path`` on success."""
    _check_destination(path, overwrite)
    with replace_atomically(path) as draft:
        draft.mkdir()
        yield draft
        files = sorted(file.name for file in draft.iterdir())
        (draft / _INDEX).write_text(json.dumps({"files": files}, indent=1))
        _check_destination(path, overwrite)  # it may have changed during a long export


def write_card(
    directory: Path, config: LeaqiConfig, base: Encoder, library: str, usage: str
) -> None:
    """Write README.md, which names no data or local path, and report ``config``'s word lists."""
    if word_lists := "; ".join(describe_word_lists(config)):
        message = "Whoever gets this tagger can read %s. --no-word-lists leaves them out."
        logger.warning(message, word_lists)
    metadata = {"library_name": library, "pipeline_tag": "token-classification", "tags": ["leaqi"]}
    if names := [source.name for source in base.sources if not source.local]:
        metadata["base_model"] = names
    labels = json.dumps(config.tagset.labels, ensure_ascii=False)
    card = _CARD.format(
        metadata="\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items()),
        output="labelled spans" if config.tagset.spans else "each word a tag",
        fence="`" * max([3, *(len(run) + 1 for run in re.findall("`+", labels))]),
        labels=labels,
        word_lists=f"As readable text: {word_lists}." if word_lists else "No word list.",
        usage=usage,
    )
    (directory / "README.md").write_text(card, encoding="utf-8")


def _check_destination(path: Path, overwrite: bool) -> None:
    try:
        names = foreign = {file.name for file in path.iterdir()} if path.exists() else set()
    except OSError as error:
        raise LeaqiError(f"Cannot export to {path}: {error.strerror}.") from None
    with suppress(OSError, ValueError, LookupError, TypeError):
        exported = json.loads((path / _INDEX).read_bytes())["files"]
        foreign = names - {_INDEX, "__pycache__", *exported}
    if foreign:
        raise LeaqiError(
            f"{path} holds {min(foreign)}, which no export wrote. Give --out a new directory."
        )
    if names and not overwrite:
        raise LeaqiError(f"{path} already holds an export. Give --overwrite, or another --out.")

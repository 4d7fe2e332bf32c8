"""A checkpoint for others: only what prediction needs, and a model card."""

import json
import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from leaqi_torch.errors import LeaqiError
from leaqi_torch.export.directory import create_export_directory, write_card
from leaqi_torch.export.privacy import check_no_local_model, load_public_model
from leaqi_torch.heuristics import ColumnHeuristic
from leaqi_torch.modeling.checkpoint import MANIFEST
from leaqi_torch.modeling.hub import import_hub
from leaqi_torch.modeling.model import LeaqiConfig
from leaqi_torch.tagger import Tagger

logger = logging.getLogger(__name__)

_USAGE = """`Tagger.load` takes the model's directory or its Hub id.{note}

```python
from leaqi_torch import Tagger

tagger = Tagger.load({source})
print(tagger("Nora Vance rode to Oban.").spans)
```
"""


def export_checkpoint(
    tagger: Tagger | str | Path,
    out: str | Path,
    *,
    word_lists: bool = True,
    overwrite: bool = False,
) -> None:
    """Write a directory for `Tagger.load`, with none of the run's answers, text or metrics."""
    with create_export_directory(Path(out), overwrite=overwrite) as directory:
        _write_checkpoint(tagger, directory, ".", word_lists)


def push_to_hub(
    tagger: Tagger | str | Path,
    repo_id: str,
    *,
    private: bool = True,
    word_lists: bool = True,
    overwrite: bool = False,
    token: str | None = None,
) -> str:
    """`export_checkpoint` to the Hugging Face Hub, in one commit. Return the model's URL."""
    with TemporaryDirectory(prefix="leaqi-") as scratch:
        _write_checkpoint(tagger, Path(scratch), repo_id, word_lists)
        try:
            api = import_hub().HfApi(token=token)
            return _upload_checkpoint(api, Path(scratch), repo_id, private, overwrite)
        except LeaqiError:
            raise
        except Exception as error:  # the client's errors have no common base
            reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise LeaqiError(
                f"Cannot upload to {repo_id}: {reason}. Check the name, the network and that "
                "`hf auth login` has a token that may write."
            ) from error


def describe_usage(config: LeaqiConfig, source: str = ".") -> str:
    needs_column = any(isinstance(h, ColumnHeuristic) for h in config.heuristics)
    note = " It needs a heuristic's tags beside the words, as in its training." * needs_column
    return _USAGE.format(note=note, source=json.dumps(source))


def _write_checkpoint(tagger: Tagger | str | Path, path: Path, name: str, word_lists: bool) -> None:
    model = load_public_model(tagger, word_lists)
    check_no_local_model(model.config)
    model.save_pretrained(path)
    write_card(path, model.config, model.encoder, "leaqi-torch", describe_usage(model.config, name))


def _upload_checkpoint(api: Any, path: Path, repo_id: str, private: bool, overwrite: bool) -> str:
    url = api.create_repo(repo_id, private=private, exist_ok=True)
    repo, hub = api.model_info(url.repo_id), import_hub()
    existing = {file.rfilename for file in repo.siblings or ()} - {".gitattributes"}
    if private and not repo.private:  # create_repo does not change an existing model
        raise LeaqiError(f"{repo_id} exists and is public. Give --public, or another name.")
    if existing and MANIFEST not in existing:
        raise LeaqiError(f"{repo_id} holds files other than a tagger's. Choose another name.")
    if existing and not overwrite:
        raise LeaqiError(f"{repo_id} already holds a tagger. Replace it with --overwrite.")
    files = {p.relative_to(path).as_posix(): p for p in sorted(path.rglob("*")) if p.is_file()}
    stale = [name for name in existing - set(files) if name.startswith(("heads-", "encoder-"))]
    changes = [*map(hub.CommitOperationAdd, files, files.values())]
    changes += map(hub.CommitOperationDelete, stale)
    api.create_commit(url.repo_id, changes, commit_message="Add a tagger", parent_commit=repo.sha)
    if existing:
        logger.warning("The model's history on the Hub still holds the earlier tagger.")
    if repo.private and not private:
        logger.warning("%s exists and stays private. Change that in its settings.", repo_id)
    return str(url)

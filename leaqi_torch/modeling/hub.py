"""Resolve and load Hugging Face models, by id or directory, without executing their code."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from leaqi_torch.errors import LeaqiError

_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model")
_MAX_TIMEOUT = 86_400  # seconds


class ModelRevision(NamedTuple):
    """One version of a pretrained model."""

    name: str
    """A Hub id or a directory."""
    revision: str
    """The Hub commit, or a digest of the directory's files."""
    local: bool = False

    @property
    def address(self) -> tuple[str, str | None]:
        """The name and the revision to load."""
        return self.name, None if self.local else self.revision

    def find_file(self, filename: str) -> Path:
        """Return the local path of a file. One that needs a download raises ``OSError``."""
        if self.local:
            return Path(self.name, filename)
        path = import_hub().try_to_load_from_cache(self.name, filename, revision=self.revision)
        if not isinstance(path, str):
            raise FileNotFoundError(filename)
        return Path(path)

    @classmethod
    def resolve(cls, name: str | Path) -> Self:
        if Path(name).is_dir():
            return cls(str(name), _hash_directory(Path(name)), local=True)
        with _hub_client(
            f"Cannot find the encoder {str(name)!r}: it is not a directory, and the Hugging Face "
            "Hub did not serve it. Check the name, the network and, for a private model, your "
            "login. Offline, give --encoder a directory."
        ) as hub:
            return cls(str(name), Path(hub.hf_hub_download(str(name), "config.json")).parent.name)


def download_checkpoint(name: str, manifest: str) -> Path:
    """Return a local copy of the Hub repository ``name``, which must hold the file ``manifest``."""
    with _hub_client(
        f"{name} is not a directory, and the Hugging Face Hub served no {manifest} under that id. "
        "Give the --out directory of a finished run."
    ) as hub:
        hub.hf_hub_download(name, manifest)  # fails before another model's weights are fetched
        patterns = [manifest, "*.safetensors", "encoder-*/*"]
        return Path(hub.snapshot_download(name, allow_patterns=patterns))


def load_model(loader: str, name: str, revision: str | None = None) -> tuple[Any, list[str]]:
    """Return the model of the transformers class ``loader``, and the weights its files lack."""
    # With kernels enabled, transformers may download code from the Hub and run it on a GPU.
    options = {"dtype": "float32", "weights_only": True, "use_kernels": False}
    model, report = _load_pretrained(loader, name, revision, output_loading_info=True, **options)
    return model, sorted(report["missing_keys"])


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    tokenizer = _load_pretrained("AutoTokenizer", name, revision)
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # transformers built an empty one
        raise LeaqiError(f"{name} has no tokenizer files. Save its tokenizer in that directory.")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise LeaqiError(
            f"{name} has only a slow tokenizer ({type(tokenizer).__name__}). Choose a model that "
            "has a tokenizer.json, such as FacebookAI/xlm-roberta-base."
        )
    return tokenizer


def save_model(model: Any, tokenizer: Any, directory: Path) -> None:
    """The encoder half of a model such as T5 is saved inside a whole one, so that it loads."""
    import transformers

    full_class: Any = transformers.MODEL_MAPPING.get(type(model.config), None)
    if isinstance(full_class, type) and not isinstance(model.base_model, full_class):
        weights, model = model.state_dict(), full_class(model.config)
        model.get_encoder().load_state_dict(weights)
    with silence_transformers():
        try:
            model.save_pretrained(directory)
            tokenizer.save_pretrained(directory)
        except Exception as error:  # on a full disk, each file's writer raises its own type
            raise LeaqiError(f"Cannot save the encoder ({error}). Check the disk.") from error
    for path in directory.glob("*.safetensors"):  # safetensors ignores the umask
        path.chmod((directory / "config.json").stat().st_mode)


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress that library's progress bars, and its reports of unused weights."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def import_hub() -> Any:
    """Return ``huggingface_hub``, whose HTTP client overflows on a timeout of over 24 days."""
    import huggingface_hub
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    return huggingface_hub


@contextmanager
def _hub_client(error_message: str) -> Iterator[Any]:
    hub = import_hub()
    try:
        yield hub
    except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
        raise LeaqiError(f"{error_message} ({type(error).__name__})") from error


def _load_pretrained(loader: str, name: str, revision: str | None, **options: Any) -> Any:
    import transformers

    import_hub()
    # Given only .bin weights on the Hub, transformers would have a service open a pull request.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    with silence_transformers():
        try:
            return getattr(transformers, loader).from_pretrained(
                name, revision=revision, trust_remote_code=False, **options
            )
        except Exception as error:  # each file format's parser raises its own type
            cause = str(error).strip().partition("\n")[0]
            if type(error).__name__ == "UnpicklingError":  # torch's message advises executing it
                cause = "its weights file is damaged, or holds more than weights"
            raise LeaqiError(
                f"Cannot load {name} ({cause}). Give the Hub id or the directory of a "
                "transformers model, with its weights and its tokenizer."
            ) from error


def _hash_directory(directory: Path) -> str:
    if not (directory / "config.json").is_file():
        raise LeaqiError(f"{directory} has no config.json. Give the output of save_pretrained.")
    digest = hashlib.sha256()
    for path in sorted(directory.iterdir()):
        if path.suffix in _MODEL_SUFFIXES and path.name[0] != ".":
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()

"""Finding a source on disk or on the Hub, choosing its split, and reading it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from leaqi_torch.corpus import readers
from leaqi_torch.corpus.corpus import Corpus, TagSet
from leaqi_torch.corpus.files import STDIN, get_suffix
from leaqi_torch.corpus.options import SKIP, ReadOptions
from leaqi_torch.corpus.predictions import Tagged
from leaqi_torch.corpus.readers.assembly import assemble_corpus
from leaqi_torch.corpus.readers.containers import explain_errors, read_dataset, read_tag_names
from leaqi_torch.corpus.readers.records import ReaderContext, Record, format_names
from leaqi_torch.errors import LeaqiError

if TYPE_CHECKING:
    import datasets

type Source = str | Path | Corpus | "datasets.Dataset" | "datasets.DatasetDict"
_SPLIT_ROLES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "devel", "val", "testa"), "dev"),
    **dict.fromkeys(("test", "testb"), "test"),
}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?")
_PARQUET_BRANCH = "refs/convert/parquet"
"""Where the Hub keeps its own conversion of a data set, with a directory per configuration."""


def read_corpus(
    source: Source, options: ReadOptions | None = None, *, split: str | None = None
) -> Corpus:
    """Read a file, a directory, a Hub id or a data set.

    ``split`` is the role to read from a source with several splits: train (the default), dev or
    test. ``options.split``, a split's exact name, overrides it.
    """
    options = options or ReadOptions()
    context = ReaderContext(options=options, reads_labels=options.label_column != SKIP)
    return _read_whole(source, split or "train", context)


def read_predictions(source: Source, options: ReadOptions | None = None) -> Tagged:
    """Read a tool's output: the heuristic column, or else the labels.

    Each word of a span has the span's score, if the source gives one. Other words have NaN.
    """
    context = ReaderContext(options=options or ReadOptions(), reads_predictions=True)
    corpus = _read_whole(source, "train", context)
    if corpus.heuristic_tags and corpus.heuristic_tags is not corpus.tags:
        corpus = corpus.with_gold(corpus.heuristic_tags, None)
    scores = np.full(len(corpus), np.nan, dtype=np.float32)
    ranges = corpus.find_words(corpus.join_spans(corpus.gold_spans)).tolist()
    values = [span.score for spans in corpus.gold_spans for span in spans]
    for (first, stop), score in sorted(
        zip(ranges, values, strict=True), key=lambda pair: pair[0][1] - pair[0][0]
    ):
        scores[first:stop] = score  # the longest span is the one in the tags
    return Tagged(corpus, TagSet.of(corpus), scores)


def read_batches(
    source: Source, options: ReadOptions | None = None, *, words: int = 20_000, split: str = "test"
) -> Iterator[Corpus]:
    """Stream a source as unlabelled corpora of whole records, with about ``words`` words each."""
    if isinstance(source, Corpus):
        return _slice_corpus(source.unlabelled(), words)
    context = ReaderContext(options=options or ReadOptions(), reads_labels=False)
    return _batch_records(_read_records(source, split, context), words, context)


def available_splits(source: Source, options: ReadOptions | None = None) -> set[str]:
    """Return which of train, dev and test a source has. Empty if it has just one split."""
    opened = None if isinstance(source, Corpus) else _open_source(source, options or ReadOptions())
    return set(_get_roles(opened)) if isinstance(opened, Mapping) and len(opened) > 1 else set()


def _read_whole(source: Source, role: str, context: ReaderContext) -> Corpus:
    if isinstance(source, Corpus):
        return source
    records = []
    for record in _read_records(source, role, context):
        record.fields = None  # only the writers need them
        records.append(record)
    corpus = assemble_corpus(records, context)
    if not corpus.words:
        raise LeaqiError(f"{context.source} holds no words. Check that it is the right file.")
    if context.reads_labels and corpus.tags is None and not context.options.roles:
        readers.check_markup(corpus.raw_texts or [], context.source)
    return corpus


def _read_records(source: Source, role: str, context: ReaderContext) -> Iterator[Record]:
    if isinstance(source, str | Path):
        context.source = "standard input" if str(source) == STDIN else str(source)
    opened, exact = _open_source(source, context.options), context.options.split
    if isinstance(opened, Mapping):
        name = exact or (next(iter(opened)) if len(opened) == 1 else _get_roles(opened).get(role))
        if name not in opened:
            message = f"{context.source} has no {exact or role} split."
            raise LeaqiError(f"{message} Choose one with --split: {format_names(opened)}.")
        opened, context.source = opened[name], f"{context.source} ({name})"
    if isinstance(opened, Path):
        return readers.read_file(opened, context)
    if isinstance(opened, list) and all(isinstance(item, Path) for item in opened):
        return readers.read_files(opened, context)
    if not hasattr(opened, "features"):
        raise LeaqiError(f"{context.source} is not a Dataset. Wrap columns in Dataset.from_dict.")
    return read_dataset(opened, context)


def _batch_records(
    records: Iterator[Record], size: int, context: ReaderContext
) -> Iterator[Corpus]:
    batch, word_count = [], 0
    for record in records:
        batch.append(record)
        text = record.text or ""
        space_count = text.count(" ")  # a text with few spaces may be split into characters
        word_count += len(record.words or ()) or 1 + (
            space_count if 30 * space_count > len(text) else len(text)
        )
        if word_count >= size:
            yield assemble_corpus(batch, context)
            batch, word_count = [], 0
    if batch:
        yield assemble_corpus(batch, context)


def _slice_corpus(corpus: Corpus, size: int) -> Iterator[Corpus]:
    offsets, first = corpus.record_word_offsets, 0
    while first < corpus.record_count:
        stop = int(
            np.clip(offsets.searchsorted(offsets[first] + size), first + 1, len(offsets) - 1)
        )
        yield corpus.select(range(first, stop))
        first = stop


def _get_roles(splits: Mapping[str, Any]) -> dict[str, str]:
    """Return the name of the split that serves each role."""
    names = {str(name).lower(): name for name in splits}
    return {role: names[name] for name, role in reversed(_SPLIT_ROLES.items()) if name in names}


def _open_source(source: Any, options: ReadOptions) -> Any:
    """Return a file, a list of files or a data set; or a mapping from split names to those."""
    if isinstance(source, Mapping) or hasattr(source, "features"):
        return source
    if not isinstance(source, str | Path):
        raise LeaqiError(
            f"Cannot read a {type(source).__name__}. Give a path, a Hub id or a Dataset; "
            "corpus_from_texts and Corpus.from_sentences take lists."
        )
    try:
        path = Path(source).expanduser()
        if str(source) == STDIN or (str(source) and path.exists()):
            return _open_directory(path, options.config) if path.is_dir() else path
        has_directory = path.parent != Path() and path.parent.exists()
    except (OSError, RuntimeError) as error:
        raise LeaqiError(f"Cannot read {source!s:.200}: {error}") from None
    if (
        has_directory
        or get_suffix(path) in readers.DATA_SUFFIXES
        or not _HUB_ID.fullmatch(str(source))
    ):
        raise LeaqiError(f"{source}: no such file or directory. Check the path.")
    with explain_errors(str(source)):
        return _load_from_hub(str(source), options.config)


def _open_directory(directory: Path, config: str | None) -> Any:
    files, card = readers.find_data_files(directory), directory / "README.md"
    is_saved = any((directory / name).is_file() for name in ("state.json", "dataset_dict.json"))
    has_configs = card.is_file() and b"\nconfigs:" in card.read_bytes()
    if config and (is_saved or not has_configs):
        options = (
            parent / config for parent in (directory, directory / "dataset", directory / "data")
        )
        if is_saved or (chosen := next(filter(Path.is_dir, options), None)) is None:
            raise LeaqiError(f"{directory} has no configuration {config!r}. Leave out --config.")
        return _open_directory(chosen, None)
    if is_saved or has_configs or ((directory / f"{directory.name}.py").is_file() and not files):
        import datasets

        with explain_errors(name := str(directory)):
            return (
                datasets.load_from_disk(name) if is_saved else datasets.load_dataset(name, config)
            )
    if not files:
        raise LeaqiError(f"{directory} holds no data files ({', '.join(readers.DATA_SUFFIXES)}).")
    splits: dict[str, list[Path]] = {}
    for path in files:
        words = re.split(r"[\W\d_]+", str(path.relative_to(directory)).lower())
        if name := next((word for word in words if word in _SPLIT_ROLES), ""):
            splits.setdefault(name, []).append(path)
    named_count = sum(map(len, splits.values()))  # a document may be called train-strike.txt
    if named_count < len(files) and (named_count < len(files) / 2 or len(splits) < 2):
        return files
    for name, paths in splits.items():  # train.tsv, and not train-raw.txt beside it
        splits[name] = [p for p in paths if p.name.lower().split(".")[0] == name] or paths
    return {k: v[0] if len(v) == 1 and v[0].parent == directory else v for k, v in splits.items()}


def _load_from_hub(name: str, config: str | None) -> Any:
    """``name`` may end in ``@revision``. A script is replaced by the Hub's parquet conversion."""
    import datasets
    import huggingface_hub as hub

    repository, _, revision = name.partition("@")
    script_error = RuntimeError("scripts are no longer supported")
    try:
        if revision != _PARQUET_BRANCH:
            return datasets.load_dataset(repository, config, revision=revision or None)
    except RuntimeError as error:
        if revision or str(script_error) not in str(error):
            raise
    try:
        files = hub.list_repo_files(repository, revision=_PARQUET_BRANCH, repo_type="dataset")
    except hub.errors.RevisionNotFoundError:
        files = []
    # Without data_dir, datasets would join all the configurations into one.
    configs = sorted({file.split("/")[0] for file in files if file.endswith(".parquet")})
    if not configs:
        raise script_error
    if config not in configs and (config or len(configs) > 1):
        raise LeaqiError(f"{name}: choose a configuration with --config: {format_names(configs)}.")
    data_dir = config or configs[0]
    splits = datasets.load_dataset(repository, revision=_PARQUET_BRANCH, data_dir=data_dir)
    if hub.file_exists(repository, "dataset/label.json", repo_type="dataset"):  # as tner has
        path = hub.hf_hub_download(repository, "dataset/label.json", repo_type="dataset")
        if names := list(read_tag_names(Path(path))):
            return splits.cast_column("tags", datasets.List(datasets.ClassLabel(names=names)))
    return splits

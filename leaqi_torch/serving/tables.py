"""A tagger over a pandas table, a Hugging Face data set or Ray Data."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from leaqi_torch.corpus.writers.arrow import prediction_types
from leaqi_torch.corpus.writers.rows import find_free_name
from leaqi_torch.errors import LeaqiError
from leaqi_torch.tagger import Tagger

_ADDED = ("words", "tags", "spans")


class BatchTagger:
    """``dataset.map_batches(BatchTagger, fn_constructor_args=[DIR])`` loads once per worker.

    A call adds ``words``, ``tags`` and ``spans`` to a ``DataFrame``, an Arrow table or a dict.
    """

    def __init__(
        self,
        tagger: Tagger | str | Path,
        column: str = "text",
        threshold: float | None = None,
        **load_options: Any,
    ) -> None:
        self.tagger = tagger if isinstance(tagger, Tagger) else Tagger.load(tagger, **load_options)
        self.column, self.threshold = column, threshold

    def __call__(self, batch: Any) -> Any:
        names = self.rename_columns(list(getattr(batch, "column_names", batch)))
        values = batch[self.column]
        columns = self.predict_columns(values.to_pylist() if hasattr(values, "chunks") else values)
        if hasattr(batch, "assign"):
            return batch.rename(columns=names).assign(**columns)
        import pyarrow as pa  # explicit types, because a batch may hold no span

        added = {name: pa.array(columns[name], prediction_types()[name]) for name in _ADDED}
        return pa.table({new: batch[old] for old, new in names.items()} | added)

    def rename_columns(self, names: list[str]) -> dict[str, str]:
        """Each input column's name in the output."""
        if self.column not in names:
            available = ", ".join(map(str, names[:20]))
            raise LeaqiError(f"There is no column {self.column!r}, only {available}.")
        return {name: find_free_name(name, names) if name in _ADDED else name for name in names}

    def predict_columns(self, texts: Any) -> dict[str, list[Any]]:
        rows = [prediction.to_json() for prediction in self.tagger(texts, threshold=self.threshold)]
        return {name: [row[name] for row in rows] for name in _ADDED}


def tag_table(
    tagger: Tagger,
    table: Any,
    column: str = "text",
    *,
    threshold: float | None = None,
    **options: Any,
) -> Any:
    """A ``DataFrame``, ``Dataset`` or ``DatasetDict`` with ``words``, ``tags`` and ``spans`` added.

    ``column`` holds texts or lists of words. ``options``, such as ``num_proc``, go to ``map``.
    """
    batch_tagger = BatchTagger(tagger, column, threshold)
    if hasattr(table, "assign"):
        return batch_tagger(table)
    if hasattr(table, "map") and isinstance(table, Mapping):
        tag_split = partial(tag_table, tagger, column=column, threshold=threshold, **options)
        return type(table)({name: tag_split(split) for name, split in table.items()})  # type: ignore
    if not (hasattr(table, "map") and getattr(table, "column_names", None)):
        raise LeaqiError("Give a DataFrame, a Dataset or a DatasetDict whose columns are known.")
    import datasets
    import pyarrow as pa

    names = batch_tagger.rename_columns(table.column_names)
    table = table.rename_columns({old: new for old, new in names.items() if old != new})
    added = datasets.Features.from_arrow_schema(pa.schema(prediction_types()))
    options["features"] = datasets.Features(**table.features, **{k: added[k] for k in _ADDED})
    return table.map(
        batch_tagger.predict_columns, batched=True, input_columns=names[column], **options
    )

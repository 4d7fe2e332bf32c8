"""The functions behind the commands ``train``, ``tag``, ``demo`` and ``labels``."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from leaqi_torch.corpus import (
    Corpus,
    ReadOptions,
    Source,
    Tagged,
    TagSet,
    WordSplitter,
    read_batches,
)
from leaqi_torch.corpus.segmentation import corpus_from_texts
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts import Expert, Kind
from leaqi_torch.heuristics import BindingRules, Gazetteer, Heuristic, is_portable
from leaqi_torch.heuristics.rules import apply_rules
from leaqi_torch.metrics import Run
from leaqi_torch.storage.annotation_index import AnnotationIndex
from leaqi_torch.storage.run_directory import ANSWERS, RunDirectory
from leaqi_torch.trainer import Trainer
from leaqi_torch.training.finetuning import Finetuning
from leaqi_torch.training_args import FINETUNING_FIELDS, TrainingArguments
from leaqi_torch.training_data import append_stored_records


def train(
    data: Source,
    *,
    labelled: Source | None = None,
    dev: Source | None = None,
    test: Source | None = None,
    out: str | Path | None = None,
    heuristics: Sequence[Heuristic] = (),
    expert: Expert | None = None,
    encoder: Any = None,
    finetune: bool | Finetuning | None = None,
    **arguments: Any,
) -> Run:
    """Run a `Trainer`. ``arguments`` are fields of `TrainingArguments`, such as ``budget``."""
    if isinstance(finetune, Finetuning):
        plan = {name: getattr(finetune, field, None) for name, field in FINETUNING_FIELDS.items()}
        arguments, finetune = plan | arguments, True
    args = TrainingArguments(output_directory=out, finetune=finetune, **arguments)
    inputs: Any = {"eval_dataset": dev, "test_dataset": test, "labelled_dataset": labelled}
    inputs |= {"expert": expert, "heuristics": heuristics}
    return Trainer(encoder, args, train_dataset=data, **inputs).train()


def example_folder() -> Path:
    """The directory of ``train.tsv``, ``test.tsv`` and ``gazetteer.tsv``; all are model-written."""
    return Path(str(files("leaqi_torch.example")))


def demo(*, out: str | Path | None = None, encoder: Any = None, device: str = "auto") -> Run:
    """Train on the example corpus."""
    example = example_folder()
    options = {"out": out, "encoder": encoder, "device": device, "budget": 200, "eval_at": [0, 50]}
    heuristics = [Gazetteer.read(example / "gazetteer.tsv")]
    return train(example / "train.tsv", test=example / "test.tsv", heuristics=heuristics, **options)


class LabelCount(NamedTuple):
    name: str
    answers: int
    """Queries whose answer has this label."""
    words: int
    """Words that have it from an answer or from the data."""
    description: str


class LabelTable(list[LabelCount]):
    def __str__(self) -> str:
        width = max(len(name) for name in ["label", *(row.name for row in self)])
        lines = [f"{r.name:{width}}  {r.answers:7,}  {r.words:7,}  {r.description}" for r in self]
        return "\n".join([f"{'label':{width}}  answers    words", *map(str.rstrip, lines)])


def project_labels(
    folder: str | Path, *, rename: Mapping[str, str] | None = None, drop: Iterable[str] = ()
) -> LabelTable:
    """Return a project's labels, after any changes. Renaming to an existing label merges the two.

    A dropped label's annotations stay in the store, and renaming it restores them.
    """
    renames, drops = dict(rename or {}), [drop] if isinstance(drop, str) else list(drop)
    if not Path(folder, ANSWERS).is_file():
        raise LeaqiError(f"{folder} holds no {ANSWERS}. Give the --out directory of a run.")
    with RunDirectory(folder, resume=True) as directory:
        directory.commit()
        if (names := renames | dict.fromkeys(drops)) and names != directory.interrupted_change:
            directory.change_labels(renames, drops)
        store, schema = directory.store, directory.store.read_schema()
        corpus = append_stored_records(Corpus.from_sentences([]), store, schema, WordSplitter())
        labels = AnnotationIndex(store, corpus, schema).labels
    asked = (answer.tag for answer in labels.answers.values() if answer.kind is Kind.ASKED)
    answers = Counter(map(schema.get_label, asked))
    words = Counter(map(schema.get_label, schema.tagset.names(labels.tags)))
    rows = schema.descriptions.items()
    return LabelTable(LabelCount(name, answers[name], words[name], text) for name, text in rows)


MIN_SAMPLE_WORDS, SAMPLE_WORDS = 100, 20_000


def tag_source(
    source: Source | list[str],
    labels: Any = None,
    heuristics: Sequence[Heuristic] = (),
    *,
    read: ReadOptions | None = None,
    threshold: float | None = None,
    cover: bool = False,
    **train_options: Any,
) -> Iterator[Tagged]:
    """Like `Tagger.stream`, with a tagger that `train` fits to the first batch of ``source``.

    Binding rules without ``labels`` need no model, and give exactly their matches.
    """
    source = corpus_from_texts(source) if isinstance(source, list) else source
    batches = read_batches(source, read, words=SAMPLE_WORDS)
    if not (sample := next(batches, None)):
        raise LeaqiError("The source holds no words to tag.")
    if labels is None and heuristics and all(isinstance(h, BindingRules) for h in heuristics):
        yield from (_tag_by_rules(heuristics, batch) for batch in chain([sample], batches))
        return
    training_corpus = sample
    if all(map(is_portable, heuristics)):  # then they can run on any text, and at prediction
        train_options = {"heuristic_feature": "all" if heuristics else "auto"} | train_options
        if len(sample) < MIN_SAMPLE_WORDS:  # too few to fit on, so example sentences are added
            examples = next(read_batches(example_folder() / "train.tsv", words=1000))
            training_corpus = corpus_from_texts([*sample.texts, *examples.texts])
    run = train(training_corpus, labels=labels, heuristics=heuristics, budget=0, **train_options)
    for batch in chain([sample], batches):
        yield from run.tagger.stream(batch, threshold=threshold, cover=cover)


def _tag_by_rules(rules: Sequence[Any], corpus: Corpus) -> Tagged:
    tagset = TagSet(tuple(sorted({label for rule in rules for label in rule.labels})))
    corpus, ids = apply_rules(rules, corpus, tagset)
    return Tagged(replace(corpus, tags=tagset.names(ids.clip(0))), tagset, (ids > 0) * 1.0)

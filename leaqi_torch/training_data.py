"""A run's data set, read and validated before any long work starts."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import compress, pairwise
from pathlib import Path
from typing import Any, Self, TypeGuard

import numpy as np
from numpy.typing import NDArray

from leaqi_torch.active_learning.problem import Problem
from leaqi_torch.corpus import (
    Corpus,
    ReadOptions,
    Source,
    TagSet,
    WordSplitter,
    available_splits,
    corpus_from_texts,
    read_corpus,
    resplit,
)
from leaqi_torch.corpus.excerpts import concatenate_corpora
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.scores import gold_tagset
from leaqi_torch.experts import GoldExpert, Kind, parse_labels
from leaqi_torch.heuristics import (
    BindingRules,
    ColumnHeuristic,
    Heuristic,
    LanguageModelHeuristic,
    RandomHeuristic,
    from_json,
    is_portable,
    relabelled,
    to_json,
)
from leaqi_torch.heuristics.base import get_name
from leaqi_torch.heuristics.language_model import DEFAULT_SENTENCES, Replies
from leaqi_torch.heuristics.portable import KINDS, get_kind
from leaqi_torch.modeling.checkpoint import list_backbone_copies
from leaqi_torch.modeling.encoder import Encoder, choose_encoder, format_backbone
from leaqi_torch.storage.annotation_index import Answer, TokenLocator
from leaqi_torch.storage.annotation_store import AnnotationStore
from leaqi_torch.storage.label_schema import MAX_TAG_COUNT, LabelSchema, build_missing_label_error
from leaqi_torch.storage.run_directory import ProjectState, RunDirectory
from leaqi_torch.text_pool import PoolConfig, PoolSampler, TextPool
from leaqi_torch.training_args import Labels, TrainingArguments

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingData:
    """Its labels have the project's current names."""

    corpus: Corpus
    labelled: Corpus | None
    """More text, whose labels cost no queries."""
    held_out: dict[str, Corpus]
    """``test`` and ``dev``, in that order, where there are any."""
    schema: LabelSchema
    splitter: WordSplitter
    heuristics: tuple[Heuristic, ...]
    language_model: dict[str, Any] | None
    """The ``model`` that is among the heuristics, and its ``budget`` in sentences."""
    pool: TextPool | None = None
    is_current: NDArray[np.bool_] | None = None
    """[record], after `add_project`: whether this run was given it. The others only teach."""
    problem: Problem | None = None
    """The encoded corpus, if several runs share it."""

    @classmethod
    def read(
        cls,
        data: Source,
        args: TrainingArguments | None = None,
        heuristics: Sequence[Heuristic] = (),
        gold: GoldExpert | None = None,
        store: AnnotationStore | None = None,
        *,
        labelled: Source | None = None,
        dev: Source | None = None,
        test: Source | None = None,
    ) -> Self:
        """Read the sources for the project in ``store``, or for a new one."""
        args = args or TrainingArguments()
        state = ProjectState.read(store) if store else ProjectState()
        options = args.read or ReadOptions()
        if state.splitter is not None and not options.splitter:
            options = replace(options, splitter=WordSplitter.from_json(state.splitter))
        corpus = _read_source(data, options, "train")
        if gold and (tags := list(gold.get_tags(corpus))) != corpus.tags:
            corpus = replace(corpus, tags=tags)
        splitter = options.splitter or WordSplitter.fit(corpus)
        options, corpora = replace(options, splitter=splitter), {"train": corpus}
        if labelled is not None:
            corpora["labelled"] = extra = _read_source(labelled, options, "train")
            if not any(extra.tags or ()):
                raise LeaqiError(f"{extra.reading.source} has no labels. See `leaqi inspect`.")
        corpora |= _read_held_out(data, {"test": test, "dev": dev}, args, options)
        resolver = _LabelResolver(store, corpus, args)
        corpora, heuristics = resolver.resolve(corpora, heuristics)
        corpora = {role: resplit(corpus, splitter) for role, corpus in corpora.items()}
        heuristics = _merge_heuristics(heuristics, corpus, state, args)
        language_model = None
        for model in filter(is_language_model, heuristics):
            budget = (state.language_model or {}).get("budget", DEFAULT_SENTENCES)
            given = getattr(model, "budget", None)
            language_model = {"model": model.model, "budget": budget if given is None else given}
        return cls(
            language_model=language_model,
            corpus=corpora.pop("train"),
            labelled=corpora.pop("labelled", None),
            held_out=corpora,
            schema=resolver.schema,
            splitter=splitter,
            heuristics=heuristics,
        )

    @property
    def tagset(self) -> TagSet:
        return self.schema.tagset

    @property
    def has_heuristic(self) -> bool:
        return any(not isinstance(heuristic, BindingRules) for heuristic in self.heuristics)

    def add_project(
        self,
        directory: RunDirectory,
        encoder: Encoder,
        config: PoolConfig,
        budget: int | None,
        is_simulated: bool,
    ) -> Self:
        """Have the project remember this data, draw a pool from a large text, and append the stored
        records that the data lacks. Its labels are stored as given, unless ``is_simulated``."""
        corpus, pool, schema, store = self.corpus, None, self.schema, directory.store
        store.write_schema(schema)
        directory.update_state(
            encoder=encoder.to_json(),
            splitter=self.splitter.to_json(),
            heuristics=[to_json(h) for h in self.heuristics if is_portable(h)],
            unsaved_heuristics=_list_unsaved(self.heuristics),
            language_model=self.language_model,
        )
        for given in filter(None, [self.labelled, None if is_simulated else corpus]):
            if tags := given.tags:
                locator, bounds = TokenLocator(store, given, schema), given.record_word_offsets
                has_tags = (given is self.labelled or any(tags[a:b]) for a, b in pairwise(bounds))
                store.delete_annotations(Kind.GIVEN, set(compress(locator.record_keys, has_tags)))
                locator.write_annotations(locator.encode_gold(given, range(len(given)), Kind.GIVEN))
        if size := config.get_size(len(corpus), budget):
            sampler = PoolSampler(config, schema, self.heuristics, encoder)
            annotated = {text: copy_count for _, text, _, copy_count in store.read_texts()}
            needs_gold = is_simulated and any(corpus.tags or ())
            corpus, pool = sampler.draw_pool(corpus, size, annotated, needs_gold)
        record_count = corpus.record_count
        corpus = append_stored_records(corpus, store, schema, self.splitter)
        texts = set(self.labelled.texts if self.labelled else ())
        is_current = np.array([r < record_count or t in texts for r, t in enumerate(corpus.texts)])
        return replace(self, corpus=corpus, pool=pool, is_current=is_current)


def append_stored_records(
    corpus: Corpus, store: AnnotationStore, schema: LabelSchema, splitter: WordSplitter
) -> Corpus:
    """Return ``corpus`` followed by the annotated records that it lacks, which are unlabelled."""
    locator = TokenLocator(store, corpus, schema)
    if not (missing := locator.read_missing_records(lambda t: corpus_from_texts(t, splitter))):
        return corpus
    return concatenate_corpora(corpus, missing)


def load_encoder(
    model: Any, args: TrainingArguments, corpus: Corpus, state: ProjectState, directory: Path | None
) -> Encoder:
    """Return the encoder that ``model`` is, has or names, or else the project's at its commit."""
    if isinstance(encoder := getattr(model, "encoder", model), Encoder):
        return encoder
    options: dict[str, Any] = {"device": args.device, "precision": args.precision}
    entries = [dict(e) for e in (state.encoder or {}).get("backbones", [state.encoder]) if e]
    names = ",".join(format_backbone(e.get("name", ""), e.get("layer_count")) for e in entries)
    given = ",".join(map(str, model)) if isinstance(model, list | tuple) else str(model or names)
    if not names or given != names:
        return Encoder(model or choose_encoder(corpus), **options)
    is_pretrained = not (state.finetuned or state.arguments.get("finetune"))
    copies = list_backbone_copies(directory) if directory and is_pretrained else []
    for entry, copy in zip(entries, copies, strict=False):
        if copy and "revision" not in entry and not Path(entry["name"]).is_dir():
            entry["name"] = str(copy)
    return Encoder.from_json({"backbones": entries}, **options)


def read_descriptions(labels: Labels) -> dict[str, str]:
    """Return descriptions by name. A string or a path is read as ``--labels`` is."""
    if isinstance(labels, str | Path):
        return parse_labels(str(labels))
    names = labels.labels if isinstance(labels, TagSet) else labels
    return {name.strip(): labels[name] if isinstance(labels, Mapping) else "" for name in names}


def is_language_model(heuristic: Heuristic) -> TypeGuard[LanguageModelHeuristic | Replies]:
    return isinstance(heuristic, LanguageModelHeuristic | Replies)


def _list_unsaved(heuristics: Sequence[Heuristic]) -> list[str]:
    """Return the names of the heuristics of which a project can keep nothing."""
    in_store = ColumnHeuristic, LanguageModelHeuristic, Replies
    return [get_name(h) for h in heuristics if not (is_portable(h) or isinstance(h, in_store))]


def _read_source(source: Source, options: ReadOptions, split: str) -> Corpus:
    corpus = read_corpus(source, options, split=split)
    logger.info("%s", corpus.reading)
    for change, count in corpus.reading.adjustments.items():
        logger.info("%s: %s: %s", corpus.reading.source, change, f"{count:,}")
    return corpus


def _read_held_out(
    data: Source, sources: dict[str, Source | None], args: TrainingArguments, options: ReadOptions
) -> Iterator[tuple[str, Corpus]]:
    """A role without a source takes that split of ``data``, if there is one."""
    splits = () if options.split else available_splits(data, options)
    for role, name in ("test", args.test_split), ("dev", args.dev_split):
        source = sources[role]
        is_requested = source is not None or name is not None
        if is_requested or role in splits:
            source = data if source is None else source
            corpus = _read_source(source, replace(options, split=name), role)
            if is_requested or any(corpus.tags or ()):
                yield role, corpus
            else:
                logger.info("The %s split has no labels, so it is not scored.", role)


def _merge_heuristics(
    given: Sequence[Heuristic], corpus: Corpus, state: ProjectState, args: TrainingArguments
) -> tuple[Heuristic, ...]:
    """Add the project's saved heuristics, except those of a kind that is ``given``."""
    merged = list(given)
    language_model_count = sum(isinstance(h, LanguageModelHeuristic) for h in given)
    if language_model_count > 1:
        raise LeaqiError("Only one language model can be a heuristic at a time.")
    if not args.forget_heuristics:
        missing = [name for name in state.unsaved_heuristics if name not in map(get_name, given)]
        if len(missing) > len(set(_list_unsaved(given)) - set(state.unsaved_heuristics)):
            raise LeaqiError(
                f"The earlier run used {missing[0]} as a heuristic, which a project cannot save. "
                "Give it again, or continue without the earlier heuristics: --forget-heuristics."
            )
        if saved := [data for data in state.heuristics if data["kind"] not in map(get_kind, given)]:
            later = KINDS[KINDS.index(saved[0]["kind"]) + 1 :]  # they precede these kinds
            index = next((i for i, h in enumerate(given) if get_kind(h) in later), len(given))
            merged[index:index] = [from_json(data, device=args.device) for data in saved]
        if state.language_model and not language_model_count:
            merged.append(Replies(state.language_model["model"], {}))
    is_replaced = any(isinstance(h, ColumnHeuristic | RandomHeuristic) for h in given)
    if corpus.heuristic_tags and not is_replaced:
        merged.append(ColumnHeuristic())
    return tuple(merged)


class _LabelResolver:
    """Builds a run's label schema, and translates each source's names into the current ones."""

    def __init__(
        self, store: AnnotationStore | None, corpus: Corpus, args: TrainingArguments
    ) -> None:
        self.schema = schema = store.read_schema() if store else LabelSchema()
        self._args, self._given = args, read_descriptions(args.labels or ())
        annotations = [*store.read_annotations(Kind.GIVEN), *store.read_answers()] if store else []
        get_label = schema.get_label
        self._answered = {get_label(schema.tags.get(a.tag)) or "" for a in annotations} - {""}
        self._overlap: list[tuple[str | None, str | None, Answer]] = []
        """The label in the data and the stored label, for each word that has both."""
        if store and annotations and corpus.tags:
            for answer in TokenLocator(store, corpus, schema).decode(annotations):
                if tag := corpus.tags[answer.position]:
                    self._overlap.append((get_label(tag), get_label(answer.tag), answer))
        former = {old: schema.names[i - 1] for old, i in schema.former_ids.items()}
        renamed = ((old, new) for old, new, _ in self._overlap if old in former)
        votes = ((new == former[old]) - (new == old) for old, new in renamed)
        obsolete = (former.keys() - schema.ids.keys()) & {*self._given, *TagSet.of(corpus).labels}
        self._has_former_names = sum(votes) > 0 or bool(obsolete)
        self._reused = [old for old, new in former.items() if old != new and old in schema.ids]
        self._fingerprints: list[str] = []

    def resolve(
        self, corpora: dict[str, Corpus], heuristics: Sequence[Heuristic]
    ) -> tuple[dict[str, Corpus], list[Heuristic]]:
        labels, source = self._args.labels, corpora["train"].reading.source
        roles = [r for r in ("train", "labelled") if r in corpora and any(corpora[r].tags or ())]
        has_rules = any(isinstance(heuristic, BindingRules) for heuristic in heuristics)
        if not (labels or roles or self.schema.names or has_rules):
            raise LeaqiError(f"{source} has no labels. Name them, as in --labels A,B.")
        is_new = roles and not self.schema.names
        spans = TagSet.of(corpora[roles[0]]).spans if is_new else self.schema.spans
        spans = labels.spans if isinstance(labels, TagSet) else spans and not self._args.plain_tags
        if self._answered and spans != self.schema.spans:
            raise LeaqiError("A run cannot change between spans and plain tags. Use --overwrite.")
        self.schema = replace(self.schema, spans=spans)
        corpora = {
            role: self._bind(c.reading.source, [c.tags, c.heuristic_tags]).corpus(c)
            for role, c in corpora.items()
        }
        in_data = sorted({label for role in roles for label in TagSet.of(corpora[role]).labels})
        if labels:
            changes = self._bind("--labels", sorted(self._given.items()))
            self.schema = self.schema.declare_labels(self._given, changes, self._answered)
        elif not self.schema.descriptions.keys() >= set(in_data):  # new text may lack some
            given = dict.fromkeys(in_data, "")
            self.schema = self.schema.declare_labels(given, Relabelling({}), self._answered)
        for _, label, answer in () if labels else self._overlap:
            is_gold = answer.entry and answer.author in (GoldExpert.name, None)
            if is_gold and label and label not in in_data:
                raise build_missing_label_error(label)  # it was merged away in the data
        declared, resolved = TagSet(tuple(self.schema.declared), spans), []
        for heuristic in heuristics:
            name = get_name(heuristic)
            changes = self._bind(name, to_json(heuristic) if is_portable(heuristic) else name)
            resolved.append(heuristic := relabelled(heuristic, changes, declared))
            ruled = heuristic.labels if isinstance(heuristic, BindingRules) else ()
            added = {label: "" for label in ruled if label not in self.schema.descriptions}
            self.schema = self.schema.add_labels(added)
        for fingerprint in self._fingerprints:  # now with the labels that this run added
            self.schema, _ = self.schema.bind_source(fingerprint, self._has_former_names)
        _validate_labels(corpora, self.schema.tagset)
        return corpora, resolved

    def _bind(self, name: str, content: object) -> Relabelling:
        fingerprint = sha256(json.dumps(content).encode()).hexdigest()[:16]
        _, changes = self.schema.bind_source(fingerprint, self._has_former_names)
        if self._reused and fingerprint not in self.schema.source_ids:
            readings = ", ".join(f"{old} as {changes.label(old)}" for old in self._reused)
            logger.warning("Label names were reused. In %s, reading %s.", name, readings)
        self._fingerprints.append(fingerprint)
        return changes


def _validate_labels(corpora: dict[str, Corpus], tagset: TagSet) -> None:
    source = corpora["train"].reading.source
    if len(tagset) > MAX_TAG_COUNT:
        raise LeaqiError(
            f"{source} has {len(tagset):,} tags, and the limit is {MAX_TAG_COUNT:,}. "
            "Check the label column with `leaqi inspect`."
        )
    if not tagset.labels:
        logger.warning("%s has no spans at all, so the tagger will find none.", source)
    for role, corpus in corpora.items():
        if role in ("test", "dev"):
            gold_tagset(corpus, tagset)
            continue
        spans = corpus.gold_spans if corpus.has_source_spans else []
        in_spans = (f"B-{span.label}" for record in spans for span in record)
        if unknown := {*(corpus.tags or ()), *in_spans} - {*tagset.tags, None}:
            raise LeaqiError(
                f"{corpus.reading.source} has the tag {min(map(str, unknown))}, which the labels "
                f"{', '.join(tagset.labels)} do not cover. Add its label to --labels."
            )

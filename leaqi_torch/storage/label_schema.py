"""A project's labels. Annotations refer to them by id, so a name is only an attribute."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from leaqi_torch.corpus import TagSet
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.errors import LeaqiError

MAX_TAG_COUNT = 2000
NO_LABEL = 0
"""The label id of text that is confirmed to be outside every span."""

EncodedTag = tuple[int | None, bool]
"""A label id, and whether the word continues a span."""


@dataclass(frozen=True, kw_only=True)
class LabelSchema:
    names: Sequence[str] = ()
    """Label ``i`` is named ``names[i - 1]``. Merged labels share a name; no id is reused."""
    descriptions: Mapping[str, str] = field(default_factory=dict)
    """The active labels. New ones go last, so that existing tags keep their numbers."""
    dropped: Sequence[str] = ()
    dropped_descriptions: Mapping[str, str] = field(default_factory=dict)
    spans: bool = True
    declared: Sequence[str] = ()
    """The labels that a command or its data named, unlike those added on the page."""
    declared_descriptions: Mapping[str, str] = field(default_factory=dict)
    """The descriptions that a command last gave, under the names that it used."""
    former_ids: Mapping[str, int] = field(default_factory=dict)
    """The label that first had each name that was later changed."""
    source_ids: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    """By the fingerprint of a data set, heuristic or label list: what its names meant."""

    @cached_property
    def tagset(self) -> TagSet:
        return TagSet(tuple(self.descriptions), self.spans)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {name: label_id for label_id, name in enumerate(self.names, 1)}

    def get_label(self, tag: str | None) -> str | None:
        if not (tag and self.spans):
            return tag
        return None if tag == "O" else tag[2:] if tag[:2] in ("B-", "I-") else tag

    def encode_tag(self, tag: str | None) -> EncodedTag:
        if tag == "O" and self.spans:
            return NO_LABEL, False
        return self.ids.get(self.get_label(tag) or ""), self.spans and (tag or "")[:2] == "I-"

    @cached_property
    def tags(self) -> dict[EncodedTag, str]:
        """The inverse of `encode_tag`. The words of a dropped span are ``O``."""
        tags: dict[EncodedTag, str] = {(NO_LABEL, False): "O"}
        for label_id, name in enumerate(self.names, 1):
            for continues, prefix in enumerate(("B-", "I-")):
                if name in self.descriptions:
                    tags[label_id, bool(continues)] = prefix * self.spans + name
                elif name in self.dropped and self.spans:
                    tags[label_id, bool(continues)] = "O"
        return tags

    def add_labels(self, descriptions: Mapping[str, str]) -> Self:
        """Set these descriptions. New labels are added, and dropped ones are restored."""
        kept = {name: self.dropped_descriptions.get(name, "") for name in self.dropped}
        descriptions = {name: text or kept.get(name, "") for name, text in descriptions.items()}
        return replace(
            self,
            names=[*self.names, *(name for name in descriptions if name not in self.ids)],
            descriptions={**self.descriptions, **descriptions},
            dropped=[name for name in self.dropped if name not in descriptions],
        )

    def bind_source(self, fingerprint: str, has_former_names: bool) -> tuple[Self, Relabelling]:
        """Return the schema that remembers a source, and the translation of that source's names.

        A known source keeps its meaning. In a new one, a name that has passed from one label to
        another means the earlier label only if ``has_former_names``.
        """
        former = self.former_ids
        ids = {**former, **self.ids, **(former if has_former_names else {})}
        ids |= self.source_ids.get(fingerprint, {})
        current = {name: self.names[label_id - 1] for name, label_id in ids.items()}
        targets = {old: None if new in self.dropped else new for old, new in current.items()}
        changes = Relabelling({old: new for old, new in targets.items() if old != new}, self.spans)
        return replace(self, source_ids={**self.source_ids, fingerprint: ids}), changes

    def declare_labels(
        self, given: Mapping[str, str], changes: Relabelling, answered: Collection[str]
    ) -> Self:
        """Apply a command's full label list. A description wins only if the list changed it."""
        declared = changes.labels(given)
        removed = [name for name in self.declared if name not in declared]
        if lost := [name for name in removed if name in answered]:
            raise build_missing_label_error(lost[0], [n for n in declared if n not in self.ids])
        kept = {name: text for name, text in self.descriptions.items() if name not in removed}
        updates = {name: kept.get(name, "") for name in declared}
        for name, text in given.items():
            label = changes.label(name)
            is_new = label not in kept or text != self.declared_descriptions.get(name)
            if label and text and is_new:
                updates[label] = text
        last_given = {**self.declared_descriptions, **{k: v for k, v in given.items() if v}}
        schema = replace(self, declared=declared, declared_descriptions=last_given)
        return replace(schema, descriptions=kept).add_labels(updates)

    def change_labels(self, renames: Mapping[str, str], drops: Collection[str]) -> Self:
        """Apply all ``renames`` at once, so that swaps and chains work. Equal names merge."""
        schema = self.add_labels({name: "" for name in renames if name in self.dropped})
        active = schema.descriptions
        for name in (*renames, *drops):
            if name not in active:
                raise LeaqiError(f"There is no label {name}, only {', '.join(active)}.")
        for old, new in renames.items():
            if {old, new} & {*drops, *schema.dropped}:
                raise LeaqiError(
                    f"{old}={new} involves a dropped label, whose answers are kept under its name. "
                    "Choose another name."
                )
        changes = Relabelling({**renames, **dict.fromkeys(drops)})
        if not (labels := changes.labels(active)):
            raise LeaqiError("At least one label must stay.")
        moved = {changes.label(name): text for name, text in active.items() if text}
        moved |= {name: text for name, text in active.items() if text and name not in renames}
        return replace(
            schema,
            names=[renames.get(name, name) for name in schema.names],
            descriptions={name: moved.get(name, "") for name in labels},
            dropped=[*schema.dropped, *drops],
            dropped_descriptions={**schema.dropped_descriptions, **{n: active[n] for n in drops}},
            declared=changes.labels(schema.declared),
            former_ids={**{name: schema.ids[name] for name in renames}, **schema.former_ids},
        )


def build_missing_label_error(label: str, new_labels: Sequence[str] = ()) -> LeaqiError:
    return LeaqiError(
        f"The run has answers for the label {label}, which these labels lack. If it has a new "
        f"name, first run `leaqi labels DIR --rename {label}={[*new_labels, 'NEW'][0]}`; to remove "
        f"it, `leaqi labels DIR --drop {label}`. To keep it, list every label in --labels."
    )

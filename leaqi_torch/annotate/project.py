"""Changes to the project that the page may make: its labels, the size of its check, and its end."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from leaqi_torch.annotate.queue import QuestionQueue
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.labels import get_case_warning, validate_label
from leaqi_torch.storage.label_schema import MAX_TAG_COUNT
from leaqi_torch.storage.run_directory import LABEL_FILES, METRICS

_CHECK_GROWTH = 30  # sentences


def add_label(queue: QuestionQueue, name: str, description: str) -> str:
    ((name, description),) = validate_label(name, description).items()
    with _change_project(queue, keeps_cards=True):
        schema = queue.expert.index.schema
        if name in schema.descriptions:
            raise LeaqiError(f"There is a label {name} already.")
        if len(schema.tagset) + 2 > MAX_TAG_COUNT:
            raise LeaqiError(f"There can be at most {MAX_TAG_COUNT:,} tags.")
        queue.expert.session.set_schema(schema.add_labels({name: description}))
    return get_case_warning(name, schema.tagset.labels) or f"Added {name}."


def edit_label(queue: QuestionQueue, old: str, name: str, description: str) -> str:
    """Giving it another label's name merges it into that one, which keeps its description."""
    name, description, expert = " ".join(name.split()), description.strip(), queue.expert
    with _change_project(queue, keeps_cards=name == old):
        labels = expert.index.schema.tagset.labels
        note = _change_labels(queue, {old: name}, []) if name != old or old not in labels else ""
        if name != old and name in labels:
            return f"Merged {old} into {name}.{note}"
        expert.session.set_schema(expert.index.schema.add_labels({name: description}))
    return (get_case_warning(name, set(labels) - {old}) or f"Saved {name}.") + note


def drop_label(queue: QuestionQueue, name: str) -> str:
    with _change_project(queue, keeps_cards=False):
        note = _change_labels(queue, {}, [name])
    return f"Dropped {name}. Adding it again brings its answers back.{note}"


def _change_labels(queue: QuestionQueue, renames: dict[str, str], drops: list[str]) -> str:
    """Returns a note on the results of an earlier Finish, if there are any."""
    directory = queue.expert.trainer.directory
    changes = directory.change_labels(renames, drops)
    queue.expert.session.set_schema(directory.store.read_schema(), changes)
    note = " The saved score and labelled text are out of date until the next Finish."
    return note if (directory.root / METRICS).exists() else ""


def grow_check(queue: QuestionQueue) -> str:
    with _change_project(queue, keeps_cards=True):
        session = queue.expert.session
        added_count = min(_CHECK_GROWTH, session.find_reservable()[1])
        session.reserve_sentences(len(session.index.check_sentences) + added_count)
    return f"Reserved {added_count} more sentences."


@contextmanager
def _change_project(queue: QuestionQueue, *, keeps_cards: bool) -> Iterator[None]:
    with queue.expert.pause_training(), queue.lock_for_writing():
        yield
        if not keeps_cards:
            queue.epoch = secrets.token_hex(8)
            for tab in queue.tabs.values():
                tab.card = None


def request_finish(queue: QuestionQueue, format: str, finetune: bool) -> None:
    if format not in LABEL_FILES:
        raise LeaqiError(f"The format is one of {', '.join(LABEL_FILES)}, not {format!r}.")
    with queue.lock_for_writing():
        expert = queue.expert
        expert.trainer.args = replace(expert.trainer.args, label_formats=["dataset", format])
        expert.should_finetune, expert.finish_error, expert.phase = finetune, "", "finishing"


def stop_finetuning(queue: QuestionQueue) -> None:
    queue.expert.should_finetune = False

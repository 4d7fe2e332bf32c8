"""Options that several commands share, and help that lists them by topic."""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import wraps
from typing import Any

import click

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]
COUNT, POSITIVE = click.IntRange(0), click.IntRange(1)
_SECTIONS = {
    "Main options": "train out labels budget test methods",
    "Who answers, if not the data's labels": "expert-*",
    "The page": "host port allow-host no-browser check-sentences",
    "Resuming": "resume overwrite labelled",
    "Heuristics": "rule gazetteer lexicon patterns regex keyphrases *heuristic*",
    "Scoring": "dev dev-split test-split eval-at seeds report-to",
    "Reading the data": "columns *-column *-names plain-tags abstain encoding config split *-unit",
    "The encoder": "encoder finetune* learning-rate batch-size with-encoder device precision",
    "The learner": "strategy schedule b trust tasting questions-per-sentence answers seed",
    "Other options": "*",
}


class SectionedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        params = self.get_params(ctx)
        records = {p.opts[-1].lstrip("-"): row for p in params if (row := p.get_help_record(ctx))}
        for title, patterns in _SECTIONS.items():
            if names := [name for p in patterns.split() for name in records if fnmatch(name, p)]:
                with formatter.section(title):
                    formatter.write_dl([records.pop(name) for name in dict.fromkeys(names)])


def option(names: str, kind: Any, text: str = "", **settings: Any) -> Decorator:
    """``kind`` is a click type, ``bool`` for a flag, a metavar, or choices joined by ``|``."""
    if isinstance(kind, str):
        settings |= {"type": click.Choice(kind.split("|"))} if "|" in kind else {"metavar": kind}
    else:
        settings |= {"is_flag": True} if kind is bool else {"type": kind}
    if isinstance(kind, click.IntRange):
        settings["metavar"] = "N"
    return click.option(*names.split(), help=text, show_default=True, **settings)


def combine(*decorators: Decorator) -> Decorator:
    return lambda command: (
        decorators[0](combine(*decorators[1:])(command)) if decorators else command
    )


def address_options(usual_port: int) -> Decorator:
    return combine(
        option("--host", "ADDRESS", default="127.0.0.1"),
        option("--port", click.IntRange(0, 65535), f"[default: {usual_port}, or any free one]"),
        option("--allow-host allow_hosts", "NAME", "Another name of this server.", multiple=True),
    )


device_option = option("--device", "auto|cpu|cuda|mps", default="auto")
precision_option = option("--precision", "fast|full", "fast is int8 or bfloat16.", default="fast")
encoder_option = option(
    "--encoder",
    "NAME",
    "Hub ids or directories, joined by commas. NAME:6 runs the lowest six layers.  "
    "[default: by language]",
)
encoder_options = combine(encoder_option, device_option, precision_option)
threshold_option = option(
    "--threshold", float, "Keep spans more probable than this.  [default: the checkpoint's]"
)
seed_option = option("--seed", COUNT, "[default: 0]")
overwrite_option = option("--overwrite", bool, "Replace the earlier output.")

_SOURCE_OPTIONS = {
    "columns": ("ROLES", "Column roles, as in word,heuristic,label; _ skips one."),
    "abstain": ("VALUE", "The value with which the heuristic column abstains."),
    "encoding": ("NAME", "The files' text encoding.  [default: utf-8]"),
    "config": ("NAME", "The configuration of a Hugging Face data set."),
    "split": ("NAME", "The split to read, if the source has several."),
    "word_column": ("NAME", "The column or field with the words or the text."),
    "label_column": ("NAME", "The column or field with the gold labels; _ reads none."),
    "heuristic_column": ("NAME", "The column or field with the heuristic's tags."),
    "label_names": ("TAGS", "Names for integer tags, in order, as in O,B-PER,I-PER."),
    "offset_unit": ("UNIT", "What span offsets count, if in doubt: characters, utf-16, words."),
}


def source_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, which receives them as ``read: ReadOptions``."""

    @wraps(command)
    def with_options(*args: Any, **kwargs: Any) -> Any:
        from leaqi_torch.corpus import ReadOptions

        read = ReadOptions(**{name: kwargs.pop(name) for name in _SOURCE_OPTIONS})
        return command(*args, read=read, **kwargs)

    for name, (metavar, text) in reversed(_SOURCE_OPTIONS.items()):
        click.option(f"--{name.replace('_', '-')}", metavar=metavar, help=text)(with_options)
    return with_options

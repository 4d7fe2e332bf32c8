"""``leaqi inspect``."""

import json
from typing import TYPE_CHECKING

import click

from leaqi_torch.cli.labeller_options import heuristic_options
from leaqi_torch.cli.options import source_options

if TYPE_CHECKING:
    from leaqi_torch.corpus import ReadOptions
    from leaqi_torch.heuristics import Heuristic


@click.command()
@click.argument("source", metavar="SRC")
@source_options
@heuristic_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(source: str, read: "ReadOptions", heuristics: list["Heuristic"], as_json: bool) -> None:
    """Show how a file, directory or data set is read, and how good a heuristic is on it."""
    from leaqi_torch.corpus import TagSet, inspect_corpus, read_corpus
    from leaqi_torch.heuristics import heuristic_ids

    corpus, tags = read_corpus(source, read), None
    if heuristics:
        if not (tagset := TagSet.of(corpus)).labels:
            raise click.UsageError(f"{source} has no gold labels to judge a heuristic by.")
        tags = tagset.names(heuristic_ids(heuristics, corpus, tagset))
    summary = inspect_corpus(corpus, heuristic_tags=tags)
    click.echo(json.dumps(summary.to_json(), indent=2) if as_json else summary)

"""The commands that look after stored work: ``labels``, ``review`` and ``cache``."""

import json
from typing import Any

import click

import leaqi_torch
from leaqi_torch.cli.labeller_options import parse_pairs
from leaqi_torch.cli.options import POSITIVE, encoder_options, option, source_options


@click.command()
@click.argument("run", metavar="DIR")
@option(
    "--rename", "OLD=NEW", "Rename a label, or merge it into another. Repeatable.", multiple=True
)
@option("--drop", "NAME", "Stop using a label. Repeatable.", multiple=True)
def labels(run: str, rename: tuple[str, ...], drop: tuple[str, ...]) -> None:
    """List a run's labels, or change them in its store, heuristics and checkpoint."""
    renames = dict(parse_pairs(rename, "--rename", "OLD=NEW"))
    click.echo(leaqi_torch.project_labels(run, rename=renames, drop=drop))


@click.command()
@click.argument("source", metavar="SRC|DIR")
@option("--data", "SRC", "A project's text, to number its records as there.")
@option("--top", POSITIVE, "List only so many.  [default: 50; all with --json]")
@option("--json as_json", bool, "Print one JSON list.")
@encoder_options
@source_options
def review(source: str, top: int | None, as_json: bool, **arguments: Any) -> None:
    """List the labels most likely to be wrong, in labelled data or a project."""
    findings = leaqi_torch.review_labels(source, **arguments)
    shown = findings[: top or (None if as_json else 50)]
    if as_json:
        click.echo(json.dumps([finding.to_json() for finding in shown], indent=2))
    elif shown:
        click.echo("\n".join(map(str, shown)))
    if len(shown) < len(findings):
        click.echo(f"These are the first of {len(findings):,}. --top lists more.", err=True)
    elif not findings:
        click.echo("No label looks wrong.", err=True)


@click.command()
@option("--clear", bool, "Delete every cached corpus.")
def cache(clear: bool) -> None:
    """Show or clear the cache of encoded corpora."""
    features = leaqi_torch.FeatureCache()
    if clear:
        features.clear()
    sizes = [path.stat().st_size for path in features.list_entries()]
    click.echo(f"path     {features.directory} (LEAQI_CACHE)\ncorpora  {len(sizes)}")
    click.echo(f"size     {sum(sizes) / 1e9:.2f} of {features.limit / 1e9:g} GB (LEAQI_CACHE_GB)")

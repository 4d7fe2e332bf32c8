"""``leaqi evaluate``."""

import json
from typing import Any

import click

from leaqi_torch.cli import options
from leaqi_torch.cli.options import source_options


@click.command()
@click.argument("run", metavar="DIR")
@click.option("--data", metavar="SRC", required=True, help="Labelled data.")
@click.option("--mistakes", is_flag=True, help="List the mistakes by kind, in their context.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--target-coverage",
    type=float,
    metavar="P",
    help="Name the threshold that fully covers this share of gold spans, such as 0.95.",
)
@click.option("--redact", is_flag=True, help="Score the spans that predict --redact replaces.")
@options.threshold_option
@options.device_option
@options.precision_option
@source_options
def evaluate(run: str, mistakes: bool, as_json: bool, **arguments: Any) -> None:
    """Score a checkpoint on labelled data."""
    from leaqi_torch import Tagger, distributed, evaluate

    hardware = {name: arguments.pop(name) for name in ("device", "precision")}
    with distributed(hardware["device"]):
        scores = evaluate(Tagger.load(run, **hardware), **arguments)
    if as_json:
        extra = {"mistakes": [one.to_json() for one in scores.mistakes]} if mistakes else {}
        click.echo(json.dumps(scores.to_json() | extra, indent=2))
    else:
        click.echo(f"{scores.mistakes}\n\n{scores}" if mistakes else scores)

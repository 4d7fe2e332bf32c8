"""The commands that tag text: ``predict``, ``serve`` and ``tag``."""

import os
from functools import wraps
from pathlib import Path
from typing import Any

import click

from leaqi_torch.cli import labeller_options, options
from leaqi_torch.cli.options import Command, source_options

_FORMATS = ["jsonl", "csv", "columns", "doccano", "label-studio", "parquet", "dataset"]


def redact_options(command: Command) -> Command:
    """The command receives ``redact``: a boolean, or the labels to redact."""

    @click.option("--redact", is_flag=True, help="Replace each span with [LABEL]; favours recall.")
    @click.option("--redact-labels", metavar="NAMES", help="Redact only these, as in PER,EMAIL.")
    @wraps(command)
    def run_command(redact: bool, redact_labels: str | None, **arguments: Any) -> None:
        labels = None if redact_labels is None else [*map(str.strip, redact_labels.split(","))]
        command(redact=labels or redact, **arguments)

    return run_command


def output_options(command: Command) -> Command:
    """Write the batches that the command returns. It receives `Tagger.stream`'s options."""

    @click.argument("source", metavar="SRC")
    @click.option("--output", type=Path, metavar="FILE", help="[default: standard output]")
    @click.option("--format", type=click.Choice(_FORMATS), help="[default: by FILE, else jsonl]")
    @click.option("--overwrite", is_flag=True, help="Replace a FILE that leaqi did not write.")
    @click.option(
        "--keyphrases", type=click.IntRange(1), metavar="N", help="Add the N best phrases."
    )
    @redact_options
    @options.threshold_option
    @options.device_option
    @options.precision_option
    @wraps(command)
    def run_command(source: str, output: Path | None, redact: Any, **arguments: Any) -> None:
        from leaqi_torch import distributed, write_tagged
        from leaqi_torch.redaction import redact_batches
        from leaqi_torch.storage.run_directory import check_output_space

        if output and output.exists() and Path(source).exists() and output.samefile(source):
            raise click.UsageError(f"--output would replace the input {source}. Choose another.")
        if output and (output.is_file() or not output.exists()):
            check_output_space(Path(source), output)
        settings = {name: arguments.pop(name) for name in ("format", "keyphrases", "overwrite")}
        with distributed(arguments["device"]):
            batches = command(source=source, cover=bool(redact), **arguments)
            if redact:
                batches = redact_batches(batches, None if redact is True else redact)
            write_tagged(batches, output, **settings)

    return run_command


@click.command()
@click.argument("run", metavar="DIR")
@output_options
@source_options
def predict(run: str, source: str, read: Any, device: str, precision: Any, **settings: Any) -> Any:
    """Tag text with a checkpoint. A plain .txt, or - for standard input, is one text per line.

    Each record keeps its id and other fields. FILE may end in .jsonl, .csv, .parquet or .conll.
    """
    from leaqi_torch import Tagger

    return Tagger.load(run, device=device, precision=precision).stream(source, read, **settings)


@click.command()
@click.argument("run", metavar="DIR")
@options.address_options(usual_port=9090)
@redact_options
@options.threshold_option
@options.device_option
@options.precision_option
def serve(run: str, device: str, precision: Any, **arguments: Any) -> None:
    """Tag texts over HTTP, for your programs and as an ML backend for Label Studio.

    If LEAQI_SERVE_PASSWORD is set, requests must give it by basic authentication.
    """
    from leaqi_torch import Tagger
    from leaqi_torch import serve as serve_tagger

    def print_address(address: str) -> None:
        click.echo('POST {"text": "..."} to /predict at this address. Ctrl-C stops.', err=True)
        click.echo(address)

    tagger = Tagger.load(run, device=device, precision=precision)
    password = os.environ.get("LEAQI_SERVE_PASSWORD")
    serve_tagger(tagger, password=password, on_ready=print_address, **arguments)


@click.command()
@output_options
@labeller_options.label_options
@labeller_options.tag_heuristic_options
@options.encoder_option
@source_options
def tag(**arguments: Any) -> Any:
    """Tag text from label names, rules and heuristics alone, with predict's output."""
    from leaqi_torch.api import tag_source
    from leaqi_torch.heuristics import BindingRules

    yield from tag_source(**arguments)
    labeller_options.report_usage(*(heuristics := arguments["heuristics"]), err=True)
    if arguments["labels"] is None and all(isinstance(h, BindingRules) for h in heuristics):
        return
    message = "This is a rough result from no answers: expect many errors outside the rules."
    click.echo(f"{message} Improve it by answering questions in `leaqi annotate`.", err=True)

"""The commands that train: ``train``, ``annotate``, ``compare`` and ``demo``."""

import shlex
from typing import Any

import click

import leaqi_torch
from leaqi_torch.cli import labeller_options as labellers
from leaqi_torch.cli import options
from leaqi_torch.cli.options import (
    COUNT,
    POSITIVE,
    SectionedCommand,
    combine,
    option,
    source_options,
)

_DEMO_TEXTS = [
    "Ingrid Halvorsen left Telenor last spring to open a bakery in Tromsø.",
    "On Friday, Kwame Adjei told the Harbour Rowing Club that he was moving to Accra.",
    "Has anyone heard from Beatriz since she landed in Buenos Aires?",
]


def _parse_counts(
    context: click.Context, parameter: click.Parameter, value: str | None
) -> list[int]:
    if value and not all(item.strip().isdecimal() for item in value.split(",")):
        raise click.BadParameter(f"expected whole numbers, as in 100,250,1000, not {value!r}.")
    return list(map(int, value.split(","))) if value else []


_common_options = combine(
    option("--test", "SRC", "Labelled data for the score and the curve."),
    option("--trust", float, "Trust the heuristic above this probability.  [default: 0.9]"),
    options.seed_option,
    options.overwrite_option,
    options.encoder_options,
    source_options,
)
_project_options = combine(
    option("--out", "DIR", "The run directory.", required=True),
    option("--resume", bool, "Continue the run that `leaqi train` left in DIR."),
    option("--labelled", "SRC", "More text, with labels that you already have."),
    option("--forget-heuristics", bool, "Leave out the earlier runs' heuristics."),
    option("--plain-tags", bool, "--labels tag single words, as parts of speech do."),
    labellers.project_heuristic_options,
)
_learner_options = combine(
    option("--train data", "SRC", "What to learn from.", required=True),
    option("--dev", "SRC", "Labelled data to report a score on."),
    option("--dev-split", "NAME", "The dev split's name, if unusual."),
    option("--test-split", "NAME", "The test split's name, if unusual."),
    option("--budget", COUNT, "The maximum number of queries."),
    option("--eval-at", "N,N,...", "Also score at these query counts.", callback=_parse_counts),
    option("--schedule", "pool|stream", "Rank the corpus, or read it once.  [default: pool]"),
    option("--answers", "word|span|sentence", "What one query labels.  [default: word]"),
    option("--b", float, "How readily the stream selects a word.  [default: 0.5]"),
    option("--tasting", "stap|skewed|none", "[default: stap]"),
    option("--heuristic-feature", "auto|none|portable|all", "all is needed at prediction too."),
    option("--questions-per-sentence", POSITIVE, "So that fewer are read.  [default: 1]"),
)


def _report_saved(out: str) -> None:
    click.echo(f"Saved in {out}. Try `leaqi predict {shlex.quote(out)} FILE`.", err=True)


@click.command(cls=SectionedCommand)
@combine(_learner_options, _project_options, _common_options, labellers.expert_options)
@option("--strategy", "leaqi|active|dagger|heuristic|sentence", "[default: leaqi, or every label]")
@click.option(
    "--finetune/--no-finetune",
    default=None,
    help="Train the encoder too.  [default: on a GPU with every label]",
)
@option("--finetune-layers", POSITIVE, "Fine-tune only so many top layers.")
@option("--finetune-epochs epoch_count", POSITIVE, "[default: by the amount of text]")
@option("--learning-rate", float, "The encoder's, in fine-tuning.")
@option("--batch-size", POSITIVE, "The size of a fine-tuning step.")
@option("--report-to", click.Choice(["tensorboard"]), "Log losses and scores in DIR/tensorboard.")
@option("--with-encoder", bool, "Copy the encoder into the checkpoint.")
@option("--random-heuristic", bool, "Random tags in place of the heuristic.")
def train(random_heuristic: bool, **arguments: Any) -> None:
    """Train a tagger, asking an expert or the data's gold labels."""
    from leaqi_torch.heuristics import BindingRules, RandomHeuristic

    if random_heuristic:
        rules = [h for h in arguments["heuristics"] if isinstance(h, BindingRules)]
        arguments["heuristics"] = [*rules, RandomHeuristic(arguments["seed"] or 0)]
    try:
        with leaqi_torch.distributed(arguments["device"]):
            click.echo(leaqi_torch.train(**arguments))
    finally:
        labellers.report_usage(*arguments["heuristics"], arguments["expert"])
    _report_saved(arguments["out"])


@click.command(cls=SectionedCommand)
@click.argument("data", metavar="SRC")
@combine(_project_options, _common_options, labellers.label_options, options.address_options(8642))
@option("--check-sentences", COUNT, "Hold out so many.  [default: 200, at most a tenth]")
@option("--answers", "span|sentence", "What Enter saves.  [default: by the sentence's length]")
@option("--finetune", bool, "Preselect fine-tuning in the Finish dialog.", default=None)
@option("--no-browser", bool, "Only print the page's address.")
def annotate(no_browser: bool, **arguments: Any) -> None:
    """Train a tagger by answering its questions in a browser. Run it again to continue."""

    def print_address(address: str) -> None:
        click.echo("Open this address to annotate. Ctrl-C stops, and loses no answer.", err=True)
        click.echo(address)

    try:
        run = leaqi_torch.annotate_corpus(
            **arguments, open_browser=not no_browser, on_ready=print_address
        )
    finally:
        labellers.report_usage(*arguments["heuristics"])
    if run:
        click.echo(run)
        _report_saved(arguments["out"])
    else:
        click.echo("Run the same command to continue; Finish writes the tagger.", err=True)


@click.command(cls=SectionedCommand)
@combine(_learner_options, _common_options, labellers.heuristic_options, labellers.label_options)
@option("--out", "DIR", "The directory for the JSON, the CSV and the report.")
@option("--methods", "NAMES", "[default: leaqi,active+heuristic,active,dagger,heuristic]")
@option("--seeds", POSITIVE, "How many seeds to run, counting from --seed.", default=3)
def compare(**arguments: Any) -> None:
    """Compare methods on labelled data, and write a report."""
    click.echo(leaqi_torch.compare(**arguments))
    if arguments["out"] is not None:
        click.echo(f"Saved in {arguments['out']}. Open report.html there.", err=True)


@click.command()
@combine(
    option("--out", "DIR", "Keep the run here."), options.encoder_option, options.device_option
)
def demo(**arguments: Any) -> None:
    """Train, score and use a tagger on a small example."""
    click.echo("Learning people, places and organisations from a list and a few answers.", err=True)
    click.echo(run := leaqi_torch.demo(**arguments))
    click.echo("\nThe example is model-written: its score is a demonstration, not a result.")
    for prediction in run.tagger(_DEMO_TEXTS):
        spans = (f"\n  {span.label}  {span.score:.2f}  {span.text}" for span in prediction.spans)
        click.echo(f"\n{prediction.text}{''.join(spans)}")

"""The commands ``export`` and ``share``."""

from functools import partial
from pathlib import Path
from typing import Any

import click

import leaqi_torch
from leaqi_torch.cli import options
from leaqi_torch.cli.options import POSITIVE, combine, option, source_options

word_lists_option = option(
    "--word-lists/--no-word-lists", bool, "Include the tagger's lists and rules.", default=True
)


@click.command()
@click.argument("run", metavar="DIR")
@option("--format kind", "onnx|transformers|fast", "[default: transformers with --data, else onnx]")
@option("--out", Path, "A new directory.", metavar="DIR", required=True)
@option("--data", "SRC", "Text to distil on. It needs no labels.")
@option("--test", "SRC", "Labelled data to score tagger and student on.")
@option("--size", "default|smallest", "Of a fast export.")
@option("--student", "NAME", "A Hub id or a directory.  [default: the tagger's own]")
@option("--epochs", POSITIVE, "[default: more on little text]")
@word_lists_option
@combine(options.seed_option, options.overwrite_option, options.device_option, source_options)
def export(
    run: str,
    kind: str | None,
    out: Path,
    word_lists: bool,
    overwrite: bool,
    device: str,
    read: Any,
    **distillation: Any,
) -> None:
    """Write a faster checkpoint, or a model that runs without this package.

    onnx gives the checkpoint's own tags. The others are distilled from it on --data: transformers
    is a standard token classifier, and fast a checkpoint on a smaller encoder.
    """
    given = {name: value for name, value in distillation.items() if value is not None}
    kind = kind or ("transformers" if "data" in given else "onnx")
    if "size" in given and kind != "fast":
        raise click.UsageError("--size is only for --format fast.")
    if given and kind == "onnx":
        raise click.UsageError(f"--{next(iter(given))} is only for --format transformers or fast.")
    if kind == "onnx":
        leaqi_torch.export_onnx(run, out, word_lists=word_lists, overwrite=overwrite)
    elif "data" not in given:
        raise click.UsageError("Give --data, some text like yours for the student to learn on.")
    else:
        distil: Any = leaqi_torch.export_transformers  # which carries no word list
        if kind == "fast":
            distil = partial(leaqi_torch.export_fast, word_lists=word_lists)
        tagger = leaqi_torch.Tagger.load(run, device=device)
        click.echo(distil(tagger, out, read=read, overwrite=overwrite, **given))
    usage = "Use it as any checkpoint." if kind == "fast" else "Its README.md shows how to run it."
    click.echo(f"Saved in {out}. {usage}", err=True)


@click.command()
@click.argument("run", metavar="DIR")
@option("--out", Path, "A new directory.", metavar="DIR")
@option("--hub", "USER/NAME", "A model on the Hugging Face Hub.")
@option("--public", bool, "Let anyone see it on the Hub.")
@word_lists_option
@options.overwrite_option
def share(run: str, out: Path | None, hub: str | None, public: bool, **arguments: Any) -> None:
    """Copy only what prediction needs, with a model card: no answers and no text."""
    if (out is None) == (hub is None) or (public and out):
        raise click.UsageError("Give either --out DIR, or --hub USER/NAME and perhaps --public.")
    if hub is not None:
        click.echo(leaqi_torch.push_to_hub(run, hub, private=not public, **arguments))
    elif out is not None:
        leaqi_torch.export_checkpoint(run, out, **arguments)
        click.echo(f"Saved in {out}. Its README.md says what it holds.", err=True)

"""The ``leaqi`` command. Its modules import the library late, so that ``--help`` is instant."""

import errno
import gc
import io
import logging
import os
import sys
from typing import Any

import click

from leaqi_torch.cli.evaluate import evaluate
from leaqi_torch.cli.export import export, share
from leaqi_torch.cli.inspect import inspect
from leaqi_torch.cli.predict import predict, serve, tag
from leaqi_torch.cli.project import cache, labels, review
from leaqi_torch.cli.train import annotate, compare, demo, train
from leaqi_torch.errors import LeaqiError


class _MessageHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        logger, handler = logging.getLogger("leaqi_torch"), _MessageHandler()
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        gc.set_threshold(200_000)  # importing PyTorch otherwise spends half a second collecting
        # Unbuffered, as under PYTHONUNBUFFERED, a write to a full disk is truncated silently.
        if isinstance(raw := getattr(sys.stdout, "buffer", None), io.RawIOBase):
            buffer = io.BufferedWriter(raw)
            sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, line_buffering=True)
        try:
            return super().invoke(ctx)
        except OSError as error:
            if error.errno in (None, errno.EPIPE):  # click exits quietly on a closed pipe
                raise
            try:
                sys.stdout.flush()
            except OSError:  # the flush at exit would fail too, with a traceback
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            subject = error.filename or "Cannot write the output"
            raise click.ClickException(f"{subject}: {error.strerror}.") from None
        except LeaqiError as error:
            raise click.ClickException(str(error)) from None
        finally:
            logger.removeHandler(handler)


_TRAINING_COMMANDS = [annotate, cache, compare, demo, labels, review, train]


@click.group(
    cls=_CommandGroup,
    commands=[*_TRAINING_COMMANDS, evaluate, export, inspect, predict, serve, share, tag],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="leaqi-torch")
def main() -> None:
    """Train sequence taggers from very few expert answers. Start with `leaqi demo`.

    SRC is a file, a directory or a Hugging Face data set id.
    """

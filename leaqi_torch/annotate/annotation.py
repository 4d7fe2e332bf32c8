"""Annotate a corpus: a `Trainer` whose expert is the page."""

import logging
import os
import re
import secrets
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from leaqi_torch.annotate.app import create_app
from leaqi_torch.annotate.page_expert import PageConfig, PageExpert
from leaqi_torch.annotate.queue import QuestionQueue
from leaqi_torch.corpus import Source
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.labels import get_case_warning, validate_label
from leaqi_torch.heuristics import Heuristic
from leaqi_torch.metrics import Run
from leaqi_torch.storage.run_directory import ANSWERS
from leaqi_torch.trainer import Trainer
from leaqi_torch.training_args import TrainingArguments
from leaqi_torch.training_data import read_descriptions
from leaqi_torch.web import LOOPBACK, bind_socket, format_url, list_host_names, open_server

logger = logging.getLogger(__name__)

_DEFAULT_PORT = 8642
_SHUTDOWN_DELAY = 1.5  # seconds, for the tabs to learn that the run has finished


def annotate_corpus(
    data: Source,
    *,
    out: str | Path,
    host: str = "127.0.0.1",
    port: int | None = None,
    allow_hosts: Sequence[str] = (),
    open_browser: bool = True,
    on_ready: Callable[[str], object] = print,
    **options: Any,
) -> Run | None:
    """Serve the page until someone presses Finish, or return ``None`` when interrupted.

    ``options`` are those of `train`, and ``check_sentences``. Calling it again resumes; only the
    directory of a `train` run needs ``resume``. ``on_ready`` receives the page's address.
    """
    path, names = Path(out, f"{ANSWERS}.address"), list_host_names(host, allow_hosts)
    token, last_port = secrets.token_urlsafe(24), None
    with suppress(OSError, ValueError):  # open tabs continue after a stop or a crash
        stored = re.fullmatch(r"([\w-]{32}) (\d{1,5})", path.read_text(), re.ASCII)
        if stored and not options.get("overwrite"):
            token, last_port = stored[1], int(stored[2])
    if host not in LOOPBACK:
        logger.warning("Other machines can reach this page, and its traffic is not encrypted.")
    with (
        bind_socket(host, port, [last_port, _DEFAULT_PORT]) as listener,
        open_page(data, out=out, **options) as page,
        open_server(create_app(QuestionQueue(page), token, names), listener, threads=8) as poll,
    ):
        path.unlink(missing_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with suppress(OSError), os.fdopen(os.open(path, flags, 0o600), "w") as file:
            file.write(f"{token} {listener.getsockname()[1]}")
        try:
            on_ready(url := f"{format_url(names[0], listener)}/{token}/")
            if open_browser:  # on a thread, because some browsers return only when they are closed
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            while not (page.run or page.error):
                poll()
            path.unlink(missing_ok=True)
            if page.error:
                raise page.error
            deadline = time.monotonic() + _SHUTDOWN_DELAY
            while time.monotonic() < deadline:
                poll()
        except KeyboardInterrupt:
            logger.info("Stopping. Every answer is in %s.", page.index.store.path)
    return page.run


@contextmanager
def open_page(
    data: Source,
    *,
    out: str | Path | None,
    labelled: Source | None = None,
    test: Source | None = None,
    heuristics: Sequence[Heuristic] = (),
    encoder: Any = None,
    check_sentences: int | None = None,
    config: PageConfig | None = None,
    **arguments: Any,
) -> Iterator[PageExpert]:
    """Lock the project, and train in the background until the block ends."""
    args = TrainingArguments(output_directory=out, **arguments)
    if check_sentences is not None and check_sentences < 0:
        raise LeaqiError(f"check_sentences must be 0 or more, not {check_sentences}.")
    for name in read_descriptions(args.labels or ()):
        validate_label(name)
    config = config or PageConfig()
    size = config.max_sentence_size if args.answers in (None, "sentence") else 0
    page = PageExpert(replace(config, max_sentence_size=size))
    inputs: Any = {"labelled_dataset": labelled, "test_dataset": test, "heuristics": heuristics}
    trainer = Trainer(encoder, args, train_dataset=data, expert=page, callbacks=[page], **inputs)
    with trainer.open():
        session = trainer.session
        if not (labels := session.data.tagset.labels):
            raise LeaqiError("The text has no labels. Name them, as in --labels A,B.")
        for index, label in enumerate(labels):
            if warning := get_case_warning(label, labels[:index]):
                logger.warning("%s", warning)
        is_short = np.median(np.diff(session.corpus.sentence_offsets)) <= size
        kind = args.answers or ("sentence" if is_short else "span")
        session.settings = replace(session.settings, answers=kind)
        session.reserve_sentences(check_sentences)
        with page.train_in_background(trainer):
            yield page

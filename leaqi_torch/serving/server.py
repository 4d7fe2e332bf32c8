"""A tagger's JSON API, which is also an ML backend for Label Studio."""

import hashlib
import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import batched, islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from flask import Flask, abort, request
from werkzeug.exceptions import HTTPException

from leaqi_torch import redaction, web
from leaqi_torch.corpus import Prediction
from leaqi_torch.errors import LeaqiError
from leaqi_torch.serving import label_studio
from leaqi_torch.tagger import Tagger

logger = logging.getLogger(__name__)

DEFAULT_PORT = 9090
MAX_REQUEST_BYTES, MAX_TEXTS, MAX_CHARACTERS = 20_000_000, 10_000, 1_000_000  # per request

Json = dict[str, Any]


class Batcher:
    """One thread runs ``predict(texts, *options)`` on all waiting requests with equal options."""

    def __init__(self, predict: Callable[..., list[Prediction]]) -> None:
        self._predict, self._worker = predict, ThreadPoolExecutor(1, "leaqi-tagger")
        self._queue: SimpleQueue[Any] = SimpleQueue()

    def submit(self, texts: Sequence[str], *options: Any) -> Future[list[Prediction]]:
        future: Future[list[Prediction]] = Future()
        self._queue.put((options, (texts, future)))
        self._worker.submit(self._drain_queue)
        return future

    def _drain_queue(self) -> None:
        groups = defaultdict(list)
        for options, job in (self._queue.get() for _ in range(self._queue.qsize())):
            groups[options].append(job)
        for options, jobs in groups.items():
            self._run_batch(jobs, options)

    def _run_batch(self, jobs: list[Any], options: Any) -> None:
        try:
            results = iter(self._predict([text for texts, _ in jobs for text in texts], *options))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0][1].set_exception(error)
            for job in jobs if len(jobs) > 1 else ():  # so that only the faulty request fails
                self._run_batch([job], options)
        else:
            for texts, future in jobs:
                future.set_result(list(islice(results, len(texts))))


def create_app(
    tagger: Tagger,
    *,
    threshold: float | None = None,
    redact: bool | Collection[str] = False,
    hosts: Collection[str] = (),
    password: str | None = None,
) -> Flask:
    """A request's ``threshold`` replaces the server's, and its ``redact`` adds to the server's."""

    def predict_batch(texts: list[str], threshold: float | None, labels: Any) -> list[Prediction]:
        if labels:
            return redaction.redact(tagger, texts, labels, threshold=threshold)
        return tagger(texts, threshold=threshold)

    def predict_texts(texts: Sequence[str], body: Json) -> list[Prediction]:
        limit, labels = body.get("threshold", threshold), set[str]()
        if type(limit) not in (int, float, type(None)):
            raise LeaqiError('"threshold" must be a number.')
        for value in redact, body.get("redact", False):
            if value is not False:
                chosen = None if value is True else value if isinstance(value, Collection) else []
                labels.update(redaction.validate_labels(chosen, tagger.tagset))
        return batcher.submit(texts, limit, frozenset(labels)).result()

    app, batcher = Flask(__name__, static_folder=None), Batcher(predict_batch)
    predict_texts(["Ready."], {})  # loads the encoder, and raises any error before listening
    web.protect_app(app, hosts, MAX_REQUEST_BYTES)
    digest = hashlib.sha256(repr((tagger.tagset.labels, threshold)).encode())
    for weights in tagger.policy.state_dict().values():
        digest.update(weights.cpu().numpy().tobytes())
    version = f"leaqi-{digest.hexdigest()[:8]}"  # Label Studio asks again only if this changes

    @app.before_request
    def authenticate() -> None:
        given = (request.authorization and request.authorization.get("password")) or ""
        if password and not secrets.compare_digest(given.encode(), password.encode()):
            abort(401, "Give the server's password by basic authentication, under any name.")

    @app.get("/")
    @app.get("/health")
    @app.post("/webhook")  # Label Studio reports annotations there, which this server ignores
    def get_health() -> Json:
        return {"status": "UP", "labels": tagger.tagset.labels, "model_version": version}

    @app.post("/setup")
    def set_up_project() -> Json:
        label_studio.parse_controls(_read_body().get("schema"), tagger.tagset.labels)
        return {"model_version": version}

    @app.post("/predict")
    def predict() -> Json:
        match body := _read_body():
            case {"text": text}:
                return predict_texts(_validate_texts([text]), body)[0].to_json()
            case {"texts": list(texts)}:
                predictions = predict_texts(_validate_texts(texts), body)
                return {"predictions": [prediction.to_json() for prediction in predictions]}
            case {"tasks": list(tasks)} if not (redact or body.get("redact")):
                controls = label_studio.parse_controls(
                    body.get("label_config"), tagger.tagset.labels
                )
                rows = [[control.render_text(task) for control in controls] for task in tasks]
                chunks = batched({text for row in rows for text in row}, 100)  # others interleave
                spans = {p.text: p.spans for chunk in chunks for p in predict_texts(chunk, body)}
                results = (label_studio.build_result(controls, row, spans, version) for row in rows)
                return {"results": list(results)}
        raise LeaqiError('Send {"text": "..."}, {"texts": ["..."]} or, without redaction, tasks.')

    @app.errorhandler(HTTPException)
    def format_http_error(error: HTTPException) -> tuple[Json, int, dict[str, str]]:
        challenge = {"WWW-Authenticate": 'Basic realm="leaqi"'} if error.code == 401 else {}
        return {"error": error.description}, error.code or 500, challenge

    @app.errorhandler(LeaqiError)
    def format_user_error(error: LeaqiError) -> tuple[Json, int]:
        logger.warning("Refused a request. %s", error)  # Label Studio shows only the status
        return {"error": str(error)}, 400

    return app


def _read_body() -> Json:
    """The content type is ignored, so that ``curl -d`` works."""
    with suppress(RecursionError):
        if isinstance(body := request.get_json(force=True, silent=True), dict):
            return body
    raise LeaqiError('Send a JSON object, such as {"text": "..."}.')


def _validate_texts(texts: list[Any]) -> list[str]:
    if not all(isinstance(text, str) for text in texts):
        raise LeaqiError("Each text must be a string.")
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        abort(413, f"Send at most {MAX_TEXTS:,} texts and {MAX_CHARACTERS:,} characters at a time.")
    if any(map(label_studio.SURROGATE.search, texts)):
        raise LeaqiError("A text holds half of an emoji (an unpaired \\ud... escape).")
    return texts


def serve(
    tagger: Tagger | str | Path,
    *,
    host: str = "127.0.0.1",
    port: int | None = None,
    allow_hosts: Sequence[str] = (),
    on_ready: Callable[[str], object] = print,
    **options: Any,
) -> None:
    """Answer ``POST /predict`` until Ctrl-C. ``on_ready`` receives the URL.

    ``options`` are ``threshold``, ``redact`` (``True`` or labels) and ``password``.
    """
    names = web.list_host_names(host, allow_hosts)
    with web.bind_socket(host, port, [DEFAULT_PORT]) as listener:
        tagger = tagger if isinstance(tagger, Tagger) else Tagger.load(tagger)
        app = create_app(tagger, hosts=names, **options)
        if host not in web.LOOPBACK:
            advice = "" if options.get("password") else " Set LEAQI_SERVE_PASSWORD."
            logger.warning("Other machines can reach this server, without encryption.%s", advice)
        with web.open_server(app, listener, threads=64) as poll, suppress(KeyboardInterrupt):
            on_ready(web.format_url(names[0], listener))
            while True:
                poll()

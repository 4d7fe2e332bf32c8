"""The page's files and its JSON interface. An action's parameters are its request's fields."""

import inspect
import re
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_args

from flask import Flask, Response, abort, request, send_from_directory
from werkzeug.exceptions import HTTPException

from leaqi_torch.annotate import project, search
from leaqi_torch.annotate.cards import ANONYMOUS_AUTHOR, Json, Mark, build_card_view
from leaqi_torch.annotate.queue import ConflictError, Mode, QuestionQueue, Subject
from leaqi_torch.annotate.status import build_status_view
from leaqi_torch.errors import LeaqiError
from leaqi_torch.storage.annotation_store import Author
from leaqi_torch.web import protect_app

_MAX_REQUEST_BYTES, _MAX_TEXT_LENGTH = 1_000_000, 10_000
# The system's own table can be wrong, and a browser then refuses the file.
_MIME_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_WRITERS: dict[str, Callable[..., str | None]] = {
    "answer": QuestionQueue.answer,
    "skip": QuestionQueue.skip,
    "revise": QuestionQueue.revise,
    "label-one": QuestionQueue.label_mentions,
    "label-all": QuestionQueue.label_phrase,
    "undo": QuestionQueue.undo,
    "redo": QuestionQueue.redo,
    "add-label": project.add_label,
    "edit-label": project.edit_label,
    "drop-label": project.drop_label,
    "grow-check": project.grow_check,
    "finish": project.request_finish,
    "stop-finetuning": project.stop_finetuning,
}
"""Each returns a message, which the reply has beside the new state."""
_READERS: dict[str, Callable[..., Json | None]] = {
    "leave": QuestionQueue.close_tab,
    "context": search.build_context_view,
    "history": search.list_history,
    "mentions": search.list_mentions,
    "similar": search.list_similar,
    "try": search.tag_text,
}


def create_app(queue: QuestionQueue, token: str, hosts: Collection[str] = ()) -> Flask:
    app = Flask(__name__, static_folder=None)
    protect_app(app, hosts, _MAX_REQUEST_BYTES)

    @app.before_request
    def check_token() -> None:
        """Every path begins with the token, so the page needs no cookie."""
        if not secrets.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            advice = "Open the whole address that `leaqi annotate` printed when it last started."
            abort(403, f"This address is incomplete or out of date. {advice} Answers are kept.")

    @app.get(f"/{token}/")
    @app.get(f"/{token}/<name>")
    def send_file(name: str = "index.html") -> Response:
        mimetype = _MIME_TYPES.get(Path(name).suffix)
        return send_from_directory(Path(__file__).with_name("static"), name, mimetype=mimetype)

    @app.post(f"/{token}/api/<action>")
    def run_action(action: str) -> Json:
        name = " ".join(_get_field("who", str).split()) or ANONYMOUS_AUTHOR
        author, expert = Author(name, _get_field("tab", str)), queue.expert
        if action in _READERS:
            return _call_with_fields(_READERS[action], queue, author) or {}
        subject = Subject(_get_field("mode", str), _get_field("focus", str))
        if subject.mode not in get_args(Mode):
            abort(400, f"The mode is one of {', '.join(get_args(Mode))}.")
        is_edited, ranges = _get_field("is_edited", bool), _get_field("revising", list[Mark])
        if action != "state" and _get_field("epoch", str) != queue.epoch:
            raise ConflictError("The server has restarted, or the labels have changed.")
        tab, message = queue.open_tab(author, subject), None
        if action != "state":
            message = _call_with_fields(_WRITERS.get(action) or abort(404), queue, author)
        status, question = build_status_view(expert, author), queue.get_question(tab, is_edited)
        revision = queue.create_revision(*ranges[0][:2]) if ranges else None
        cards = {"question": question, "revision": revision}
        reply: Json = {"status": status, "epoch": queue.epoch, "message": message or ""}
        reply |= {key: card and build_card_view(expert.index, card) for key, card in cards.items()}
        return reply | tab.subject._asdict()

    @app.errorhandler(HTTPException)
    def report_http_error(error: HTTPException) -> tuple[Json | Response, int]:
        if request.method == "GET":  # a person reads this one
            return Response(error.description, mimetype="text/plain"), error.code or 500
        return {"error": error.description}, error.code or 500

    @app.errorhandler(LeaqiError)
    def report_error(error: LeaqiError) -> tuple[Json, int]:
        return {"error": str(error)}, 409 if isinstance(error, ConflictError) else 400

    return app


def _call_with_fields[T](function: Callable[..., T], queue: QuestionQueue, author: Author) -> T:
    given = {"self": queue, "queue": queue, "expert": queue.expert, "author": author}
    parameters = inspect.signature(function).parameters.values()
    return function(*(given.get(p.name) or _get_field(p.name, p.annotation) for p in parameters))


def _get_field(name: str, kind: Any) -> Any:
    """The request spells ``name`` in camel case."""
    try:
        body = request.get_json()
    except RecursionError:
        abort(400, "The request is nested too deeply.")
    name = re.sub("_(.)", lambda match: match[1].upper(), name)
    value: Any = body.get(name) if isinstance(body, dict) else None
    if kind == list[Mark] and type(value) is list:
        return list(map(_parse_mark, value))
    if type(value) is not kind:
        abort(400, f"The request needs a field {name!r} of type {kind.__name__}.")
    if kind is str and len(value) > _MAX_TEXT_LENGTH:
        abort(413, f"The {name} has over {_MAX_TEXT_LENGTH:,} characters.")
    if kind is str and re.search("[\ud800-\udfff]", value):
        abort(400, f"The {name} has an unpaired surrogate.")
    return value


def _parse_mark(item: object) -> Mark:
    match item:
        case {"start": int(start), "end": int(end), "label": str() | None as label}:
            return Mark(start, end, label)
    raise LeaqiError("Each mark needs a start, an end and a label.")

"""A language model at an OpenAI-compatible endpoint: concurrency, retries and usage."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from itertools import count, islice
from threading import Event
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

import numpy as np

from leaqi_torch.corpus import NO_TAG, Ints, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts.base import Answers, Question
from leaqi_torch.experts.prompt import Prompt, UnusableReply

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_UNUSABLE = 20
MAX_RETRY_DELAY = 900  # seconds

_BASE_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]{2,}\])(:[1-9]\d{0,4})?(/[^?]*)?")
# Error codes and messages of OpenAI, Azure, OpenRouter, llama.cpp and vLLM.
_REFUSAL = re.compile(
    r"invalid_prompt|content_filter|content_policy|usage polic|context[ _](length|size)"
    r"|maximum model length|max_model_len"
)
_QUOTA = re.compile(r"insufficient_quota|billing_hard_limit|credit balance")


@dataclass(kw_only=True)
class Usage:
    """The endpoint's replies so far, with the token counts that it reported."""

    replies: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    unusable: Counter[str] = field(default_factory=Counter)
    """Replies without labels, by reason: malformed, misquoted, refused or cut off."""

    def __str__(self) -> str:
        unusable = "".join(f", {total:,} {reason}" for reason, total in self.unusable.items())
        tokens = f"{self.prompt_tokens:,} prompt and {self.completion_tokens:,} completion tokens"
        return f"{self.replies:,} replies{unusable}; {tokens}"


class ChatModel:
    """Sends one request per sentence, ``concurrency`` at a time.

    ``descriptions`` explain the labels. ``options`` are further request fields, such as
    ``{"max_tokens": 200}``; ``None`` omits a field. ``key_variable`` names the environment
    variable with the API key; by default, only OpenAI's own address receives one.
    """

    role: ClassVar[str]
    """The prefix of its command-line options, and its name in messages."""

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        descriptions: Mapping[str, str] | None = None,
        concurrency: int = 4,
        timeout: float = 60.0,
        retries: int = 4,
        key_variable: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if concurrency < 1:
            raise LeaqiError(f"The {self.role}'s concurrency is at least 1, not {concurrency}.")
        if not _BASE_URL.fullmatch(base_url or ""):
            raise LeaqiError(
                f"The {self.role}'s address must look like http://localhost:8080/v1, without a "
                "password or a query. The key comes from the environment."
            )
        self.base_url, self.model, self.name = base_url, model, f"the model {model}"
        self.descriptions, self.options = dict(descriptions or {}), dict(options or {})
        self.concurrency, self.retries, self.usage = concurrency, retries, Usage()
        self._defaults, self._consecutive_unusable = {"temperature": 0}, 0
        self._key_variable = key_variable or ("OPENAI_API_KEY" if is_openai(base_url) else "")
        self._key = os.environ.get(self._key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise LeaqiError(f"{self._key_variable} holds characters that no key has.")
        self._client = _create_client(base_url, self._key, timeout)

    def with_descriptions(self, descriptions: Mapping[str, str]) -> Self:
        """A copy that uses these for labels without a description. The usage is shared."""
        model = copy(self)
        model.descriptions = {**descriptions, **{k: v for k, v in self.descriptions.items() if v}}
        return model

    def ask(
        self,
        questions: Iterable[tuple[Ints, Question]],
        tagset: TagSet,
        build_prompt: Callable[[Question, TagSet, Mapping[str, str]], Prompt],
    ) -> Iterator[Answers]:
        """After a failure or Ctrl-C nothing more is sent, but replies in flight are yielded."""
        pending, cancelled, failures = iter(questions), Event(), list[BaseException]()
        running: dict[Future[Any], tuple[Ints, Prompt]] = {}
        with ThreadPoolExecutor(self.concurrency) as pool, ExitStack() as stack:
            stack.callback(cancelled.set)
            while True:
                free_count = 0 if failures else self.concurrency - len(running)
                for positions, question in islice(pending, free_count):
                    prompt = build_prompt(question, tagset, self.descriptions)
                    running[pool.submit(self._complete, prompt, cancelled)] = positions, prompt
                if not running:
                    break
                try:
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        yield from self._read_reply(future, *running.pop(future), tagset)
                except (LeaqiError, KeyboardInterrupt) as error:
                    if failures and isinstance(error, KeyboardInterrupt):
                        raise
                    failures.append(error)
                    cancelled.set()
        if failures:
            raise failures[0]

    def _read_reply(
        self, future: Future[Any], positions: Ints, prompt: Prompt, tagset: TagSet
    ) -> Iterator[Answers]:
        usage, tags = self.usage, np.full_like(positions, NO_TAG)
        try:
            match completion := future.result():
                case {"usage": {"prompt_tokens": int(sent), "completion_tokens": int(received)}}:
                    usage.prompt_tokens += sent
                    usage.completion_tokens += received
            tags, self._consecutive_unusable = tagset.ids(prompt.parse_completion(completion)), 0
        except UnusableReply as reason:
            self._consecutive_unusable += 1
            usage.unusable[str(reason)] += 1
            if usage.unusable[str(reason)] == 1:
                logger.warning(
                    "A reply from %s was %s. Such replies are skipped.", self.model, reason
                )
        usage.replies += 1
        yield Answers(positions, tags)
        if self._consecutive_unusable >= MAX_CONSECUTIVE_UNUSABLE:
            raise LeaqiError(
                f"{self.model} gave {self._consecutive_unusable} unusable replies in a row "
                f"({usage}). Use a stronger model, or a server that enforces JSON schemas."
            )

    def _complete(self, prompt: Prompt, cancelled: Event) -> Any:
        """The response's JSON, after retrying rate limits, server errors and timeouts."""
        for attempt in count():
            has_defaults = bool(self._defaults)
            status, body, headers = self._send(prompt)
            if status == 200:
                return body
            is_rejected, detail = status in (400, 403, 413, 422), str(body).lower()
            if is_rejected and (status == 413 or _REFUSAL.search(detail)):
                raise UnusableReply("refused")
            if is_rejected and "temperature" in detail and has_defaults:
                self._defaults.clear()  # reasoning models accept only their default temperature
                continue
            # Each provider words a refusal differently, so a neutral text tests for one.
            if is_rejected and self._send(prompt._replace(data={"text": "Hello."}))[0] == 200:
                raise UnusableReply("refused")
            advice = self._get_advice(status, detail)
            delay = _parse_retry_after(headers) or min(0.5 * 2**attempt, 8)
            if advice or attempt >= self.retries or delay > MAX_RETRY_DELAY:
                break
            if delay > 8:
                logger.info("%s asks for a delay of %.0f seconds.", self.base_url, delay)
            if cancelled.wait(delay):
                break
        when = f"in {delay:,.0f} seconds" if delay > 8 else "later"
        advice = advice or f"Try again {when}, with less concurrency or a longer timeout."
        detail = " ".join(str(body).replace(self._key or "[key]", "[key]").split())[:300]
        raise LeaqiError(f"The {self.role} at {self.base_url} failed ({detail}). {advice}")

    def _send(self, prompt: Prompt) -> tuple[int, Any, Mapping[str, str]]:
        """The effective HTTP status, the JSON or else an error message, and the headers."""
        import openai

        fields = {**self._defaults, "response_format": prompt.response_format, **self.options}
        fields = {name: value for name, value in fields.items() if value is not None}
        create = self._client.chat.completions.with_raw_response.create
        try:
            response = create(model=self.model, messages=prompt.messages, extra_body=fields)
        except openai.APIStatusError as error:
            status = error.status_code
            return status, f"status {status}: {error.response.text}", error.response.headers
        except openai.APIError as error:
            return 408, f"{error.message} Check the address and the server", {}
        body = None
        with suppress(ValueError):
            body = response.http_response.json()
        match body:  # gateways report an upstream error inside status 200
            case {"error": problem} | {"choices": [{"error": problem}, *_]} if problem:
                code = re.search(r"'(?:code|status)': '?([45]\d\d)\b", str(problem))
                default = 400 if _REFUSAL.search(str(problem)) else 502
                return int(code[1]) if code else default, problem, response.headers
        return 200, body, response.headers

    def _get_advice(self, status: int, detail: str) -> str | None:
        """What to do about a permanent error, or ``None`` if a retry may succeed."""
        if status == 402 or _QUOTA.search(detail):
            return "The account's quota or credit is used up. Add credit, then resume the run."
        if status in (408, 409, 429) or status >= 500:
            return None
        if status < 400:
            return "Redirects are not followed: give the final address."
        if status in (401, 403):
            variable = self._key_variable or f"a variable named by --{self.role}-key-variable"
            return f"Put a valid key in {variable}."
        return "Check the address (most end in /v1), the model's name and the request options."


def is_openai(base_url: str) -> bool:
    """Whether this is OpenAI's own address, or one of its regional ones."""
    url = urlsplit(base_url)
    return url.scheme == "https" and f".{url.hostname}".endswith(".api.openai.com")


def _parse_retry_after(headers: Mapping[str, str]) -> float:
    """Seconds, or 0 if the headers request no delay."""
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0


def _create_client(base_url: str, key: str, timeout: float) -> Any:
    """A client that sends the text and the key to ``base_url`` only."""
    try:
        import openai
    except ImportError as error:
        raise LeaqiError("Language models need the openai package: pip install openai") from error

    def replace_headers(request: Any) -> None:
        """The client adds headers from the environment that are meant for OpenAI alone."""
        kept = {"Host": request.url.netloc.decode(), "Content-Length": str(len(request.content))}
        kept |= {"Accept": "application/json", "Content-Type": "application/json"}
        kept |= {"User-Agent": "leaqi-torch", "X-Stainless-Raw-Response": "true"}
        request.headers.clear()
        request.headers.update(kept | ({"Authorization": f"Bearer {key}"} if key else {}))

    transport = openai.DefaultHttpxClient(
        follow_redirects=False,
        trust_env=base_url.startswith("https:"),  # a proxy could read plain HTTP
        event_hooks={"request": [] if is_openai(base_url) else [replace_headers]},
    )
    options: dict[str, Any] = {"timeout": timeout, "max_retries": 0, "http_client": transport}
    return openai.OpenAI(base_url=base_url, api_key=key or "none", **options)

"""`leaqi serve`: its JSON API, its batching and Label Studio's protocol."""

import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import pytest

from leaqi_torch import LeaqiError, Tagger, web
from leaqi_torch.heuristics import ColumnHeuristic
from leaqi_torch.serving.server import (
    MAX_CHARACTERS,
    MAX_REQUEST_BYTES,
    MAX_TEXTS,
    Batcher,
    create_app,
)

TEXTS = ["We met in London.", "", "🚲 Then London and Vancouver."]
CONFIG = """<View>
  <Text name="title" value="$title"/><Labels name="mood" toName="title"><Label value="X"/></Labels>
  <View><Labels name="ner" toName="story">{}</Labels></View><Text name="story" value="$body"/>
</View>"""


@pytest.fixture(scope="module")
def tagger(trained):
    return trained[0].tagger


@pytest.fixture(scope="module")
def client(tagger):
    return create_app(tagger).test_client()


def test_the_api_gives_the_taggers_predictions(client, tagger):
    expected = [prediction.to_json() for prediction in tagger(TEXTS)]
    assert client.post("/predict", json={"texts": TEXTS}).json == {"predictions": expected}
    assert client.post("/predict", json={"texts": []}).json == {"predictions": []}
    one = client.post("/predict", json={"text": TEXTS[0]}).json
    assert one == tagger(TEXTS[0]).to_json() and one["spans"]
    assert (
        client.post("/predict", json={"text": TEXTS[0], "threshold": 0.99999}).json["spans"] == []
    )
    assert client.get("/health").json["labels"] == list(tagger.tagset.labels)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("text", 400, "Send a JSON object"),
        ("[" * 100_000, 400, "Send a JSON object"),
        ('{"texts": "a"}', 400, '"texts": ['),
        ('{"text": 5}', 400, "must be a string"),
        ('{"text": "\\ud83d"}', 400, "half of an emoji"),
        ('{"text": "a", "threshold": "high"}', 400, "must be a number"),
        ('{"text": "a", "threshold": 35}', 400, "below 1"),
        ('{"tasks": [], "label_config": "<View"}', 400, "is not XML"),
        ('{"tasks": [], "label_config": "<!DOCTYPE a><a/>"}', 400, "without a DOCTYPE"),
        (json.dumps({"text": "a" * (MAX_CHARACTERS + 1)}), 413, "at most"),
        (json.dumps({"texts": [""] * (MAX_TEXTS + 1)}), 413, "at most"),
        (" " * (MAX_REQUEST_BYTES + 1), 413, "exceeds"),
    ],
    ids=range(12),
)
def test_a_bad_request_is_explained(client, body, status, message):
    response = client.post("/predict", data=body)
    assert response.status_code == status and message in response.json["error"]


def test_other_sites_and_wrong_passwords_are_refused(client, tagger):
    for headers in {"Host": "example.org"}, {"Origin": "https://example.org"}:
        assert client.post("/predict", json={"text": "a"}, headers=headers).status_code == 403
    protected = create_app(tagger, password="sésame").test_client()
    credentials = None, ("me", "other"), ("me", "sésame")
    assert [protected.get("/health", auth=auth).status_code for auth in credentials] == [
        401,
        401,
        200,
    ]


def test_a_tagger_that_cannot_tag_text_does_not_start(tagger):
    config = replace(tagger.model.config, heuristics=(ColumnHeuristic(),))
    with pytest.raises(LeaqiError, match="no heuristic column"):
        create_app(Tagger(tagger.model.replace(config=config)))


def test_waiting_requests_share_a_batch_and_fail_alone():
    calls, busy, release = [], threading.Event(), threading.Event()

    def convert_to_upper(texts, threshold):
        calls.append((texts, threshold))
        busy.set()
        release.wait(60)
        return [text.upper() for text in texts]

    batcher = Batcher(convert_to_upper)
    replies = [batcher.submit(["a"], None)]
    assert busy.wait(60)
    waiting = (["b", "c"], None), (["d"], 0.5), (["e"], None), ([7], 0.5)
    replies += [batcher.submit(*request) for request in waiting]
    release.set()
    assert [reply.result() for reply in replies[:4]] == [["A"], ["B", "C"], ["D"], ["E"]]
    assert isinstance(replies[4].exception(), AttributeError)
    assert calls[:3] == [(["a"], None), (["b", "c", "e"], None), (["d", 7], 0.5)]


@pytest.mark.parametrize(
    ("label", "stored"),
    [
        ('<Label value="LOC"/>', "LOC"),
        ('<Label value="loc"/>', "loc"),
        ('<Label value="Place" alias="LOC"/>', "LOC"),
        ('<Label value="Place" predicted_values="GPE, LOC"/>', "Place"),
        ('<Label value="PER"/>', None),
    ],
)
def test_label_studio_gets_spans_in_its_projects_terms(client, tagger, label, stored):
    config = CONFIG.format(label)
    version = client.post("/setup", json={"schema": config}).json["model_version"]
    tasks = [{"data": {"title": "London", "body": body}} for body in (None, TEXTS[2])]
    empty, found = client.post("/predict", json={"tasks": tasks, "label_config": config}).json[
        "results"
    ]
    assert empty == {"model_version": version, "result": [], "score": 0}
    locations = [span for span in tagger(TEXTS[2]).spans if span.label == "LOC"]
    assert locations and [(r["from_name"], r["to_name"], r["value"]) for r in found["result"]] == [
        ("ner", "story", {"start": s.start, "end": s.end, "text": s.text, "labels": [stored]})
        for s in locations
        if stored
    ]


def request_tasks(client, template, *data):
    config = CONFIG.format('<Label value="LOC"/>').replace("$body", template)
    tasks = [{"id": index, "data": fields} for index, fields in enumerate(data)]
    return client.post("/predict", json={"tasks": tasks, "label_config": config})


@pytest.mark.parametrize(
    ("template", "data", "displayed"),
    [
        ("$doc.body", {"doc": {"body": TEXTS[0]}}, TEXTS[0]),
        ("$doc.body", {"doc.body": TEXTS[0]}, TEXTS[0]),
        ("$parts[1].text", {"parts": [{}, {"text": TEXTS[0]}]}, TEXTS[0]),
        ("Note $n: $text", {"n": 12.0, "text": TEXTS[0]}, f"Note 12: {TEXTS[0]}"),
        ("$text", {"text": ["So", f" {TEXTS[0]}"]}, f"So, {TEXTS[0]}"),
        ("$text", {"text": f"\ud83d {TEXTS[0]}"}, f"? {TEXTS[0]}"),
        ("$text", {"$undefined$": TEXTS[0]}, TEXTS[0]),
    ],
)
def test_label_studio_offsets_refer_to_the_displayed_text(client, template, data, displayed):
    (prediction,) = request_tasks(client, template, data).json["results"]
    values = [region["value"] for region in prediction["result"]]
    assert "London" in [displayed[value["start"] : value["end"]] for value in values]


def test_a_label_studio_task_without_the_field_is_refused(client):
    response = request_tasks(client, "$doc.body", {"doc": {"body": "a"}}, {"doc": "a"})
    assert (response.status_code, response.json["error"]) == (400, "Task 1 has no $doc.body.")


def test_every_label_studio_task_is_answered_beyond_the_text_limits(client):
    texts = [f"{TEXTS[0]}{' ' * (2400 + index)}" for index in range(420)]
    response = request_tasks(client, "$body", *({"body": body} for body in [7, *texts]))
    assert [bool(task["result"]) for task in response.json["results"]] == [False] + [True] * 420


def test_every_label_studio_control_is_filled_and_the_prediction_has_a_score(client):
    config = CONFIG.format('<Label value="LOC"/>').replace('"X"', '"LOC"')
    tasks = [{"data": {"title": TEXTS[0], "body": TEXTS[2]}}]
    (task,) = client.post("/predict", json={"tasks": tasks, "label_config": config}).json["results"]
    regions = task["result"]
    assert {(r["from_name"], r["to_name"]) for r in regions} == {
        ("mood", "title"),
        ("ner", "story"),
    }
    assert len({region["id"] for region in regions}) == len(regions)
    assert task["score"] == pytest.approx(sum(r["score"] for r in regions) / len(regions))


@pytest.mark.parametrize("sent", [b"", b"POST /predict HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"])
def test_idle_connections_and_stalled_uploads_do_not_block_a_request(tagger, sent):
    """The client's timeout is shorter than the two minutes after which waitress closes them."""
    with ExitStack() as stack:
        listener = stack.enter_context(web.bind_socket("127.0.0.1", 0))
        poll = stack.enter_context(web.open_server(create_app(tagger), listener, threads=2))
        for _ in range(web.MAX_CONNECTIONS + 20):
            stack.enter_context(socket.create_connection(listener.getsockname())).sendall(sent)
            poll()
        url, opener = web.format_url("127.0.0.1", listener), build_opener(ProxyHandler({}))
        response = stack.enter_context(ThreadPoolExecutor(1)).submit(opener.open, url, timeout=60)
        while not response.done():
            poll()
        assert json.load(response.result())["status"] == "UP"


def test_a_project_that_cannot_show_the_spans_is_refused(client):
    by_url = CONFIG.format('<Label value="LOC"/>').replace('"$body"', '"$body" valueType="url"')
    for config, message in (CONFIG.format(""), "tagger's labels: LOC"), (by_url, "fetches no"):
        assert message in client.post("/setup", json={"schema": config}).json["error"]


def test_the_version_follows_the_weights_and_the_threshold(client, tagger):
    policy = deepcopy(tagger.policy)
    next(policy.parameters()).data += 1
    other = Tagger(tagger.model.replace(policy=policy))
    apps = create_app(tagger), create_app(other), create_app(tagger, threshold=0.6)
    versions = [app.test_client().get("/").json["model_version"] for app in apps]
    assert len(set(versions)) == 3 and versions[0] == client.get("/").json["model_version"]


def test_the_command_serves_this_machine_until_interrupted(trained, tagger):
    command = [sys.executable, "-m", "leaqi_torch", "serve", trained[1], "--port", "0"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("http://127.0.0.1:")

            def request_tags(text):
                body, opener = json.dumps({"text": text}).encode(), build_opener(ProxyHandler({}))
                with opener.open(f"{address}/predict", body) as response:
                    return json.load(response)["tags"]

            with ThreadPoolExecutor(6) as clients:
                assert list(clients.map(request_tags, TEXTS * 4)) == [
                    p.tags for p in tagger(TEXTS * 4)
                ]
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0

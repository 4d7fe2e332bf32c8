"""Check `serve` and our exports against Label Studio and doccano themselves.

    python -m venv /tmp/ls && /tmp/ls/bin/pip install label-studio
    python -m venv /tmp/doccano && /tmp/doccano/bin/pip install doccano "numpy<2" "marshmallow<4"
    python scripts/check_annotation_tools.py RUN --label-studio /tmp/ls --doccano /tmp/doccano

Each tool runs on this machine alone, in a temporary directory, without telemetry or version checks.
RUN must find something in the texts below, as that of `leaqi demo` does.
"""

import argparse
import io
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.sax.saxutils import quoteattr

import requests

from leaqi_torch import Tagger, TagSet, read_corpus, write_tagged
from leaqi_torch.corpus import Tagged, records_of

RECORDS = [
    {"id": 101, "text": "Nora Vance rode to Oban in her Nike jacket.", "rating": 5},
    {"id": 102, "text": "🚲🚲 We met in London,\nat the Uniqlo café by the bridge."},
    {"id": 103, "text": "nothing here", "filename": "notes.txt", "rating": None},
    {"id": 104, "text": '<b>"Adidas"</b> & Halvorsen Marine left Vancouver.'},
]
PASSWORD = secrets.token_hex(16)
STARTUP_TIMEOUT = 900  # seconds; a first start builds the tool's database


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def start_process(command, directory, environment):
    log = directory / f"{Path(command[0]).name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield
    except BaseException:
        print(log.read_text()[-2000:], file=sys.stderr)
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(attempt):
    deadline = time.monotonic() + STARTUP_TIMEOUT
    while time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if result := attempt():
                return result
        time.sleep(1)
    raise TimeoutError


def create_client(port, **settings):
    session = requests.Session()
    vars(session).update(settings, trust_env=False)

    def call(method, path, **arguments):
        response = session.request(method, f"http://127.0.0.1:{port}/{path}", **arguments)
        assert response.ok, (path, response.status_code, response.text[:1000])
        return response

    return call


def collect_spans(predictions):
    return {(p.text, s.start, s.end, s.label) for p in predictions for s in p.spans}


def read_spans(path, content):
    path.write_bytes(content)
    corpus = read_corpus(path)
    return collect_spans(records_of(Tagged(corpus, TagSet.of(corpus))))


def assert_equal(description, actual, expected):
    assert actual == expected, (description, actual, expected)
    print(f"ok  {description}: {len(expected)}", flush=True)


def check_label_studio(venv, directory, run, labels, expected):
    port, backend_port = find_free_port(), find_free_port()
    environment = {
        "COLLECT_ANALYTICS": "false",
        "LATEST_VERSION_CHECK": "false",
        "SENTRY_DSN": "",
        "FRONTEND_SENTRY_DSN": "",
        "ML_BLOCK_LOCAL_IP": "false",  # its release notes ask for these two for a local backend
        "SSRF_PROTECTION_ENABLED": "false",
        "LABEL_STUDIO_ENABLE_LEGACY_API_TOKEN": "true",
        "XDG_CONFIG_HOME": str(directory),
        "XDG_DATA_HOME": str(directory),
    }
    studio = [
        venv / "bin/label-studio",
        "start",
        "--no-browser",
        "--data-dir",
        directory / "studio",
    ]
    studio += ["--internal-host", "127.0.0.1", "--port", port, "--enable-legacy-api-token"]
    studio += ["--username", "me@example.org", "--password", PASSWORD, "--user-token", PASSWORD]
    serve = [sys.executable, "-m", "leaqi_torch", "serve", run, "--port", backend_port]
    call = create_client(port, headers={"Authorization": f"Token {PASSWORD}"})

    def create_project(control, text, field):
        choices = "".join(f"<Label value={quoteattr(label)}/>" for label in labels)
        config = f'<View><Labels name="{control}" toName="{text}">{choices}</Labels>'
        config += f'<Text name="{text}" value="${field}"/></View>'
        return call(
            "POST", "api/projects/", json={"title": control, "label_config": config}
        ).json()["id"]

    def fetch_tasks(project_id):
        return call("GET", f"api/tasks/?project={project_id}&fields=all").json()["tasks"]

    def collect_predictions(tasks, field):
        return {
            (task["data"][field], value["start"], value["end"], *value["labels"])
            for task in tasks
            for prediction in task["predictions"]
            for value in (result["value"] for result in prediction["result"])
        }

    with (
        start_process(studio, directory, environment),
        start_process(serve, directory, {"LEAQI_SERVE_PASSWORD": PASSWORD}),
    ):
        print("Label Studio", wait_until(lambda: call("GET", "api/version")).json()["release"])
        project_id = create_project("label", "text", "text")
        with (directory / "out.label-studio.json").open("rb") as file:
            call("POST", f"api/projects/{project_id}/import", files={"file": file})
        tasks = fetch_tasks(project_id)
        assert_equal("imported spans", collect_predictions(tasks, "text"), expected)
        assert_equal(
            "imported records", sorted((t["data"] for t in tasks), key=lambda d: d["id"]), RECORDS
        )
        for task in tasks:
            accepted = {"result": task["predictions"][0]["result"]}
            call("POST", f"api/tasks/{task['id']}/annotations/", json=accepted)
        for kind, name in {"JSON": "a.json", "JSON_MIN": "b.json", "CSV": "c.csv"}.items():
            export = call("GET", f"api/projects/{project_id}/export?exportType={kind}").content
            assert_equal(
                f"spans read back from {kind}", read_spans(directory / name, export), expected
            )

        project_id = create_project("names", "story", "body")
        call(
            "POST", f"api/projects/{project_id}/import", json=[{"body": r["text"]} for r in RECORDS]
        )
        wait_until(lambda: create_client(backend_port, auth=("me", PASSWORD))("GET", "health"))
        backend = {
            "project": project_id,
            "title": "leaqi",
            "url": f"http://127.0.0.1:{backend_port}",
        }
        backend |= {
            "auth_method": "BASIC_AUTH",
            "basic_auth_user": "me",
            "basic_auth_pass": PASSWORD,
        }
        call("POST", "api/ml/", json=backend)
        for _ in range(2):  # the second time, it knows this version's predictions
            action = f"api/dm/actions?id=retrieve_tasks_predictions&project={project_id}"
            call("POST", action, json={"selectedItems": {"all": True, "excluded": []}})
        tasks = fetch_tasks(project_id)
        assert_equal("spans from leaqi serve", collect_predictions(tasks, "body"), expected)
        assert_equal(
            "tasks predicted once", [len(t["predictions"]) for t in tasks], [1] * len(RECORDS)
        )


def check_doccano(venv, directory, expected):
    port, doccano = find_free_port(), venv / "bin/doccano"
    environment = {"DOCCANO_HOME": str(directory / "doccano"), "SECRET_KEY": PASSWORD}
    for command in ["init"], ["createuser", "--username", "me", "--password", PASSWORD]:
        subprocess.run(
            [doccano, *command], env=os.environ | environment, check=True, capture_output=True
        )
    # `doccano webserver` would listen on every address.
    web = "import backend.cli, waitress; from config.wsgi import application; "
    web += f"waitress.serve(application, host='127.0.0.1', port={port})"
    with (
        start_process([venv / "bin/python", "-c", web], directory, environment),
        start_process([doccano, "task", "--concurrency", 1], directory, environment),
    ):
        login = {"username": "me", "password": PASSWORD}
        key = wait_until(lambda: create_client(port)("POST", "v1/auth/login/", json=login)).json()[
            "key"
        ]
        call = create_client(port, headers={"Authorization": f"Token {key}"})

        def wait_for_task(response):
            status = f"v1/tasks/status/{response.json()['task_id']}"
            wait_until(lambda: call("GET", status).json()["ready"])
            return call("GET", status).json()["result"]

        print("doccano")
        kind = {"project_type": "SequenceLabeling", "resourcetype": "SequenceLabelingProject"}
        created = call("POST", "v1/projects", json={"name": "a", "description": "a", **kind})
        project = f"v1/projects/{created.json()['id']}"
        with (directory / "out.doccano.jsonl").open("rb") as file:
            upload = call("POST", "v1/fp/process/", files={"filepond": file}).text
        job = {"format": "JSONL", "task": "SequenceLabeling", "uploadIds": [upload]}
        assert_equal(
            "import errors", wait_for_task(call("POST", f"{project}/upload", json=job))["error"], []
        )
        examples = call("GET", f"{project}/examples?limit=100").json()["results"]
        stored = [example["meta"]["meta"] | {"text": example["text"]} for example in examples]
        assert_equal("imported records", sorted(stored, key=lambda record: record["id"]), RECORDS)
        wait_for_task(export := call("POST", f"{project}/download", json={"format": "JSONL"}))
        packed = call("GET", f"{project}/download?taskId={export.json()['task_id']}").content
        content = zipfile.ZipFile(io.BytesIO(packed)).read("me.jsonl")
        assert_equal(
            "spans read back from JSONL", read_spans(directory / "d.jsonl", content), expected
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("--label-studio", type=Path, metavar="VENV")
    parser.add_argument("--doccano", type=Path, metavar="VENV")
    arguments = parser.parse_args()
    if not (arguments.label_studio or arguments.doccano):
        parser.error("give --label-studio, --doccano or both")
    tagger = Tagger.load(arguments.run)
    with TemporaryDirectory() as scratch:
        directory = Path(scratch)
        (directory / "in.json").write_text(json.dumps(RECORDS))
        batches = list(tagger.stream(directory / "in.json"))
        expected = collect_spans(record for batch in batches for record in records_of(batch))
        if not any(text.startswith("🚲") for text, *_ in expected):
            parser.error("the tagger finds nothing after the emoji, so offsets would go unchecked")
        for name in "out.label-studio.json", "out.doccano.jsonl":
            write_tagged(batches, directory / name)
        if arguments.doccano:
            check_doccano(arguments.doccano, directory, expected)
        if arguments.label_studio:
            labels = tagger.tagset.labels
            check_label_studio(arguments.label_studio, directory, arguments.run, labels, expected)


if __name__ == "__main__":
    main()

"""``leaqi annotate`` as a process of its own."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from click.testing import CliRunner

from leaqi_torch import Tagger, read_corpus
from leaqi_torch.cli import main
from leaqi_torch.storage.annotation_store import AnnotationStore

BLOCKING_EXPORT = """
import threading
from leaqi_torch.cli import main
from leaqi_torch.storage.labelled_text import LabelledText

def iterate_batches(*arguments):
    print("exporting", flush=True)
    yield threading.Event().wait()

LabelledText.iterate_batches = iterate_batches
main()
"""
"""The command, whose Finish stops after saving the tagger, while it writes the labelled text."""


class Client:
    def __init__(self, address, wait_until):
        self.address, self.wait_until, self.epoch = address, wait_until, ""

    def post(self, action, **fields):
        body = {"tab": "one", "who": "", "mode": "ask", "focus": "", "epoch": self.epoch}
        data = json.dumps(body | {"isEdited": False, "revising": []} | fields).encode()
        request = Request(f"{self.address}api/{action}", data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            reply = json.load(response)
        self.epoch = reply["epoch"]
        return reply

    def get_question(self):
        return self.wait_until(lambda: self.post("state")["question"])

    def answer(self, label):
        card = self.get_question()
        fields = {"marks": [card["target"] | {"label": label}], "isSentence": False}
        return self.post("answer", **card["target"], version=card["version"], **fields)

    def finish(self):
        self.post("finish", format="jsonl", finetune=False)


@pytest.fixture
def command(ferries, tiny_encoder, tmp_path):
    options = ["--labels", "PER,LOC", "--encoder", str(tiny_encoder), "--no-browser"]
    return ["annotate", str(ferries[0]), "--out", str(tmp_path / "run"), *options]


@pytest.fixture
def run_in_thread(command, wait_until, tmp_path, monkeypatch):
    """Runs the command in this process, and presses Finish at the end of the block."""
    monkeypatch.setattr("leaqi_torch.annotate.annotation._SHUTDOWN_DELAY", 0)

    @contextmanager
    def run_command():
        results, addresses = [], []
        monkeypatch.setattr("webbrowser.open", addresses.append)
        arguments = [*command[:-1], "--port", "0"]
        thread = threading.Thread(
            target=lambda: results.append(CliRunner().invoke(main, arguments)), daemon=True
        )
        thread.start()
        wait_until(lambda: addresses or results)
        assert not results, results[0].output
        client = Client(addresses[0], wait_until)
        client.get_question()
        try:
            yield client
        finally:
            client.finish()
            thread.join(120)
        assert (results[0].exit_code, "Saved in" in results[0].stderr) == (0, True)

    return run_command


def test_a_kill_during_finish_loses_nothing(command, run_in_thread, wait_until, tmp_path):
    directory, arguments = tmp_path / "run", [*command, "--port", "0"]
    program = [sys.executable, "-c", BLOCKING_EXPORT, *arguments]
    with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Client(process.stdout.readline().strip(), wait_until)
            assert client.address.startswith("http://127.0.0.1:")
            second = CliRunner().invoke(main, arguments)
            assert (second.exit_code, "in use by another run" in second.stderr) == (1, True)
            for label in "PER", "LOC":
                client.answer(label)
            client.finish()
            assert process.stdout.readline() == "exporting\n"
        finally:
            process.kill()
    assert Tagger.load(directory).tagset.labels == ("PER", "LOC")
    assert not (directory / "labels").exists()
    with run_in_thread() as restarted:
        assert Path(restarted.address).name == Path(client.address).name  # the token
        assert restarted.answer(None)["status"]["answerCount"] == 3
    rows = [json.loads(line) for line in (directory / "labels.jsonl").read_text().splitlines()]
    assert sum(row["sources"].count("expert") for row in rows) == 3
    assert len(read_corpus(directory / "labels")) == 240
    assert not list(directory.glob(".leaqi-*"))


def test_an_acknowledged_answer_is_in_the_file(run_in_thread, tmp_path):
    """A second connection sees only what is committed."""
    with run_in_thread() as client:
        for _ in range(5):
            entry = client.answer("PER")["status"]["undo"]
            with AnnotationStore(tmp_path / "run" / "answers.sqlite", read_only=True) as store:
                assert store.read_answers()[-1].entry == entry


def test_the_same_command_continues_after_label_changes(run_in_thread, tmp_path):
    with run_in_thread() as client:
        for label in "PER", "LOC", "LOC":
            client.answer(label)
        client.post("edit-label", old="LOC", name="Port", description="Where ferries call")
        client.post("add-label", name="LOC", description="Any other place")
        client.post("drop-label", name="PER")
    with run_in_thread() as client:
        get_fields = itemgetter("name", "description", "exampleCount")
        labels = list(map(get_fields, client.post("state")["status"]["labels"]))
        assert labels == [("Port", "Where ferries call", 2), ("LOC", "Any other place", 0)]
    assert Tagger.load(tmp_path / "run").tagset.labels == ("Port", "LOC")


def test_a_port_in_use_is_named(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = CliRunner().invoke(main, [*command, "--port", str(port)])
    assert result.exit_code == 1
    assert f"Cannot listen on 127.0.0.1, port {port}" in result.stderr


def test_a_mistake_found_in_the_background_ends_the_command(command):
    result = CliRunner().invoke(main, [*command, "--port", "0", "--regex", "CITY=Oban"])
    assert (result.exit_code, "None of the labels" in result.stderr) == (1, True)

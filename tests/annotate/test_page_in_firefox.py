"""The main path in a second engine, driven over Firefox's own Marionette protocol."""

import json
import os
import shutil
import socket
import subprocess

import pytest

PREFERENCES = {"marionette.port": 0, "network.dns.disabled": True, "network.proxy.type": 0}
ENTER, RIGHT = "\ue007", "\ue014"


@pytest.fixture
def firefox(tmp_path, wait_until):
    """Gives a function that sends one WebDriver command, and returns its value."""
    if not (path := shutil.which("firefox-esr")):
        pytest.skip("firefox-esr is not on PATH.")
    profile = tmp_path / "profile"
    profile.mkdir()
    lines = [f'user_pref("{name}", {json.dumps(value)});' for name, value in PREFERENCES.items()]
    (profile / "user.js").write_text("\n".join(lines))
    arguments = [path, "--headless", "--marionette", "--no-remote", "--profile", profile]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(arguments, env=os.environ | {"HOME": str(profile)}, **quiet) as process:
        try:
            port_file = profile / "MarionetteActivePort"
            port = int(wait_until(lambda: port_file.exists() and port_file.read_text()))
            with (
                socket.create_connection(("127.0.0.1", port)) as connection,
                connection.makefile("rb") as stream,
            ):

                def receive():
                    size = b"".join(iter(lambda: stream.read(1) or b":", b":"))
                    return json.loads(stream.read(int(size)))

                def send_command(name, **parameters):
                    data = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
                    connection.sendall(b"%d:%s" % (len(data), data))
                    _, _, error, result = receive()
                    assert error is None
                    return result and result.get("value")

                receive()  # its greeting
                send_command("NewSession")
                yield send_command
        finally:
            process.terminate()


def test_answer_undo_and_search(firefox, open_project, serve, sailors, wait_until):
    def expect_text(selector, text):
        script = "return document.querySelector(arguments[0])?.textContent ?? ''"
        wait_until(lambda: text in firefox("ExecuteScript", script=script, args=[selector]))

    def press(keys):
        steps = [{"type": kind, "value": key} for key in keys for kind in ("keyDown", "keyUp")]
        firefox("PerformActions", actions=[{"type": "key", "id": "keys", "actions": steps}])

    with open_project(sailors, labels=["PER", "LOC"], answers="span") as tab, serve(tab) as address:
        firefox("Navigate", url=address)
        expect_text("#prompt", "What is “Nora” here?")
        press(f"1{RIGHT}{ENTER}")
        expect_text("#history", "Nora VancePER")
        press("u")
        expect_text("#message", "Took back “Nora Vance” as PER.")
        press(f"fnora{ENTER}")
        expect_text("#mention-count", "12 mentions")
        press("2a")
        expect_text("#message", "and 11 more")
        assert tab.get_tags(range(3)) == "O B-LOC O"

"""A stand-in for an OpenAI-compatible server. Its model takes capitalised words for people."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "test-key-1234"


def completion(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 50, "completion_tokens": 7}}


def quoting(*spans):
    return completion(json.dumps({"spans": [{"quote": q, "label": label} for q, label in spans]}))


def tag_capitals(question):
    if "asked" not in question:
        names = re.findall(r"\b[A-Z]\w+(?: [A-Z]\w+)*", question["text"])
        return quoting(*((name, "PER") for name in names))
    tags = {i: "B-PER" if word.istitle() else "O" for i, word in question["asked"].items()}
    return completion(json.dumps(tags))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**request, "path": self.path, "headers": self.headers})
        status, body, *headers = self.server.reply(json.loads(request["messages"][-1]["content"]))
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            for name, value in headers or [("Retry-After-Ms", "1")]:
                self.send_header(name, value)
            self.send_header("Location", f"{self.server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def chat_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests, server.reply = [], tag_capitals
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()

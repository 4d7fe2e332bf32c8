import runpy
from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"

# By conversion: what the server holds, and what should be saved.
CONTENTS = {
    "str": ("Κύριε NOUN NOUN\n\n", "Κύριε NOUN NOUN\n\n"),
    "disease_names": (
        'id\tlabel\tsubClassOf\n"DOID:1"\t"blue, itchy ear"\t"ear disease"\n',
        "blue, itchy ear\tDisease\n",
    ),
    "columns_swapped": ("Chemical\ttable salt\n", "table salt\tChemical\n"),
}


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The script, pinned to small files at the real paths of a local server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    script, served = runpy.run_path(SCRIPTS / "fetch_corpora.py"), {}
    for name, corpus in script["CORPORA"].items():
        for i, file in enumerate(corpus.files):
            upstream, saved = CONTENTS[file.convert.__name__]
            served[f"{name}/{file.name}"] = path = tmp_path / "server" / file.source
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(upstream.encode())
            corpus.files[i] = file._replace(checksum=sha256(saved.encode()).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path / "server")) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        out, host = tmp_path / "data", f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(
            fetch=lambda *options: script["main"]([str(out), "--host", host, *options]),
            out=out,
            served=served,
        )
        server.shutdown()


def test_it_makes_the_layout_that_the_benchmarks_read(site, capsys):
    assert site.fetch() == 0
    for benchmark in runpy.run_path(SCRIPTS / "corpora.py")["BENCHMARKS"].values():
        for split in ("train", "test"):
            assert benchmark.path(site.out, split).read_text("utf-8") == CONTENTS["str"][1]
        assert len(benchmark.heuristics(site.out)) == benchmark.gazetteer
    assert (site.out / "ncbi-disease/gazetteer.tsv").read_text() == "blue, itchy ear\tDisease\n"
    assert (site.out / "bc5cdr/gazetteer.tsv").read_text() == "table salt\tChemical\n"
    printed = capsys.readouterr().out
    assert printed.count("Credit: ") == printed.count("Terms: ") == 5
    assert "Reuters text, for research only" in printed


def test_a_second_run_downloads_nothing(site, capsys):
    site.fetch("--only", "ud-greek")
    site.served["ud-greek/train.txt"].unlink()
    assert site.fetch("--only", "ud-greek") == 0
    assert capsys.readouterr().out.count("already here") == 2
    assert [path.name for path in site.out.iterdir()] == ["ud-greek"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Chemical\tsugar\n", "gives the checksum"),
        (b"<html>Sign in</html>", "not in the expected format"),
        (None, "404"),
    ],
)
def test_a_wrong_or_missing_file_is_not_saved_and_the_rest_are(site, capsys, content, message):
    served = site.served["bc5cdr/gazetteer.tsv"]
    served.unlink() if content is None else served.write_bytes(content)
    assert site.fetch("--only", "bc5cdr", "ud-greek") == 1
    assert message in capsys.readouterr().err
    saved = sorted(path.name for path in site.out.glob("*/*"))
    assert saved == ["dev.tsv", "test.tsv", "test.txt", "train.tsv", "train.txt"]


def test_an_edited_file_is_replaced_only_when_asked(site, capsys):
    site.fetch("--only", "ud-greek")
    edited = site.out / "ud-greek/test.txt"
    edited.write_text("mine")
    assert site.fetch("--only", "ud-greek") == 1
    assert edited.read_text() == "mine"
    assert "--overwrite" in capsys.readouterr().err
    assert site.fetch("--only", "ud-greek", "--overwrite") == 0
    assert edited.read_text("utf-8") == CONTENTS["str"][1]

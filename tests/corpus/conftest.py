import json

import pytest

from leaqi_torch.corpus import ReadOptions, Tagged, TagSet, read_corpus, records_of


@pytest.fixture
def write(tmp_path):
    """Write text, bytes or JSON Lines rows to a file under the test's directory."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    return lambda name, content, **options: read_corpus(
        write(name, content), ReadOptions(**options)
    )


@pytest.fixture(scope="session")
def list_tag_spans():
    """A corpus's spans as (text, label)."""

    def list_tag_spans(corpus):
        return [
            (s.text, s.label)
            for r in records_of(Tagged(corpus, TagSet.of(corpus)))
            for s in r.spans
        ]

    return list_tag_spans

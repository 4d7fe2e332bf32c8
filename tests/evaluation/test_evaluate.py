import json

import pytest
from click.testing import CliRunner

from leaqi_torch import Encoder, LeaqiError, evaluate
from leaqi_torch.cli import main


@pytest.fixture(scope="module")
def rows(example_corpus):
    """Raw texts whose gold spans also overlap, cut words and cross a sentence end."""
    rows = []
    for record in range(200, 260, 2):
        first, second = example_corpus.texts[record : record + 2]
        spans = {span[:3] for span in example_corpus.gold_spans[record]}
        spans |= {(start, start + 2, "PART") for start, _, _ in sorted(spans)[:1]}
        spans.add((0, len(first) + 1 + len(second), "PASSAGE"))
        text = f"{first} {second}"
        spans = [{"start": a, "end": b, "label": name, "text": text[a:b]} for a, b, name in spans]
        rows.append({"text": text, "spans": spans})
    return rows


@pytest.fixture(scope="module")
def data(rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "test.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_the_score_is_that_of_predict_on_the_bare_text(trained, rows, data):
    tagger = trained[0].tagger
    gold = {(i, s["start"], s["end"], s["label"]) for i, r in enumerate(rows) for s in r["spans"]}
    predictions = tagger([row["text"] for row in rows])
    found = {(i, *span[:3]) for i, record in enumerate(predictions) for span in record.spans}
    assert gold & found
    assert evaluate(tagger, data).overall == (len(gold & found), len(found), len(gold))


def test_a_target_coverage_names_its_threshold_and_encodes_once(trained, example, monkeypatch):
    tagger, data, calls = trained[0].tagger, example / "test.tsv", []
    expected = evaluate(tagger, data, threshold=0.2).coverage.spans_covered
    stream = Encoder.stream
    monkeypatch.setattr(Encoder, "stream", lambda *a, **k: calls.append(1) or stream(*a, **k))
    target = evaluate(tagger, data, target_coverage=expected).target
    assert (len(calls), target.is_reached) == (1, True)
    assert target.threshold >= 0.2
    assert target.scores.coverage.spans_covered >= expected
    redacted = evaluate(tagger, data, threshold=target.threshold, redact=True)
    assert redacted.coverage == target.scores.coverage
    assert evaluate(tagger, data, threshold=0.9).coverage.spans_covered < expected
    with pytest.raises(LeaqiError, match="at most 1"):
        evaluate(tagger, data, target_coverage=95)


def test_the_command_says_when_a_target_is_not_reached(trained, data):
    arguments = ["evaluate", str(trained[1]), "--data", str(data), "--target-coverage", "1"]
    assert "not reached" in CliRunner().invoke(main, arguments).stdout
    report = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    assert report["interval"][0] <= report["f1"] <= report["interval"][1]
    assert report["target"]["scores"]["spans_covered"] >= report["spans_covered"]

import builtins
import dis
import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from leaqi_torch import BindingRules, Corpus, Gazetteer, LeaqiError, Tagger, export_onnx
from leaqi_torch.cli import main
from leaqi_torch.corpus import WordSplitter, corpus_from_texts
from leaqi_torch.export.onnx import write_settings
from leaqi_torch.export.privacy import load_public_model
from leaqi_torch.heuristics import Lexicon, ModelHeuristic, Regexes, SpacyPatterns

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxscript")

FIXTURES = Path(__file__).parents[1] / "fixtures"
EDGE_CASES = [
    ["Oban"],
    ["NORA", "VANCE", "WINS", "2ND", "RACE"],
    ["HALVORSEN", "of", "NASA", "[SEP]", "<s>", "", "\u200b", "x" * 90, "5.975,74", "Cafe\u0301"],
    ["Nora", "Vance", "rode", "to", "Oban", "and"] * 60,
]
RULES = BindingRules([(r"Apt\. \d+", "LOC"), ("(?<=x)Q", "ORG"), ("builtin:email", "PER")])


def load_runner(directory):
    return runpy.run_path(directory / "onnx_tagger.py")["OnnxTagger"](directory)


@pytest.fixture(scope="module")
def span_export(tmp_path_factory, finetuned_tagger, reconfigure):
    """Two fine-tuned backbones, a gazetteer, binding rules and learnt cuts."""
    splitter = WordSplitter(cut_rules=("digit-letter",), affix_cuts=(("", "ish "),))
    heuristics, directory = (RULES, *finetuned_tagger.heuristics), tmp_path_factory.mktemp("onnx")
    tagger = reconfigure(finetuned_tagger, heuristics=heuristics, splitter=splitter)
    export_onnx(tagger, directory)
    return tagger, directory


@pytest.fixture(scope="module")
def plain_export(tmp_path_factory, plain_tagger):
    export_onnx(plain_tagger, directory := tmp_path_factory.mktemp("onnx"))
    return plain_tagger, directory


@pytest.fixture(params=["span_export", "plain_export"])
def exported(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def sentences(small_corpus):
    """A random encoder finds little in other text."""
    return [*map(list, small_corpus.select(range(30)).sentences()), *EDGE_CASES]


@pytest.fixture
def export_variant(span_export, reconfigure, tmp_path):
    """The graph does not depend on which heuristics give its hints, nor on the windows."""

    def create_variant(*heuristics, **fields):
        tagger = reconfigure(span_export[0], heuristics=(RULES, *heuristics), **fields)
        shutil.copy(span_export[1] / "model.onnx", tmp_path)
        write_settings(tagger.model, tmp_path)
        return tagger, load_runner(tmp_path)

    return create_variant


def join_sentences(sentences):
    corpus = Corpus.from_sentences(sentences)
    return replace(corpus, record_offsets=np.array([0, corpus.sentence_count]))


def assert_same_tags(tagger, results, sentences):
    tagged = tagger.tag(join_sentences(sentences))
    [expected] = tagged.get_spans()
    assert [tag for result in results for tag in result.tags] == tagged.corpus.tags
    pairs = zip(sentences, results, strict=True)
    spans = [(" ".join(words[s[0] : s[1]]), *s[2:]) for words, r in pairs for s in r.spans]
    assert spans == [(s.text, s.label, pytest.approx(s.score, abs=5e-3)) for s in expected]
    return len(spans)


def assert_same_prediction(actual, expected):
    assert actual[:3] == expected[:3]
    assert actual.spans == [(*s[:4], pytest.approx(s.score, abs=5e-3)) for s in expected.spans]


def test_words_get_the_taggers_tags_and_scores(exported, sentences):
    tagger, runner = exported[0], load_runner(exported[1])
    sentences = [
        words for words in sentences if len(tagger.split(join_sentences([words]))) == len(words)
    ]
    assert sum(assert_same_tags(tagger, runner([words]), [words]) for words in sentences) > 10
    assert assert_same_tags(tagger, runner(sentences), sentences) > 10


def test_raw_text_gets_the_taggers_prediction(exported, small_corpus):
    tagger, runner = exported[0], load_runner(exported[1])
    for text in ["", *map(" ".join, EDGE_CASES), " ".join(small_corpus.texts[:30])]:
        assert_same_prediction(runner.predict(text), tagger(text))


def test_rules_and_cuts_apply_within_words_and_across_sentence_ends(span_export):
    tagger, runner = span_export[0], load_runner(span_export[1])
    text = "Write to Ana.Orr@Example.com in Apt. 4 Leeds. Take 250mg of xQz, Londonish."
    assert corpus_from_texts(text).sentence_count == 3
    assert_same_prediction(prediction := runner.predict(text), tagger(text))
    spans = {(span.text, span.label) for span in prediction.spans}
    assert spans >= {("Ana.Orr@Example.com", "PER"), ("Apt. 4", "LOC"), ("Q", "ORG")}
    assert {"250", "mg", "London", "ish"} <= set(prediction.words)
    words = ["Take", "250mg", "of", "xQz", "Londonish"]
    [result] = runner([words])
    assert result.tags == tagger([words])[0].tags
    assert (3, 4, "ORG", pytest.approx(1)) in result.spans


def test_the_card_runs_without_pytorch(exported, read_snippet, run_without):
    tagger, directory = exported
    code = read_snippet(directory) + "import json; print(json.dumps(result))"
    blocked = ["torch", "transformers", "leaqi_torch", "onnx", "spacy", "tqdm"]
    tags, spans = json.loads(run_without(blocked, code, directory).splitlines()[-1])
    expected = tagger("Nora Vance rode to Oban.")
    assert tags == expected.tags
    assert [s[3] for s in spans] == pytest.approx([s.score for s in expected.spans], abs=5e-3)


def test_the_runner_defines_every_name_that_it_uses(plain_export):
    path = plain_export[1] / "onnx_tagger.py"
    blocks, used = [compile(path.read_text("utf-8"), path.name, "exec")], set()
    for block in blocks:
        blocks += [constant for constant in block.co_consts if isinstance(constant, type(block))]
        used |= {op.argval for op in dis.get_instructions(block) if op.opname == "LOAD_GLOBAL"}
    assert "apply_rules" in used and not used.difference(runpy.run_path(path), dir(builtins))
    assert "from leaqi_torch" not in path.read_text("utf-8")


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "fast-v2"])
def test_stored_checkpoints_export_without_their_centers(name, tmp_path):
    export_onnx(FIXTURES / name, tmp_path)
    tagger = Tagger(load_public_model(Tagger.load(FIXTURES / name, precision="full"), True))
    runner = load_runner(tmp_path)
    for expected in json.loads((FIXTURES / name / "expected.json").read_text())["predictions"]:
        assert_same_prediction(runner.predict(expected["text"]), tagger(expected["text"]))
    assert "sequence_ids" not in [item.name for item in runner.session.get_inputs()]
    assert tagger.policy.centers is None


def test_the_graph_is_standard_and_no_file_names_a_local_path(
    span_export, find_files, tmp_path_factory
):
    path = span_export[1] / "model.onnx"
    onnx.checker.check_model(path, full_check=True)
    assert [entry.domain for entry in onnx.load(path).opset_import] == [""]
    assert b".py" not in path.read_bytes()
    assert not find_files(span_export[1], tmp_path_factory.getbasetemp())


def test_empty_and_invalid_input(span_export, plain_export):
    runner = load_runner(span_export[1])
    assert runner([]) == []
    assert runner([[], ["the"], []]) == [([], []), (["O"], []), ([], [])]
    with pytest.raises(TypeError, match="list of sentences"):
        runner(["Nora", "rode"])
    with pytest.raises(ValueError, match="takes no hints"):
        load_runner(plain_export[1])([["Nora"]], [["WORD"]])


def test_sentences_are_encoded_separately_without_context(export_variant, gazetteer, sentences):
    tagger, runner = export_variant(gazetteer, context=False, splitter=WordSplitter())
    assert len(runner.prepare_inputs(join_sentences(sentences[:3]))[1]["input_ids"]) == 3
    assert_same_tags(tagger, runner(sentences), sentences)


def test_lists_expressions_and_plain_patterns_run_in_the_export(export_variant):
    rules = [
        ("ORG", "Apple"),
        ("LOC", "Port Ellis"),
        ("PER", [{"lower": "ellis"}, {"TEXT": "van"}, {"LOWER": "dam"}]),
        ("ORG", [{"LOWER": "acme"}, {"ORTH": "("}, {"LOWER": "co"}]),
        ("LOC", [{"LOWER": "Mars"}]),  # spaCy never matches these two
        ("LOC", [{"LOWER": "new york"}]),
    ]
    tagger, runner = export_variant(
        SpacyPatterns({"label": label, "pattern": pattern} for label, pattern in rules),
        Gazetteer({"apple": "LOC"}),
        Regexes([(r"Z\d", "ORG")]),
        Lexicon({"quill": "B-PER"}),
    )
    text = "Apple apple Port Ellis van DAM , Port Ellis Van Dam ACME ( Co Mars new york Z9 Quill ."
    corpus = join_sentences([text.split()])
    expected = tagger.model.config.compute_hints(corpus).tolist()
    assert runner.prepare_inputs(corpus)[1]["hints"].tolist() == expected
    assert len(set(expected)) == len(tagger.tagset)
    overridden = replace(corpus, heuristic_tags=[None] * len(corpus))
    assert set(runner.prepare_inputs(overridden)[1]["hints"]) == {-1}


def test_hints_must_be_given_for_other_heuristics(export_variant):
    patterns = SpacyPatterns([{"label": "ORG", "pattern": [{"IS_TITLE": True, "OP": "+"}]}])
    (tagger, runner), words = export_variant(patterns), [["Zed", "Quill", "rode"]]
    assert_same_tags(tagger, runner(words, [["B-ORG", "I-ORG", "O"]]), words)
    for hints in (None, [["O"]]):
        with pytest.raises(ValueError, match="needs hints"):
            runner(words, hints)
    with pytest.raises(ValueError, match="'ORG' is not one of"):
        runner(words, [["ORG", "ORG", None]])


def test_a_heuristic_model_is_not_named(export_variant, tmp_path, find_files, read_snippet):
    export_variant(ModelHeuristic("/home/zyx/model", lazy=True))
    assert not find_files(tmp_path, "/home/zyx")
    assert "hints=" in read_snippet(tmp_path) and "predict" not in read_snippet(tmp_path)


def test_a_graph_with_other_scores_is_not_kept(plain_export, tmp_path, monkeypatch):
    tagger, directory = plain_export
    other = tagger.model.replace(policy=tagger.policy.replace(weight=tagger.policy.weight + 1))
    monkeypatch.setattr(
        "leaqi_torch.export.onnx_graph.write_graph",
        lambda model, names, path: shutil.copy(directory / path.name, path),
    )
    with pytest.raises(LeaqiError, match="does not give the tagger's scores"):
        export_onnx(Tagger(other), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_command_names_the_missing_extra(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("leaqi_torch.export.onnx.find_spec", lambda name: None)
    result = CliRunner().invoke(main, ["export", str(trained[1]), "--out", str(tmp_path)])
    assert result.exit_code == 1
    assert 'pip install ".[onnx]"' in result.stderr

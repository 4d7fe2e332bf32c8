import json
from dataclasses import replace

import pytest
from click.testing import CliRunner
from transformers import pipeline

from leaqi_torch import BindingRules, Corpus, LeaqiError, Span, TagSet, export_transformers
from leaqi_torch.cli import main
from leaqi_torch.corpus import Tagged, corpus_from_texts
from leaqi_torch.export.token_classifier import encode_examples, score_pipeline


@pytest.fixture(scope="module")
def distilled(tmp_path_factory, trained, small_corpus):
    """A random encoder cannot generalise, so it is scored on the text that it learns from."""
    directory = tmp_path_factory.mktemp("student")
    options = {"data": small_corpus.unlabelled(), "test": small_corpus, "epochs": 50}
    return export_transformers(trained[0].tagger, directory, **options), directory


def test_subwords_get_the_tags_that_aggregation_expects(encoder):
    corpus = corpus_from_texts(["Zqx Qz, to \u200b Xq. Qq", "", "to"])
    assert corpus.words == ["Zqx", "Qz", ",", "to", "\u200b", "Xq", ".", "Qq", "to"]
    tags = ["B-PER", "I-PER", "O", "O", "B-PER", "B-LOC", "O", "B-LOC", "O"]
    tagged = Tagged(replace(corpus, tags=tags), TagSet(("LOC", "PER")))
    tokenizer = encoder.backbones[0].tokenizer
    first, second = encode_examples(tagged, tokenizer, corpus.record_word_offsets)
    tokens = tokenizer.convert_ids_to_tokens(first[:, 0].tolist())
    assert " ".join(tokens) == "[CLS] Z ##q ##x Q ##z , to X ##q . Q ##q [SEP]"
    assert " ".join(tagged.tagset.names(first[1:-1, 1].numpy())) == (
        "B-PER I-PER I-PER I-PER I-PER O O B-LOC I-LOC O B-LOC I-LOC"
    )
    assert second[:, 1].tolist() == [-100, 0, -100]


def test_a_pipeline_is_scored_by_character_offsets():
    spans = [
        Span(5, 8, "DOSE", "250"),
        Span(8, 10, "UNIT", "mg"),
        Span(0, 10, "STEP", "Take 250mg"),
    ]
    gold = corpus_from_texts("Take 250mg").with_gold(["B-STEP", "I-STEP"], [spans])
    entities = [
        {"start": 4, "end": 8, "entity_group": "DOSE"},
        {"start": 8, "end": 9, "entity_group": "UNIT"},
    ]
    assert score_pipeline(lambda _: entities, gold, TagSet.of(gold)) == pytest.approx(2 / (2 + 3))


def test_the_student_is_near_its_teacher(distilled):
    result, _ = distilled
    assert result.teacher_score > 0.5
    assert result.student_score > result.teacher_score - 0.05


@pytest.mark.parametrize("strategy", ["simple", "first", "average", "max"])
def test_each_aggregation_gives_the_taggers_spans(distilled, trained, small_corpus, strategy):
    tag = pipeline("token-classification", str(distilled[1]), aggregation_strategy=strategy)
    tagged = trained[0].tagger.tag(small_corpus.select(range(40)))
    assert score_pipeline(tag, tagged.corpus, tagged.tagset) > 0.85


def test_the_card_runs_without_this_package(distilled, read_snippet, run_without):
    code = read_snippet(distilled[1]) + "print(tag('to ' * 500, ignore_labels=[])[-1]['end'])"
    assert run_without(["leaqi_torch"], code, distilled[1]).splitlines()[-1] == "1499"


def test_the_directory_names_no_local_path(distilled, tmp_path_factory, find_files):
    assert not find_files(distilled[1], tmp_path_factory.getbasetemp())


def test_plain_tags_are_scored_word_by_word(plain_tagger, plain_corpus, tmp_path):
    test = plain_corpus.select(range(30))
    result = export_transformers(plain_tagger, tmp_path, data=plain_corpus, test=test, epochs=30)
    assert result.metric == "accuracy"
    assert result.student_score == pytest.approx(result.teacher_score, abs=0.06)
    assert "I-WORD" in json.loads((tmp_path / "config.json").read_text())["label2id"]


def test_it_starts_from_the_first_backbone_and_reports_binding_rules(
    finetuned_tagger, reconfigure, small_corpus, tmp_path, caplog
):
    rules = BindingRules([("Oban", "LOC")])
    tagger = reconfigure(finetuned_tagger, heuristics=(rules, *finetuned_tagger.heuristics))
    export_transformers(tagger, tmp_path, data=small_corpus.select(range(10)), epochs=1)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["model_type"], config["num_hidden_layers"]) == ("bert", 2)
    assert "cannot carry binding rules" in caplog.text
    assert "cannot carry binding rules" in (tmp_path / "README.md").read_text()


def test_the_command_distils_raw_text_into_another_encoder(
    trained, tiny_roberta, small_corpus, tmp_path
):
    text, out = tmp_path / "text.txt", tmp_path / "out"
    text.write_text("\n".join(small_corpus.texts[:10]))
    arguments = ["--data", text, "--student", tiny_roberta, "--epochs", 1, "--no-word-lists"]
    result = CliRunner().invoke(main, map(str, ["export", trained[1], *arguments, "--out", out]))
    assert result.exit_code == 0, result.output
    assert result.stdout.endswith("epochs: 1.\n")
    assert json.loads((out / "config.json").read_text())["model_type"] == "roberta"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--format", "transformers"], "Give --data"), (["--test", "x"], "--test is only for")],
)
def test_options_must_suit_the_format(tmp_path, arguments, message):
    result = CliRunner().invoke(main, ["export", "run", "--out", str(tmp_path), *arguments])
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("sentences", [[], [["the"]], [["\u200b"]]])
def test_text_without_spans_is_refused(trained, tmp_path, sentences):
    with pytest.raises(LeaqiError, match="finds nothing"):
        export_transformers(trained[0].tagger, tmp_path, data=Corpus.from_sentences(sentences))

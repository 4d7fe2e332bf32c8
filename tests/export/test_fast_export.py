import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers
from click.testing import CliRunner

from leaqi_torch import (
    BindingRules,
    Corpus,
    Encoder,
    LeaqiError,
    Tagger,
    evaluate,
    export_checkpoint,
    export_fast,
    export_onnx,
    train,
)
from leaqi_torch.cli import main
from leaqi_torch.export.distillation import substitute_words, swap_mentions


@pytest.fixture(scope="module", params=["default", "smallest"])
def exported(request, tmp_path_factory, trained, small_corpus):
    """A random encoder cannot generalise, so it is scored on the text that it learns from."""
    directory = tmp_path_factory.mktemp(request.param)
    options = {"data": small_corpus, "test": small_corpus, "size": request.param}
    return export_fast(trained[0].tagger, directory, **options), directory, request.param


def test_the_saved_student_is_smaller_and_near_its_teacher(exported, small_corpus):
    result, directory, size = exported
    student = Tagger.load(directory)
    [backbone] = student.encoder.backbones
    assert backbone.architecture["num_hidden_layers"] == {"default": 1, "smallest": 0}[size]
    assert result.teacher_score > 0.5
    assert result.student_score > result.teacher_score - 0.05
    assert evaluate(student, small_corpus).score == pytest.approx(result.student_score)
    assert len(student.heuristics) == 1


def test_texts_do_not_affect_each_other(exported, small_corpus):
    student, texts = Tagger.load(exported[1]), [*small_corpus.texts[:20], "", "to Oban " * 300]
    together = student(texts)
    assert [student(text).tags for text in texts] == [record.tags for record in together]
    assert any(record.spans for record in together)


def test_it_exports_to_onnx(exported, small_corpus, tmp_path):
    runner = pytest.importorskip("leaqi_torch.export.onnx_tagger").OnnxTagger
    export_onnx(exported[1], tmp_path)
    graph, student = runner(tmp_path), Tagger.load(exported[1], precision="full")
    for text in [*small_corpus.texts[:10], " ".join(small_corpus.words[:400])]:
        assert graph.predict(text).tags == student(text).tags


def test_it_can_be_shared_but_not_distilled_again(exported, small_corpus, tmp_path):
    student = Tagger.load(exported[1])
    export_checkpoint(exported[1], tmp_path / "copy")
    assert Tagger.load(tmp_path / "copy")(small_corpus.texts) == student(small_corpus.texts)
    with pytest.raises(LeaqiError, match="checkpoint that it came from"):
        export_fast(student, tmp_path / "again", data=small_corpus)


def test_the_directory_names_no_local_path(exported, tmp_path_factory, find_files):
    assert not find_files(exported[1], tmp_path_factory.getbasetemp())


def test_plain_tags_and_byte_pairs(plain_tagger, plain_corpus, tmp_path):
    options = {"data": plain_corpus, "test": plain_corpus, "size": "smallest", "epochs": 2}
    result = export_fast(plain_tagger, tmp_path, **options)
    assert result.student_score == pytest.approx(result.teacher_score, abs=0.06)
    assert evaluate(tmp_path, plain_corpus).score == pytest.approx(result.student_score)


def test_several_finetuned_backbones_teach_and_rules_still_bind(
    finetuned_tagger, reconfigure, small_corpus, tmp_path
):
    rules, text = BindingRules([("Qq", "ORG")]), small_corpus.select(range(20))
    teacher = reconfigure(finetuned_tagger, heuristics=(rules, *finetuned_tagger.heuristics))
    result = export_fast(teacher, tmp_path, data=text, test=text)
    assert result.student_score > result.teacher_score - 0.1 > 0.3
    assert (4, 6, "ORG") in [span[:3] for span in Tagger.load(tmp_path)("to aQqb").spans]


def test_the_command_keeps_a_named_student_whole_and_is_deterministic(
    trained, tiny_encoder, small_corpus, tmp_path
):
    text, out, manifests = tmp_path / "text.txt", tmp_path / "out", []
    text.write_text("\n".join(small_corpus.texts[:10]))
    arguments = ["--format", "fast", "--data", text, "--student", tiny_encoder, "--epochs", 1]
    for _ in range(2):
        words = map(str, [trained[1], *arguments, "--out", out, "--overwrite"])
        result = CliRunner().invoke(main, ["export", *words])
        assert result.exit_code == 0, result.output
        manifests.append(json.loads((out / "tagger.json").read_text()))
    assert manifests[0] == manifests[1]  # they name the weights by their digests
    assert Tagger.load(out).encoder.backbones[0].layer_count == 3


@pytest.mark.parametrize("sentences", [[], [["the"]]])
def test_text_without_spans_is_refused(trained, tmp_path, sentences):
    with pytest.raises(LeaqiError, match="finds nothing"):
        export_fast(trained[0].tagger, tmp_path, data=Corpus.from_sentences(sentences))


@pytest.mark.parametrize("kind", ["DistilBertModel", "ModernBertModel"])
def test_other_architectures(tiny_encoder, encoder, small_corpus, tmp_path, kind):
    directory, model_class = (
        shutil.copytree(tiny_encoder, tmp_path / "a"),
        getattr(transformers, kind),
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "pad_token_id": 0}
    config = model_class.config_class(vocab_size=len(encoder.backbones[0].tokenizer), **sizes)
    model_class(config).save_pretrained(directory)
    corpus = small_corpus.select(range(15))
    teacher = train(corpus, encoder=Encoder(directory, device="cpu"), strategy="dagger").tagger
    result = export_fast(teacher, tmp_path / "out", data=corpus, test=corpus, epochs=30)
    assert evaluate(tmp_path / "out", corpus).score == pytest.approx(result.student_score)
    assert result.student_score > 0.3


def test_the_encoder_of_a_translation_model_is_refused(trained, tiny_encoder, encoder, tmp_path):
    directory, size = (
        shutil.copytree(tiny_encoder, tmp_path / "a"),
        len(encoder.backbones[0].tokenizer),
    )
    config = transformers.T5Config(vocab_size=size, d_model=32, d_ff=32)
    transformers.T5EncoderModel(config).save_pretrained(directory)
    with pytest.raises(LeaqiError, match="cannot be a student"):
        export_fast(
            trained[1], tmp_path / "b", data=Corpus.from_sentences([["Oban"]]), student=directory
        )


def test_mentions_swap_within_their_label():
    corpus = Corpus.from_sentences([["A", "x", "P"], ["B", "B", "B"], ["y", "Q", "Q"]])
    spans, results = np.array([[0, 1, 0], [2, 3, 1], [3, 6, 0], [7, 9, 1]]), set()
    for random in map(np.random.default_rng, range(30)):
        positions, bounds = swap_mentions(corpus.sentence_offsets, spans, 1, random)
        sentences = np.split(positions, bounds[1:-1])
        results.add(" ".join("".join(corpus.words[i] for i in row) for row in sentences))
    assert results == {"AxP BBB yQQ", "BBBxP A yQQ", "AxQQ BBB yP", "BBBxQQ A yP"}


def test_a_mention_across_a_sentence_end_is_not_swapped():
    spans, random = np.array([[0, 1, 0], [1, 4, 0]]), np.random.default_rng(3)
    for _ in range(10):
        positions, bounds = swap_mentions(np.array([0, 3, 5]), spans, 1, random)
        assert (positions.tolist(), bounds.tolist()) == ([0, 1, 2, 3, 4], [0, 3, 5])


def test_substitution_changes_spans_most_and_all_their_mentions_alike(encoder):
    corpus = Corpus.from_sentences([["London", "and", "London", "."], [], ["the", "end"]])
    corpus, spans = replace(corpus, heuristic_tags=list("abcdef")), np.array([[0, 1, 0], [2, 3, 0]])
    copies = substitute_words(corpus, spans, encoder.backbones[0], 800, np.random.default_rng(0))
    rows = [words for text in copies.texts if len(words := text.split()) == 4]
    assert len(copies) == pytest.approx(800, abs=6) and len(rows) > 180
    assert all(row[0] == row[2] and row[3] == "." for row in rows)
    assert sum(row[0] != "London" for row in rows) > 2 * sum(row[1] != "and" for row in rows) > 0
    assert copies.heuristic_tags[:4] == list("abcd")

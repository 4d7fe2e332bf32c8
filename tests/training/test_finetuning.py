import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from synthetic import answer_questions

from leaqi_torch import (
    Encoder,
    Features,
    Finetuning,
    LeaqiModel,
    Problem,
    Settings,
    Tagger,
    TagSet,
    Trainer,
    TrainingArguments,
    evaluate,
    train,
)
from leaqi_torch.experts import AnswerLog

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def find_changed(before, after):
    pairs = zip(before.named_parameters(), after.parameters(), strict=True)
    return {name for (name, old), new in pairs if not torch.equal(old, new)}


def test_both_losses_reach_the_encoder(trained, small_corpus):
    model = LeaqiModel.from_pretrained(trained[1], device="cpu")
    text = small_corpus.select(range(8))
    batch = model.collate(
        replace(text, tags=[tag if i % 2 else None for i, tag in enumerate(text.tags)])
    )
    weight = model.encoder.backbones[0].transformer.encoder.layer[0].output.dense.weight
    policy_only, both = (torch.autograd.grad(model(batch, w).loss, weight)[0] for w in (0, 1))
    assert policy_only.any() and (both - policy_only).norm() > 0.01 * policy_only.norm()


def test_forward_gives_the_scores_of_prediction(trained, small_corpus):
    model = LeaqiModel.from_pretrained(trained[1], device="cpu", precision="full")
    output = model(model.collate(text := small_corpus.select(range(8)).unlabelled()))
    assert output.loss is None
    torch.testing.assert_close(
        output.scores, model.policy(Tagger(model).words(text)), atol=0.05, rtol=0
    )


def test_a_model_trained_by_hand_predicts_and_saves_its_new_weights(
    trained, small_corpus, tmp_path
):
    model, text = (
        LeaqiModel.from_pretrained(trained[1], device="cpu"),
        small_corpus.select(range(8)),
    )
    before, optimizer = (
        Tagger(model)(text.texts),
        torch.optim.AdamW(model.encoder.parameters(), 0.01, fused=True),
    )
    model(model.collate(text)).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    assert Tagger.load(tmp_path, device="cpu")(text.texts) == Tagger(model)(text.texts) != before


@pytest.mark.parametrize(("layers", "expected"), [(1, {"2"}), (None, {"0", "1", "2"})])
def test_the_saved_heads_and_the_chosen_layers_are_trained(
    encoder, small_corpus, gazetteer, tmp_path, layers, expected
):
    options = {"encoder": encoder, "budget": 40, "heuristics": [gazetteer]}
    frozen = train(small_corpus, **options).tagger.model
    train(small_corpus, finetune=Finetuning(layers=layers, epochs=1), out=tmp_path, **options)
    changed = find_changed(frozen, LeaqiModel.from_pretrained(tmp_path, device="cpu"))
    assert {name.split(".")[6] for name in changed if ".layer." in name} == expected
    assert {"policy.weight", "policy.hidden_weight", "difference_classifier.weight"} <= changed


def test_a_pretrained_encoder_learns_held_out_text_and_fine_tuning_keeps_that(
    example, example_corpus, download
):
    def score(**arguments):
        trainer = Trainer(
            download("sentence-transformers/all-MiniLM-L6-v2"),
            TrainingArguments(budget=60, answers="span", device="cpu", **arguments),
            train_dataset=example_corpus.select(range(200)),
            eval_dataset=example / "test.tsv",
        )
        trainer.train()
        return trainer.evaluate().score

    assert score(epoch_count=2) > (frozen := score()) - 0.02
    assert frozen > 0.65


def test_the_loop_refreshes_its_features_and_sees_only_answers(
    encoder, small_corpus, gazetteer, tmp_path
):
    def run(data, name, refresh_at):
        plan = Finetuning(epochs=2, learning_rate=1e-3, refresh_at=refresh_at)
        options = {"heuristics": [gazetteer], "encoder": encoder, "labels": "LOC,ORG,PER"}
        tagger = train(data, budget=50, finetune=plan, out=tmp_path / name, **options).tagger
        with AnswerLog(tmp_path / name / "answers.sqlite") as log:
            return log.answers(data, tagger.tagset).positions.tolist(), tagger

    (refreshed, tagger), (plain, _) = run(small_corpus, "a", (18,)), run(small_corpus, "b", ())
    assert refreshed[:18] == plain[:18]
    assert refreshed != plain
    tags = [tag if i in refreshed else "B-ORG" for i, tag in enumerate(small_corpus.tags)]
    assert not find_changed(
        tagger.model, run(replace(small_corpus, tags=tags), "c", (18,))[1].model
    )


def test_the_stream_trains_a_copy_of_the_encoder_online(tiny_encoder, small_corpus):
    encoder, tagset = Encoder(tiny_encoder, device="cpu"), TagSet.of(small_corpus)
    problem = Problem(Features(corpus=small_corpus, encoder=encoder), tagset)
    settings = Settings(strategy="active", schedule="stream")
    learner = problem.learner(settings, finetuning=Finetuning(learning_rate=1e-3))
    schedule = answer_questions(learner, tagset.ids(small_corpus.tags), 150).schedule
    assert len(find_changed(encoder, schedule.finetuner.model.encoder)) > 10
    distances = (schedule.task.words.vectors - learner.task.words.vectors).norm(dim=1)
    is_read = schedule.is_read[small_corpus.find_sentences(range(len(small_corpus)))]
    assert distances[is_read].max() > 0.1 and not distances[~is_read].any()


def test_two_processes_against_one(example, tiny_encoder, tmp_path):
    data = example / "test.tsv"
    script = Path(__file__).with_name("two_process_job.py")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    environment = os.environ | {
        "LEAQI_CACHE": str(tmp_path / "cache"),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
    }
    command = [*launch, script, data, tiny_encoder, tmp_path]
    output = subprocess.check_output(command, env=environment, text=True, timeout=200)

    (report,) = map(json.loads, output.splitlines())
    options = {"test": data, "encoder": tiny_encoder, "device": "cpu"}
    alone = train(data, budget=30, **options)
    assert len(set(report["asked"])) == len(report["asked"]) == 30
    assert report["tags"] == alone.tagger(report["text"]).tags
    together = Tagger.load(tmp_path / "frozen", device="cpu")
    torch.testing.assert_close(together.policy.weight, alone.tagger.policy.weight)
    assert report["tuned"] == evaluate(tmp_path / "tuned", data).score
    assert report["tuned"] == pytest.approx(
        train(data, finetune=True, **options).metrics.score, abs=0.03
    )

"""`Trainer`, its arguments and its callbacks."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from leaqi_torch import (
    LeaqiError,
    LeaqiModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    evaluate,
)
from leaqi_torch import trainer as trainer_module


class EventRecorder(TrainerCallback):
    def __init__(self, max_round_count=None):
        self.max_round_count, self.query_counts, self.evaluations = max_round_count, [], []

    def on_round_end(self, trainer):
        self.query_counts.append(trainer.state.query_count)
        trainer.state.should_stop |= trainer.state.round_count == self.max_round_count

    def on_evaluate(self, trainer, split, scores):
        self.evaluations.append((split, trainer.state.query_count, scores.score))


@pytest.fixture
def create_trainer(small_corpus, example_corpus, encoder, tmp_path):
    def create(*callbacks, **arguments):
        args = TrainingArguments(output_directory=tmp_path / "run", **arguments)
        data = small_corpus.select(range(20)), example_corpus.select(range(200, 230))
        return Trainer(
            encoder, args, train_dataset=data[0], eval_dataset=data[1], callbacks=callbacks
        )

    return create


@pytest.fixture
def finetunings(monkeypatch):
    """The query count at each fine-tuning."""
    query_counts = []

    def finetune(model, task, labels, *arguments, original=trainer_module.finetune, **options):
        query_counts.append(len(labels.answered.positions))
        return original(model, task, labels, *arguments, **options)

    monkeypatch.setattr(trainer_module, "finetune", finetune)
    return query_counts


@pytest.mark.parametrize("schedule", ["pool", "stream"])
def test_callbacks_and_metrics_see_rounds_and_evaluations(create_trainer, tmp_path, schedule):
    trainer = create_trainer(recorder := EventRecorder(), budget=30, eval_at=[9], schedule=schedule)
    with pytest.raises(LeaqiError, match="finished train"):
        trainer.evaluate()
    run = trainer.train()
    assert len(recorder.query_counts) == trainer.state.round_count > 2
    assert recorder.query_counts == sorted(recorder.query_counts)
    assert recorder.evaluations == [("dev", p.expert_queries, p.score) for p in run.metrics.curve]
    history = json.loads((tmp_path / "run" / "metrics.json").read_text())["log_history"]
    assert history == [{"expert_queries": n, "dev_f1": f1} for _, n, f1 in recorder.evaluations]
    assert (history[0]["expert_queries"], trainer.evaluate().score) == (9, history[1]["dev_f1"])


def test_a_callback_can_stop_the_queries_and_the_tagger_is_saved(
    create_trainer, small_corpus, tmp_path
):
    trainer = create_trainer(recorder := EventRecorder(2), budget=90)
    assert trainer.train().metrics.expert_queries == recorder.query_counts[1] < 90
    assert trainer.evaluate(small_corpus).score == evaluate(tmp_path / "run", small_corpus).score


def test_unset_arguments_come_from_the_project_and_then_from_the_defaults(create_trainer):
    create_trainer(budget=6, trust=0.7, seed=2).train()
    settings = create_trainer(resume=True, seed=3).train().metrics.settings
    assert [settings[name] for name in ("budget", "trust", "seed", "tasting")] == [
        6,
        0.7,
        3,
        "stap",
    ]


def test_a_fine_tuning_argument_implies_fine_tuning_unless_it_is_turned_off():
    args = TrainingArguments(epoch_count=2)
    assert args.get_finetuning().epochs == 2
    assert replace(args, finetune=False).get_finetuning() is None
    assert (
        args.with_defaults({"finetune": False, "finetune_layers": 1}).get_finetuning().layers == 1
    )


def test_fine_tuning_reports_its_losses_and_saves_the_trained_model(create_trainer, tmp_path):
    class LossRecorder(TrainerCallback):
        def on_step_end(self, trainer, loss):
            steps.append((trainer.state.step, trainer.state.step_count))

        def on_epoch_end(self, trainer, loss):
            epochs.append({"expert_queries": 30, "epoch": trainer.state.epoch, "loss": loss})

    steps, epochs = [], []
    trainer = create_trainer(
        LossRecorder(), budget=30, epoch_count=2, batch_size=5, learning_rate=1e-3
    )
    trainer.train()
    assert steps == [(step, len(steps)) for step in range(1, len(steps) + 1)]
    assert [row["epoch"] for row in epochs] == [1, 2] and 6 <= len(steps) <= 10
    create_trainer(resume=True).train()
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["log_history"][:2] == epochs
    saved = LeaqiModel.from_pretrained(tmp_path / "run")
    torch.testing.assert_close(saved.policy.state_dict(), trainer.model.policy.state_dict())


def test_a_given_model_supplies_the_encoder(trained, small_corpus):
    model = LeaqiModel.from_pretrained(trained[1])
    trainer = Trainer(model, TrainingArguments(budget=3), train_dataset=small_corpus)
    assert trainer.model is model
    trainer.train()
    assert trainer.model is not model and trainer.model.encoder is model.encoder


def test_resuming_repeats_no_fine_tuning(create_trainer, finetunings):
    first = create_trainer(budget=20, epoch_count=1, refresh_at=[8]).train()
    second = create_trainer(resume=True).train()
    assert finetunings == [8, 20]
    assert second.metrics.score == first.metrics.score
    create_trainer(resume=True, budget=24).train()
    create_trainer(resume=True, epoch_count=2).train()
    assert finetunings == [8, 20, 24, 24]


def test_a_failure_after_fine_tuning_does_not_lose_it(create_trainer, finetunings):
    class FailingCallback(TrainerCallback):
        def on_evaluate(self, trainer, split, scores):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_trainer(FailingCallback(), budget=9, epoch_count=1).train()
    assert create_trainer(resume=True).train().metrics.expert_queries == 9
    assert finetunings == [9]


def test_tensorboard_receives_losses_and_scores(create_trainer, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer = create_trainer(budget=12, eval_at=[5], epoch_count=1, report_to="tensorboard")
    run = trainer.train()
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    expected = [(point.expert_queries, pytest.approx(point.score)) for point in run.metrics.curve]
    assert [(event.step, event.value) for event in events.Scalars("dev/f1")] == expected
    assert len(events.Scalars("train/loss")) == trainer.state.step_count > 0


def test_the_next_run_removes_the_drafts_of_a_killed_save(create_trainer, tmp_path):
    code = (
        "import os, sys, pathlib; from leaqi_torch.corpus.outputs import replace_atomically\n"
        "with replace_atomically(pathlib.Path(sys.argv[1])) as draft:\n"
        "    draft.write_text('{'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "run" / "tagger.json"], timeout=120)
    assert list((tmp_path / "run").glob(".leaqi-*"))
    with create_trainer(budget=1).open():
        assert not list((tmp_path / "run").glob(".leaqi-*"))

"""Fine-tuning against transformers.Trainer and against the frozen model."""

import os
import time
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from benchmarks.peers import train_classifier
from benchmarks.quality import find_file, train_task
from leaqi_torch import Finetuning, TagSet, read_corpus, train
from leaqi_torch.corpus import Tagged
from leaqi_torch.evaluation.scores import score
from leaqi_torch.modeling.devices import choose_device

TASKS = ("restaurants", "software", "genia")


def race(options, task, encoder, peer_encoder, **recipe):
    """Return both test scores. Nothing is cached, and scoring is not timed."""
    corpus, dev, test = (read_corpus(find_file(options, task, s)) for s in ("train", "dev", "test"))
    tagset, device, scores = TagSet.of(corpus), choose_device(options.device), []

    def train_ours():
        tagger = train(
            corpus, strategy="dagger", encoder=encoder, device=options.device, finetune=True
        ).tagger
        return lambda gold: tagger.tag(gold.unlabelled())

    def train_peer():
        predict = train_classifier(peer_encoder, corpus, device, **recipe)
        return lambda gold: Tagged(
            replace(gold, tags=tagset.names(predict(gold).argmax(1).numpy())), tagset
        )

    if device.type == "cuda":  # loads libraries and kernels
        sample = dev.select(range(min(100, dev.record_count)))
        train(sample, encoder=encoder, finetune=Finetuning(epochs=1))
        train_classifier(peer_encoder, sample, device, epoch_count=1)
    for name, function in ("leaqi", train_ours), ("Trainer", train_peer):
        with TemporaryDirectory() as cache, patch.dict(os.environ, LEAQI_CACHE=cache):
            start, cpu_start = time.perf_counter(), time.process_time()
            tag = function()
            times = (
                f"{time.perf_counter() - start:.1f} s, {time.process_time() - cpu_start:.0f} of CPU"
            )
        results = [100 * score(gold, tag(gold)).score for gold in (dev, test)]
        print(f"{task}, {name}: dev {results[0]:.1f}, test {results[1]:.1f}; {times}", flush=True)
        scores.append(results[1])
    return scores


def run_finetuning_ncbi(options):
    """Every label of NCBI disease, both from bert-base-cased. Trainer has BERT's usual recipe."""
    encoder = options.encoder or "google-bert/bert-base-cased"
    race(options, "ncbi-disease", encoder, encoder)


def run_finetuning_tasks(options):
    """Every label of three user tasks: the default encoder against Trainer on roberta-base."""
    peer_encoder = options.encoder or "FacebookAI/roberta-base"
    recipe = {"epoch_count": 8, "learning_rate": 1e-4}
    scores = [
        race(options, task, options.encoder, peer_encoder, **recipe)
        for task in options.only or TASKS
    ]
    print("mean test F1: leaqi {:.1f}, Trainer {:.1f}".format(*np.mean(scores, 0)))


def run_finetuning_budget(options):
    """The same 250 span answers, frozen and fine-tuned."""
    for task in options.only or TASKS:
        runs = (
            train_task(options, task, budget=250, answers="span", finetune=f) for f in (False, True)
        )
        print(
            "{}: frozen {:.1f}, fine-tuned {:.1f}".format(
                task, *(100 * r.metrics.score for r in runs)
            ),
            flush=True,
        )

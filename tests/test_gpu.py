"""Each GPU path against the plain one on the CPU. Without a GPU, they run on a stand-in."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leaqi_torch import (
    Corpus,
    Encoder,
    FeatureCache,
    Features,
    Finetuning,
    Problem,
    Settings,
    Tagger,
    evaluate,
    export_fast,
    export_transformers,
    read_corpus,
    train,
)

GPU = "standin" if "stand_in_gpu" in sys.modules else "cuda" if torch.cuda.is_available() else None
on_gpu = pytest.mark.skipif(not GPU, reason="needs a CUDA GPU")


@pytest.mark.skipif(bool(GPU), reason="the tests below run by themselves")
def test_no_tensor_is_misplaced_on_a_stand_in():
    command = [sys.executable, "-m", "pytest", "-p", "stand_in_gpu", "--tb=short", __file__]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[:2]))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed, 2 skipped" in done.stdout


@on_gpu
@pytest.mark.parametrize(("precision", "similarity"), [("full", 0.9999), ("fast", 0.999)])
def test_features_equal_the_cpus(tiny_encoder, small_corpus, precision, similarity):
    plain = Encoder(tiny_encoder, device="cpu", precision="full").encode(small_corpus)
    fast = Encoder(tiny_encoder, device=GPU, precision=precision).encode(small_corpus)
    assert torch.cosine_similarity(plain.float(), fast.cpu().float()).min() > similarity


@on_gpu
def test_features_stay_on_a_fast_gpu_while_they_fit(
    tiny_encoder, small_corpus, tmp_path, monkeypatch
):
    cache, encoder = FeatureCache(tmp_path), Encoder(tiny_encoder, device=GPU)
    monkeypatch.setattr(Encoder, "inference_dtype", torch.bfloat16)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**9))
    kept = cache.get_features(encoder, small_corpus)
    assert (kept.device.type, cache.list_entries()) == (GPU, [])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (kept.nbytes, 10**9))
    assert torch.equal(kept.cpu(), cache.get_features(encoder, small_corpus))
    assert len(cache.list_entries()) == 1


@on_gpu
def test_a_checkpoint_gives_the_cpus_tags(trained, small_corpus):
    cpu, gpu = (Tagger.load(trained[1], device=d, precision="full") for d in ("cpu", GPU))
    assert gpu.tag(small_corpus).corpus.tags == cpu.tag(small_corpus).corpus.tags


@on_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"budget": 60},
        {"budget": 60, "finetune": Finetuning(epochs=1, refresh_at=(30,))},
        {"budget": 40, "questions_per_sentence": 3},
        {"budget": 20, "answers": "sentence"},
        {"budget": 400, "strategy": "sentence"},
        {"strategy": "dagger", "finetune": Finetuning(layers=1, epochs=1)},
        {"budget": 60, "schedule": "stream"},
        {"budget": 60, "schedule": "stream", "finetune": Finetuning(epochs=1)},
    ],
    ids=["pool", "tuned", "grouped", "sentence answers", "mnlp", "top layer", "stream", "online"],
)
def test_a_run_learns_what_a_cpu_does_from_its_answers(
    tiny_encoder, small_corpus, example, gazetteer, tmp_path, options
):
    """Rounding changes the questions, and so the score. The same answers must give the same one."""
    test = read_corpus(example / "test.tsv")
    options = {
        "finetune": False,
        "heuristic_feature": "portable",
        "encoder": tiny_encoder,
        "precision": "full",
        "test": test,
    } | options
    run = train(small_corpus, heuristics=[gazetteer], out=tmp_path / "gpu", device=GPU, **options)
    on_cpu = evaluate(Tagger.load(tmp_path / "gpu", device="cpu", precision="full"), test)
    assert on_cpu.score == pytest.approx(run.metrics.score, abs=0.005)
    shutil.copytree(
        tmp_path / "gpu", tmp_path / "cpu", ignore=shutil.ignore_patterns("tagger.json")
    )
    refitted = train(small_corpus, out=tmp_path / "cpu", resume=True, device="cpu", **options)
    assert refitted.metrics.score == pytest.approx(run.metrics.score, abs=0.03)
    assert run.metrics.score > 0.4


@pytest.mark.skipif(GPU != "cuda", reason="needs a CUDA GPU")
def test_every_label_fine_tunes_by_default(tiny_encoder, small_corpus):
    runs = (train(small_corpus, encoder=tiny_encoder, budget=budget) for budget in (None, 10))
    assert [run.tagger.encoder.name.endswith("fine-tuned") for run in runs] == [True, False]


class OperationCounter(TorchDispatchMode):
    """Counts the operations that touch the GPU: each is a kernel, a transfer or a view."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += any(torch.is_tensor(t) and not t.is_cpu for t in tree_leaves((args, kwargs)))
        return operation(*args, **kwargs or {})


@on_gpu
def test_gpu_operations_grow_neither_with_sentence_length_nor_with_the_questions(trained):
    tagger = Tagger.load(trained[1], device=GPU)

    def count(function, *arguments):
        with OperationCounter() as counter:
            function(*arguments)
        return counter.count

    def count_all(length, questions_per_sentence):
        text = Corpus.from_sentences([["London"] * (length + i) for i in range(20)])
        text = replace(text, tags=["B-LOC"] * len(text))
        problem = Problem(Features(corpus=text, encoder=tagger.encoder), tagger.tagset)
        settings = Settings(strategy="active", questions_per_sentence=questions_per_sentence)
        learner, model = problem.learner(settings), tagger.model
        step = lambda: model(model.collate(text)).loss.backward()  # noqa: E731
        step()
        return count(tagger.tag, text), count(step), count(learner.ask)

    assert count_all(5, 3) == count_all(90, 20)


@on_gpu
def test_a_student_learns_as_on_a_cpu(trained, small_corpus, tmp_path):
    options = {"data": small_corpus.select(range(60)), "test": small_corpus, "epochs": 20}
    cpu, gpu = (
        export_transformers(
            Tagger.load(trained[1], device=device), tmp_path / device, **options
        ).student_score
        for device in ("cpu", GPU)
    )
    assert gpu > cpu - 0.05 > 0.3


@on_gpu
@pytest.mark.parametrize("size", ["default", "smallest"])
def test_a_fast_export_learns_there_and_works_on_a_cpu(trained, small_corpus, tmp_path, size):
    text, tagger = small_corpus.select(range(30)), Tagger.load(trained[1], device=GPU)
    score = export_fast(tagger, tmp_path, data=text, test=text, size=size, epochs=10).student_score
    assert score > 0.4
    assert evaluate(Tagger.load(tmp_path, device="cpu"), text).score == pytest.approx(
        score, abs=0.02
    )

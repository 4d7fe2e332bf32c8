"""Speed on a CPU, as ratios within one run. Use an otherwise idle machine."""

import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import transformers

from benchmarks import peers
from benchmarks.quality import USER_TASKS, find_file, train_task
from leaqi_torch import Encoder, Tagger, export_fast, read_corpus, train
from leaqi_torch.modeling.hub import silence_transformers


def read_sentences(options, task, stem, word_count):
    """Return the first sentences of a file as raw texts."""
    corpus = read_corpus(find_file(options, task, stem))
    offsets = corpus.sentence_offsets[corpus.sentence_offsets <= word_count].tolist()
    return [" ".join(corpus.words[a:b]) for a, b in pairwise(offsets)], offsets[-1]


def measure_seconds(function, *arguments, **keywords):
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def race(contestants, texts, word_count):
    """Print each one's words per second, and the first one's speed as a multiple of that."""
    for function in contestants.values():
        function(texts[: 1 + len(texts) // 16])
    seconds = np.zeros(len(contestants))
    for part in range(3):  # interleaved, so that a drift in the machine's speed affects all alike
        seconds += [measure_seconds(function, texts[part::3]) for function in contestants.values()]
    for name, total in zip(contestants, seconds, strict=True):
        print(
            f"{name:42} {word_count / total:8,.0f} words/s {total / seconds[0]:6.2f}x", flush=True
        )


def create_peers(backbones, directory, libraries):
    """Each library in two set-ups: all threads on one batch, and two batches at a time."""
    contestants = {}
    for library in filter(find_spec, libraries):
        for worker_count in (1, 2) if library != "torchao" else (1,):
            with silence_transformers():
                parts = [peers.create_int8(library, b, directory, worker_count) for b in backbones]
            name = f"{library} int8, {worker_count} at a time"
            contestants[name] = lambda texts, parts=parts: [tag(texts) for tag in parts]
    return contestants


def run_cpu(options):
    """The default tagger against int8 libraries on its backbones, where those are installed."""
    tagger = train_task(options, "software", budget=100, device="cpu").tagger
    with TemporaryDirectory() as directory:
        for libraries, word_count in (["onnxruntime", "openvino"], 5000), (["torchao"], 100):
            contestants = create_peers(tagger.encoder.backbones, Path(directory), libraries)
            sentences = read_sentences(options, "ncbi-disease", "dev", word_count)
            race({"leaqi": tagger} | contestants, *sentences)  # torchao is too slow for more words


def run_export_quality(options):
    """Test F1 of the fast export of a tagger of 1,000 span answers, on its training text."""
    scores = []
    for task in options.only or USER_TASKS:
        tagger = train_task(options, task, budget=1000, answers="span").tagger
        data, test = (find_file(options, task, stem) for stem in ("train", options.split))
        with TemporaryDirectory() as directory:
            result = export_fast(tagger, Path(directory, "fast"), data=data, test=test)
        print(task, result, flush=True)
        scores.append((100 * result.teacher_score, 100 * result.student_score))
    print("mean: tagger {:.1f}, student {:.1f}".format(*np.mean(scores, 0)))


def run_export_speed(options):
    """The fast export against ONNX Runtime int8 on the first backbone."""
    tagger = train_task(options, "software", budget=100, device="cpu").tagger
    data = read_corpus(find_file(options, "software", "train")).select(range(20))
    with TemporaryDirectory() as name:
        directory, students = Path(name), {}
        for size in "default", "smallest":
            export_fast(tagger, directory / size, data=data, size=size, epochs=1)
            students[size] = Tagger.load(directory / size, device="cpu")
        contestants = create_peers(tagger.encoder.backbones[:1], directory, ["onnxruntime"])
        race(students | contestants, *read_sentences(options, "ncbi-disease", "dev", 10_000))


def run_overhead(options):
    """All but the encoder: the default's tokenizers, on backbones of no layers and width 1."""
    corpus = read_corpus(find_file(options, "ncbi-disease", "dev"))
    texts, word_count = read_sentences(options, "bc5cdr", "test", 10**6)
    with TemporaryDirectory() as directory, silence_transformers():
        paths = []
        for backbone in Encoder(device="cpu").backbones:
            sizes = {"hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1}
            config = transformers.BertConfig(vocab_size=len(backbone.tokenizer), **sizes)
            paths.append(Path(directory, str(len(paths))))
            transformers.BertModel(config).save_pretrained(paths[-1])
            backbone.tokenizer.save_pretrained(paths[-1])
        tagger = train(corpus, encoder=Encoder(paths, device="cpu"), strategy="dagger").tagger
        for name in "with new words", "with words seen before":
            print(f"{name}: {word_count / measure_seconds(tagger, texts):,.0f} words/s")


def run_startup(options):
    """The command `leaqi predict` on one sentence: the median of three runs."""
    with TemporaryDirectory() as directory:
        train_task(options, "software", budget=100, out=directory)
        command = [sys.executable, "-m", "leaqi_torch", "predict", directory, "-"]
        predict = partial(subprocess.check_output, command, input=b"I use NumPy with Python 3.\n")
        print(f"{statistics.median(measure_seconds(predict) for _ in range(3)):.1f} s")

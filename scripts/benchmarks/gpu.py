"""A GPU's speed beside transformers. It needs no data, network or download.

By default the backbones have the default encoder's shapes and random weights, and the text is
generated. --encoder and --data with --only TASK give real ones.
"""

import os
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from benchmarks import peers
from benchmarks.quality import find_file
from leaqi_torch import Corpus, Encoder, Finetuning, TagSet, read_corpus, train
from leaqi_torch.modeling.crf import PackedSequences, run_forward_backward
from leaqi_torch.modeling.devices import choose_device
from leaqi_torch.modeling.hub import silence_transformers

WORD_COUNT = 200_000
LABELS = ("LOC", "MISC", "ORG", "PER")


def generate_corpus(word_count, seed):
    """Zipf-distributed words. A name's label shows in its last syllable, or in the word before."""
    vocabulary = np.random.default_rng(0)
    syllables = [c + v + e for c in "bdfgklmnprstvz" for v in "aeiou" for e in ("", "n", "r")]
    words = [
        "".join(vocabulary.choice(syllables, 1 + (i > 200) + (i > 6000))) for i in range(20_000)
    ]
    random, sentences, tags = np.random.default_rng(seed), [], []
    odds = 1 / np.arange(3, len(words) + 3)
    draws = iter(random.choice(len(words), 3 * word_count, p=odds / odds.sum()))
    while word_count > 0:
        sentence, labels = [], []
        for _ in range(int(np.clip(random.lognormal(2.6, 0.5), 3, 70))):
            label, length = random.integers(len(LABELS)), random.integers(1, 4)
            if random.random() < 0.9:
                sentence, labels = [*sentence, words[next(draws)]], [*labels, "O"]
                continue
            suffix = ("ia", "ese", "co", "son")[label] if random.random() < 0.7 else ""
            sentence += [("at", "as", "for", "by")[label] if random.random() < 0.7 else "of"]
            sentence += [words[next(draws)].title() + suffix for _ in range(length)]
            labels += ["O", f"B-{LABELS[label]}", *[f"I-{LABELS[label]}"] * (length - 1)]
        sentences.append([*sentence, "."])
        tags.append([*labels, "O"])
        word_count -= len(tags[-1])
    return Corpus.from_sentences(sentences, tags)


def create_backbones(corpus, directory):
    backend, special = (
        Tokenizer(models.BPE(unk_token="<unk>")),
        ["<s>", "<pad>", "</s>", "<unk>", "<mask>"],
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.train_from_iterator(
        corpus.texts,
        trainers.BpeTrainer(vocab_size=5000, special_tokens=special, show_progress=False),
    )
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    names = dict(
        zip(
            ["bos_token", "pad_token", "eos_token", "unk_token", "mask_token"], special, strict=True
        )
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=512, **names
    )
    torch.manual_seed(0)
    for config in (
        transformers.RobertaConfig(vocab_size=50_265, max_position_embeddings=514),
        transformers.MPNetConfig(),
    ):
        transformers.AutoModel.from_config(config).save_pretrained(directory / config.model_type)
        tokenizer.save_pretrained(directory / config.model_type)
    return f"{directory / 'roberta'},{directory / 'mpnet'}:6"


def measure_seconds(function, *arguments, **keywords):
    """Return the wall time and the result, with an empty feature cache."""
    os.environ["LEAQI_CACHE"] = mkdtemp(dir=os.environ["LEAQI_CACHE"])
    start, result = time.perf_counter(), function(*arguments, **keywords)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def measure_throughput(function, corpus, *arguments, repeat_count=3):
    function(corpus.texts, *arguments)
    return len(corpus) / statistics.median(
        measure_seconds(function, corpus.texts, *arguments)[0] for _ in range(repeat_count)
    )


def compare_queries(name, corpus, held_out, device):
    options = {
        "encoder": name,
        "budget": 1000,
        "answers": "span",
        "test": held_out,
        "finetune": False,
    }
    train(
        held_out, encoder=name, budget=20, device=device, finetune=False
    )  # loads libraries and kernels
    (seconds, run), (cpu_seconds, cpu_run) = (
        measure_seconds(train, corpus, device=d, **options) for d in (device, "cpu")
    )
    print(
        f"1,000 answers on {len(corpus):,} words: {seconds:.1f} s, F1 {run.metrics.score:.3f}; "
        f"{torch.get_num_threads()} CPU threads {cpu_seconds:.1f} s, "
        f"F1 {cpu_run.metrics.score:.3f}; {cpu_seconds / seconds:.1f}x",
        flush=True,
    )
    return run.tagger


def compare_prediction(tagger, corpus):
    encoder, rate = tagger.encoder, measure_throughput(tagger, corpus)
    bare = max(
        measure_throughput(peers.run_backbones(encoder, len(tagger.tagset), size), corpus)
        for size in (256, 1024)
    )
    pipeline, sample = (
        peers.create_pipeline(encoder.sources[0].name, encoder.device),
        corpus.select(range(min(1500, corpus.record_count))),
    )
    piped = max(measure_throughput(pipeline, sample, size, repeat_count=1) for size in (32, 128))
    print(
        f"predict: {rate:,.0f} words/s; the bare backbones {bare:,.0f}, {rate / bare:.2f}x; "
        f"the pipeline on the first {piped:,.0f}, {rate / piped:.1f}x",
        flush=True,
    )


def compare_finetuning(name, corpus, held_out, device):
    """Trainer gets the fewest epochs, at its better batch size, that reach our held-out loss."""
    tags = torch.from_numpy(TagSet.of(corpus).ids(held_out.tags))
    options = {"encoder": name, "device": device, "strategy": "dagger", "finetune": True}
    train(held_out, **options | {"finetune": Finetuning(epochs=1)})
    seconds, run = measure_seconds(train, corpus, **options)
    with torch.no_grad():
        policy, tokens = run.tagger.policy, run.tagger.words(held_out.unlabelled())
        posterior = run_forward_backward(
            policy(tokens), policy.transitions, PackedSequences(tokens.sequence_offsets)
        )
    loss = float(torch.nn.functional.nll_loss(posterior.marginals.clamp_min(1e-9).log(), tags))
    print(f"fine-tune: {seconds:.1f} s to a held-out loss of {loss:.4f} per word", flush=True)
    device = choose_device(device)
    peers.train_classifier(name, held_out, device, epoch_count=1)
    for batch_size, learning_rate in (32, 7e-5), (128, 1.5e-4):
        for epoch_count in 1, 2, 4:
            recipe = {
                "epoch_count": epoch_count,
                "batch_size": batch_size,
                "learning_rate": learning_rate,
            }
            peer_seconds, predict = measure_seconds(
                peers.train_classifier, name, corpus, device, **recipe
            )
            peer_loss = float(torch.nn.functional.nll_loss(predict(held_out), tags))
            print(
                f"  Trainer, {recipe}: {peer_seconds:.1f} s to {peer_loss:.4f}; "
                f"{peer_seconds / seconds:.2f}x",
                flush=True,
            )
            if peer_loss <= loss:
                break


def run_gpu(options):
    """Each ratio is the peer's time over ours, in this run."""
    device = choose_device(options.device)
    print(
        torch.cuda.get_device_name(device) if device.type == "cuda" else device,
        "torch",
        torch.__version__,
    )
    if options.data:
        corpus, held_out = (
            read_corpus(find_file(options, options.only[0], s)) for s in ("train", "dev")
        )
    else:
        corpus, held_out = generate_corpus(WORD_COUNT, 1), generate_corpus(WORD_COUNT // 20, 2)
    with TemporaryDirectory() as os.environ["LEAQI_CACHE"], silence_transformers():
        name = options.encoder or create_backbones(corpus, Path(os.environ["LEAQI_CACHE"]))
        compare_prediction(compare_queries(name, corpus, held_out, str(device)), corpus)
        compare_finetuning(Encoder(name).sources[0].name, corpus, held_out, str(device))

"""Mutate small samples of each format randomly: reading must give a corpus or a LeaqiError.

python scripts/fuzz_readers.py --seconds 60 [--seed 0] [--only conllu,brat]
"""

import gzip
import json
import logging
import random
import signal
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import click
import numpy as np

from leaqi_torch.corpus import (
    Corpus,
    ReadOptions,
    Tagged,
    TagSet,
    corpus_from_texts,
    inspect_corpus,
    read_batches,
    read_corpus,
    write_tagged,
)
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts import parse_labels
from leaqi_torch.heuristics import Gazetteer

TEXT = "🚲 Nora Vance left. Zoë stayed."
SPAN = {"start": 2, "end": 12, "text": "Nora Vance"}
RESULT = {"type": "labels", "value": SPAN | {"labels": ["PER"]}}
TOKENS = [{"text": word} for word in ("🚲", "Nora", "Vance", "left.", "Zoë", "stayed", ".")]
SENTENCE = {"tokens": [{"orth": "Nora", "ner": "U-PER"}, {"orth": "left", "ner": "O"}]}
SAMPLES: dict[str, tuple[str, Any]] = {
    "columns": ("a.txt", "-DOCSTART- O\n\nNora I-PER B-PER\nleft O O\n\n# a = b\nZoë O S-PER\n"),
    "conllu": (
        "a.conllu",
        "# newdoc\n" + "".join(f"{i}\tw\tw\tX" + "\t_" * 6 + "\n" for i in ("1-2", 1, 2)),
    ),
    "word-table": ("a.csv", 'Title\nSentence #,Word,Tag\n1,Nora,B-PER\n,"""",O\n2,Zoë,B-PER\n'),
    "text-table": ("a.tsv", f'text\tspans\tkeywords\n{TEXT}\t[[2, 6, "PER"]]\tleft;Zoë\n'),
    "text": ("a.txt", f"{TEXT}\n\nMr. Al can't see https://a.org/b.\n"),
    "gzip": ("a.tsv.gz", "Nora\tB-PER\nleft\tO\n"),
    "brat": ("a.ann", "T1\tPER 2 12\tNora Vance\nT2\tX 13 17;19 22\tleft Zoë\nR1\tR A:T1 B:T2\n"),
    "tokens": (
        "a.jsonl",
        [
            {
                "tokens": ["a", "b"],
                "tags": ["B-X", "O"],
                "heuristic": ["O", None],
                "sentence_ends": [2],
                "text": "a b",
            }
        ]
        * 2,
    ),
    "doccano": (
        "a.jsonl",
        [{"text": TEXT, "label": [[3, 13, "PER"]]}, {"text": TEXT, "label": []}],
    ),
    "keyphrases": ("a.jsonl", [{"text": TEXT, "keyphrases": ["nora vance"]}] * 2),
    "prodigy": ("a.jsonl", [{"text": TEXT, "tokens": TOKENS, "spans": [SPAN], "answer": "accept"}]),
    "label-studio": ("a.json", [{"data": {"text": TEXT}, "annotations": [{"result": [RESULT]}]}]),
    "json-min": (
        "a.json",
        [{"id": 1, "text": TEXT, "x": [RESULT["value"]], "annotator": 1, "annotation_id": 2}] * 2,
    ),
    "word-offsets": (
        "a.jsonl",
        [
            {"tokenized_text": ["a", "b"], "ner": [[0, 0, "X"]]},
            {"text": "a b", "tokens": ["a", "b"], "ner": [{"span": [1, 2], "type": "X"}]},
        ],
    ),
    "nested": ("a.jsonl", [{"text": TEXT, "ents": [], "spans": {"sc": [SPAN | {"label": "P"}]}}]),
    "webanno": (
        "a.tsv",
        "#FORMAT=WebAnno TSV 3.3\n#T_SP=custom.Span|label\n\n\n#Text=Nora Vance\n"
        "1-1\t0-4\tNora\tP[1]|*\n1-2\t5-10\tVance\tP[1]\n1-2.1\t5-7\tVa\tQ\n\n2-1\t11-12\t\\_\t_\n",
    ),
    "pubtator": ("a.txt", "7|t|Gout.\n7|a|So it is\n7\t0\t4\tGout\tD\t1\n7\tCID\t1\t2\n\n8|t|No\n"),
    "tagged-text": ("a.iob", "Nora|NNP|B-PER left|VBD|O .|.|O\nZoë|NNP|B-PER ran|VBD|O\n"),
    "conll-2012": (
        "a.conll",
        "#begin document\n" + "".join(f"d 0 1 w NN * - - - - {e} -\n" for e in ("(P*", "*)", "*")),
    ),
    "gazetteer": ("names.csv", 'Title\nname,id,label\n"St. Ives",Q12,LOC\nZoë,Q34,PER\n'),
    "labels": ("labels.tsv", 'name\tdescription\n"PER"\t"People, pets"\nBody part\tA limb\n'),
    "spacy": (
        "a.json",
        [{"paragraphs": [{"sentences": [SENTENCE]}]}, [TEXT, {"ner": [[2, 6, "P"]]}]],
    ),
}
PIECES = [
    *"\t\n\r ,;|\"'#_-.[]{}()*/:0O\\\0\xa0\u0301\ufeff²🚲",
    "\n\n",
    "B-",
    "-1",
    "9" * 30,
    "word",
    "text",
]
VALUES = [
    None,
    True,
    -1,
    3,
    10**30,
    1.5,
    "",
    " ",
    "O",
    "a b",
    "\ud83d",
    [],
    {},
    [[]],
    [{}],
    ["a"],
    [1],
]
OPTIONS = [
    *[ReadOptions()] * 6,
    ReadOptions(columns="word,label"),
    ReadOptions(columns="sentence,word,_"),
    ReadOptions(label_names="O,B-X", abstain="O", offset_unit="utf-16"),
    ReadOptions(word_column="text", label_column="tags"),
    ReadOptions(heuristic_column="spans"),
    ReadOptions(label_column="_"),
    ReadOptions(label_column="spans.sc", offset_unit="words"),
]


def mutate_value(value: Any, rng: random.Random) -> Any:
    if not value or not isinstance(value, list | dict) or rng.random() < 0.15:
        return rng.choice(VALUES)
    copy = value.copy()
    key = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutate_value(value[key], rng)
    return copy


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 4)):
        index, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        piece = rng.choice([rng.choice(PIECES).encode()] * 4 + [b"", data[other : other + 20]])
        data = (
            data[:index]
            + piece * rng.choice([1, 1, 1, 2, 50])
            + data[index + rng.choice([0, 1, 8, 40]) :]
        )
    return data


def mutate_sample(name: str, sample: Any, rng: random.Random) -> bytes:
    if isinstance(sample, str):
        data = sample.encode()
        return mutate_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data, rng)
    rows = list(sample)
    for _ in range(rng.randint(0, 2)):
        i = rng.randrange(len(rows))
        rows[i] = mutate_value(rows[i], rng)
    text = json.dumps(rows) if name.endswith(".json") else "\n".join(map(json.dumps, rows))
    return mutate_bytes(text.encode(), rng) if rows == sample else text.encode()


def check_corpus(corpus: Corpus) -> None:
    assert corpus.sentence_offsets[-1] == len(corpus) == len(corpus.char_offsets)
    assert (np.diff(corpus.sentence_offsets) > 0).all()
    assert corpus.record_offsets[-1] == corpus.sentence_count and corpus.record_count == len(
        corpus.texts
    )
    assert all(len(t) == len(corpus) for t in (corpus.tags, corpus.heuristic_tags) if t is not None)


def read_sample(path: Path, options: ReadOptions) -> bool:
    """Whether the file was accepted."""
    try:
        if path.stem == "labels":
            return bool(parse_labels(str(path)))
        if path.stem == "names":
            text, gazetteer = corpus_from_texts(TEXT), Gazetteer.read(path)
            return len(gazetteer.tag(text, TagSet(gazetteer.labels or ("X",)))) == len(text)
        for batch in read_batches(path, options, words=3):
            check_corpus(batch)
        corpus = read_corpus(path, options)
    except LeaqiError:
        return False
    check_corpus(corpus)
    inspect_corpus(corpus)
    assert str(corpus.reading)
    write_tagged([Tagged(corpus, TagSet.of(corpus))], path.with_name("out.jsonl"))
    return True


def raise_timeout(*_: object) -> None:
    raise AssertionError("no result after 5 s")


@click.command(help=__doc__)
@click.option("--seconds", default=60.0, help="Time for all formats together.")
@click.option("--seed", default=0)
@click.option("--only", default=",".join(SAMPLES), help="Formats, separated by commas.")
def main(seconds: float, seed: int, only: str) -> None:
    logging.disable()
    signal.signal(signal.SIGALRM, raise_timeout)
    formats, failures = only.split(","), set()
    for format in formats:
        name, sample = SAMPLES[format]
        rng, runs, accepted = random.Random(seed), 0, 0
        deadline = time.process_time() + seconds / len(formats)
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "a.txt").write_text(TEXT, "utf-8")  # for brat
            while time.process_time() < deadline:
                data, options = mutate_sample(name, sample, rng), rng.choice(OPTIONS)
                Path(directory, name).write_bytes(data)
                runs += 1
                signal.alarm(5)
                try:
                    accepted += read_sample(Path(directory, name), options)
                except Exception as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    if (frame.filename, frame.lineno) not in failures:
                        failures.add((frame.filename, frame.lineno))
                        print(f"{frame.filename}:{frame.lineno}: {error!r}\n  {data[:400]!r}")
                        print(f"  OPTIONS[{OPTIONS.index(options)}]")
                signal.alarm(0)
        print(f"{format:13}{runs:8,} inputs, {accepted:,} accepted")
    raise SystemExit(1 if failures else 0)


if __name__ == "__main__":
    main()

"""The readers' speed, on generated files."""

import json
import random
import tempfile
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from string import ascii_lowercase

from leaqi_torch.corpus import read_corpus

TAGS = ["B-PER", "I-PER", *["O"] * 10, "B-LOC", *["O"] * 7]


def _make_spans(words: list[str]) -> list[tuple[int, int, str]]:
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    return [(0, starts[2] - 1, "PER"), (starts[12], starts[13] - 1, "LOC")]


def _make_row_formatter(template: str) -> Callable[[int, list[str]], str]:
    return lambda n, words: "".join(
        template.format(sentence=n, index=i + 1, word=word, tag=TAGS[i])
        for i, word in enumerate(words)
    )


# For each format: the file's name, its header, and how to write sentence n.
FORMATS: dict[str, tuple[str, str, Callable[[int, list[str]], str]]] = {
    "columns": ("a.txt", "", _make_row_formatter("{word} {tag} {tag}\n")),
    "conllu": (
        "a.conllu",
        "",
        _make_row_formatter("{index}\t{word}\t{word}\t{tag}" + "\t_" * 6 + "\n"),
    ),
    "csv": ("a.csv", "sentence,word,label\n", _make_row_formatter("{sentence},{word},{tag}\n")),
    "tokens": ("a.jsonl", "", lambda _, words: json.dumps({"tokens": words, "tags": TAGS})),
    "spans": (
        "a.jsonl",
        "",
        lambda _, w: json.dumps({"text": " ".join(w), "label": _make_spans(w)}),
    ),
    "text": ("a.txt", "", lambda _, words: " ".join(words)),
}


def run_reading(options):
    """CPU seconds per million words, by format."""
    words, rng = 1_000_000, random.Random(0)
    vocabulary = ["".join(rng.choices(ascii_lowercase, k=rng.randint(2, 9))) for _ in range(20_000)]
    for format in options.only or FORMATS:
        name, header, format_sentence = FORMATS[format]
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            with path.open("w") as file:
                file.write(header)
                for n in range(words // len(TAGS)):
                    file.write(
                        format_sentence(n, [*rng.choices(vocabulary, k=len(TAGS) - 1), "."]) + "\n"
                    )
            start = time.process_time()
            read = len(read_corpus(path))
            seconds = time.process_time() - start
        print(f"{format:8}{read:12,} words {seconds / read * 1e6:6.2f} s a million")

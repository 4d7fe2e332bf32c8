"""The public benchmark corpora, as `fetch_corpora.py` lays them out."""

from dataclasses import dataclass
from pathlib import Path

from leaqi_torch import Corpus, Encoder, Features, Gazetteer, Problem
from leaqi_torch.training_data import TrainingData


@dataclass(frozen=True)
class Benchmark:
    directory: str
    suffix: str
    encoder: str
    gazetteer: bool = False

    def path(self, root: Path, split: str) -> Path:
        return root / self.directory / f"{split}.{self.suffix}"

    def heuristics(self, root: Path) -> list[Gazetteer]:
        return [Gazetteer.read(root / self.directory / "gazetteer.tsv")] if self.gazetteer else []

    def load(self, root: Path) -> tuple[TrainingData, Problem]:
        inputs = TrainingData.read(
            self.path(root, "train"), test=self.path(root, "test"), heuristics=self.heuristics(root)
        )
        features = Features(corpus=inputs.corpus, encoder=Encoder(self.encoder))
        return inputs, Problem(features, inputs.tagset, inputs.heuristics)


BENCHMARKS = {
    benchmark.directory: benchmark
    for benchmark in (
        Benchmark("conll2003", "txt", "google-bert/bert-base-cased"),
        Benchmark("ncbi-disease", "tsv", "google-bert/bert-base-cased", gazetteer=True),
        Benchmark("bc5cdr", "tsv", "google-bert/bert-base-cased", gazetteer=True),
        Benchmark("semeval2017", "txt", "google-bert/bert-base-uncased"),
        Benchmark("ud-greek", "txt", "google-bert/bert-base-multilingual-cased"),
    )
}


def first_words(corpus: Corpus, count: int) -> Corpus:
    """The first records, up to the one in which the count is reached."""
    return corpus.select(range(int((corpus.record_word_offsets[:-1] < count).sum())))

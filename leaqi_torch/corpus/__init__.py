"""Words, tags and spans, and the files they come in."""

from leaqi_torch.corpus.corpus import NO_TAG, Corpus, Ints, Reading, Span, Tags, TagSet
from leaqi_torch.corpus.files import read_text
from leaqi_torch.corpus.options import ReadOptions
from leaqi_torch.corpus.predictions import Keyphrase, Prediction, Tagged, records_of
from leaqi_torch.corpus.segmentation import corpus_from_texts, resplit, split_at_spans
from leaqi_torch.corpus.sources import Source, available_splits, read_batches, read_corpus
from leaqi_torch.corpus.splitter import WordSplitter
from leaqi_torch.corpus.summary import HeuristicSummary, Summary, inspect_corpus
from leaqi_torch.corpus.writers import FORMATS, write_tagged

__all__ = [
    "FORMATS",
    "NO_TAG",
    "Corpus",
    "HeuristicSummary",
    "Ints",
    "Keyphrase",
    "Prediction",
    "ReadOptions",
    "Reading",
    "Source",
    "Span",
    "Summary",
    "TagSet",
    "Tagged",
    "Tags",
    "WordSplitter",
    "available_splits",
    "corpus_from_texts",
    "inspect_corpus",
    "read_batches",
    "read_corpus",
    "read_text",
    "records_of",
    "resplit",
    "split_at_spans",
    "write_tagged",
]

"""Runs an exported tagger with numpy, onnxruntime, regex and tokenizers.

An export's copy of this file includes the modules that it imports from leaqi-torch, so it splits
text and matches rules with the tagger's own code.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from leaqi_torch.corpus import Corpus, Prediction, Tagged, Tags, TagSet, WordSplitter, records_of
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.corpus.segmentation import corpus_from_texts, resplit, write_span_tags
from leaqi_torch.heuristics import BindingRules, Gazetteer, Lexicon, Regexes, heuristic_ids
from leaqi_torch.heuristics.rules import apply_rules
from leaqi_torch.modeling.configuration import BackboneConfig
from leaqi_torch.modeling.tokenization import Subwords, WordTokenizer
from leaqi_torch.modeling.windows import iterate_windows

CLASSES = {"rule": BindingRules, "regex": Regexes, "gazetteer": Gazetteer, "lexicon": Lexicon}


class Result(NamedTuple):
    tags: Tags
    spans: list[tuple[int, int, str, float]]
    """The first word, the word after the last, the label and the probability."""


class OnnxTagger:
    def __init__(self, folder: str | Path = Path(__file__).parent, **session: Any) -> None:
        """``session`` goes to ``onnxruntime.InferenceSession``."""
        self.settings = settings = json.loads(Path(folder, "settings.json").read_bytes())
        self.session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), **session)
        self.tagset = TagSet(tuple(settings["labels"]), settings["spans"])
        self.splitter = WordSplitter.from_json(settings["splitter"])
        entries = json.loads(Path(folder, "heuristics.json").read_bytes())
        self._heuristics = [CLASSES[entry.pop("kind")](**entry) for entry in entries]
        self._tokenizers = []
        for entry in settings["backbones"]:
            backend = Tokenizer.from_file(str(Path(folder, entry["tokenizer"])))
            tokenizer = SimpleNamespace(backend_tokenizer=backend, **entry)
            self._tokenizers.append(
                WordTokenizer(tokenizer, BackboneConfig.from_json(entry["config"]))
            )

    def predict(self, text: str) -> Prediction:
        """Tag one raw text. Its spans are in character offsets."""
        return records_of(self._tag(corpus_from_texts(text, self.splitter)))[0]

    def __call__(self, sentences: Sequence[Any], hints: Any = None) -> list[Result]:
        """Tag one text, given as sentences of words. Return one result per sentence."""
        if any(isinstance(words, str) for words in sentences):
            raise TypeError("Give a list of sentences, each a list of words, or use predict(text).")
        corpus, lengths = Corpus.from_sentences(sentences), list(map(len, sentences))
        if hints is not None and list(map(len, hints)) != lengths:
            raise ValueError("This tagger needs hints of the same shape as the sentences.")
        records, column = np.array([0, corpus.sentence_count]), hints and list(chain(*hints))
        tagged = self._tag(corpus := replace(corpus, record_offsets=records, heuristic_tags=column))
        [spans], tags = tagged.get_spans(), list[str | None](["O"] * len(corpus))
        if len(tagged.corpus) == len(corpus):
            tags, scores = tagged.corpus.tags or [], np.asarray(tagged.scores)
        else:  # words were cut, so each span is widened to whole words
            write_span_tags(tags, corpus, [spans])
            tags = tags if self.tagset.spans else [tag and tag[2:] for tag in tags]
            scores = np.zeros(len(corpus))
            scores[corpus.find_words(corpus.join_spans([spans]))[:, 0]] = [s.score for s in spans]
        results = []
        for start, stop in pairwise(compute_offsets(lengths).tolist()):
            rows = self.tagset.find_spans(self.tagset.ids(tags[start:stop]), records[:1]).tolist()
            found = [(a, b, self.tagset.labels[k], float(scores[start + a])) for a, b, k in rows]
            results.append(Result(tags[start:stop], found))
        return results

    def prepare_inputs(self, corpus: Corpus) -> tuple[Corpus, dict[str, np.ndarray]]:
        """Return a corpus of one record with its words cut, and the graph's inputs for it."""
        corpus, fixed = apply_rules(self._heuristics, resplit(corpus, self.splitter), self.tagset)
        positions, mode, given = (
            np.arange(len(corpus)),
            self.settings["hints"],
            corpus.heuristic_tags,
        )
        inputs = {"sentence_ids": corpus.find_sentences(positions), "fixed_tags": fixed}
        inputs["sequence_ids"] = corpus.sequence_offsets.searchsorted(positions, "right")
        if given is None and mode == "given":
            raise ValueError(
                "This tagger needs hints: its heuristics' tag, or None, for each word."
            )
        if given is not None and mode == "none":
            raise ValueError("This tagger takes no hints from its caller.")
        if unknown := set(given or ()) - {None, *self.tagset.tags}:
            raise ValueError(f"The hint {unknown.pop()!r} is not one of {self.tagset.tags}.")
        sources = [h for h in self._heuristics if not isinstance(h, BindingRules)]
        found = heuristic_ids(sources, corpus, self.tagset, quiet=True)
        inputs["hints"] = found if given is None else self.tagset.ids(given)
        parts, bounds = [tokenize(corpus) for tokenize in self._tokenizers], corpus.sentence_offsets
        offsets = compute_offsets(np.max([np.diff(part.offsets) for part in parts], 0)).tolist()
        groups = [bounds.tolist()] if self.settings["context"] else pairwise(bounds.tolist())
        windows = [
            w for g in groups for w in iterate_windows(offsets, g, self.settings["capacity"])
        ]
        for index, part in enumerate(parts):
            arrays = pad_windows(part, windows)
            inputs |= {name + f"_{index}" * (index > 0): arrays[name] for name in arrays}
        return corpus, {item.name: inputs[item.name] for item in self.session.get_inputs()}

    def _tag(self, corpus: Corpus) -> Tagged:
        if not len(corpus):
            return Tagged(replace(corpus, tags=[]), self.tagset)
        corpus, inputs = self.prepare_inputs(corpus)
        ids, scores = self.session.run(["tags", "scores"], inputs)
        return Tagged(replace(corpus, tags=self.tagset.names(ids)), self.tagset, scores)


def pad_windows(subwords: Subwords, windows: Any) -> dict[str, np.ndarray]:
    """Return one backbone's inputs. Padding is masked, so its token id does not matter."""
    ids, offsets, prefix, suffix = subwords
    bounds = offsets[np.array(windows)]
    shape = len(bounds), np.diff(bounds[:, :2]).max() + len(prefix + suffix)
    (input_ids, mask), cells = np.zeros((2, *shape), np.int64), []
    for index, (left, right, start, stop) in enumerate(bounds):
        row = [*prefix, *ids[left:right], *suffix]
        input_ids[index, : len(row)], mask[index, : len(row)] = row, 1
        cells.append(index * shape[1] + len(prefix) - left + np.arange(start, stop))
    inputs = {"input_ids": input_ids, "attention_mask": mask, "cells": np.concatenate(cells)}
    return inputs | {"cell_offsets": offsets[:-1]}

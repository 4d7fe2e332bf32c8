"""A pretrained token classifier or GLiNER model as the heuristic."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import batched, chain, groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from leaqi_torch.corpus import NO_TAG, Corpus, Tags, TagSet
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.corpus.schemes import parse_tag
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics.base import Confidence, ScoringHeuristic, import_optional
from leaqi_torch.heuristics.patterns import encode_matches, remove_overlaps
from leaqi_torch.modeling.hub import load_model, load_tokenizer, silence_transformers
from leaqi_torch.modeling.windows import iterate_windows
from leaqi_torch.progress import progress_bar


class ModelHeuristic(ScoringHeuristic):
    """Runs a Hugging Face token classifier or GLiNER model, given by Hub id or directory.

    ``label_map`` renames a classifier's labels (``PER``) or tags (``LABEL_1``) to the task's, or
    to ``O``. GLiNER is prompted with the map's keys, and with the task's other labels. ``lazy``
    defers loading, and the validation of ``label_map``, for a heuristic that was saved.
    """

    def __init__(
        self,
        model: str | Path,
        label_map: Mapping[str, str] | None = None,
        *,
        revision: str | None = None,
        device: str = "auto",
        lazy: bool = False,
    ) -> None:
        self.name, self.label_map = f"the model {model}", dict(label_map or {})
        self.model, self.revision, self.device = str(model), revision, device
        self._last_call: tuple[Any, ...] = (None,)
        if not lazy and not hasattr((loaded := self._loaded[0]), "data_processor"):
            tags = list(loaded.config.id2label.values())
            if unknown := set(self.label_map).difference(tags, (parse_tag(t)[1] for t in tags)):
                known = f"the tags of {self.name} are {', '.join(tags)}"
                raise LeaqiError(f"The label map names {min(unknown)}, but {known}.")

    def to_data(self) -> dict[str, Any]:
        """For a local model, ``model`` is an absolute path and ``revision`` is ``None``."""
        return {"model": self.model, "label_map": self.label_map, "revision": self.revision}

    @cached_property
    def _loaded(self) -> tuple[Any, Any, int]:
        """The model, its tokenizer and the maximum number of subwords in a window."""
        from leaqi_torch.modeling.devices import choose_device

        name, revision, is_gliner = _resolve_model(self.model, self.revision)
        self.model, self.revision = name, revision
        if is_gliner:
            model = _load_gliner(name, revision)
            tokenizer = model.data_processor.transformer_tokenizer
        else:
            model, missing = load_model("AutoModelForTokenClassification", name, revision)
            if missing:
                raise LeaqiError(f"{name} has no trained tagging head. Give a token classifier.")
            tokenizer = load_tokenizer(name, revision)
        config = model.config.encoder_config if is_gliner else model.config
        positions = getattr(config, "max_position_embeddings", 514) - 2  # RoBERTa reserves two
        size = min(tokenizer.model_max_length, positions, 512)
        size -= tokenizer.num_special_tokens_to_add()
        return model.to(choose_device(self.device)).eval(), tokenizer, size

    def tag_with_confidence(self, corpus: Corpus, tagset: TagSet) -> tuple[Tags, Confidence]:
        """The last result is cached, because a project asks again when other heuristics change."""
        is_gliner = hasattr(self._loaded[0], "data_processor")
        key = corpus.words, corpus.sequence_offsets.tolist(), self.label_map, is_gliner and tagset
        if self._last_call[0] != key:
            result = self._run_gliner(corpus, tagset) if is_gliner else self._classify(corpus)
            self._last_call = key, *result
        return list(self._last_call[1]), self._last_call[2].copy()

    def _classify(self, corpus: Corpus) -> tuple[Tags, Confidence]:
        """Each word takes the tag and the probability of its first subword."""
        import torch

        model, tokenizer, size = self._loaded
        tags = [self._map_tag(model.config.id2label[i]) for i in range(model.config.num_labels)]
        is_merged = np.equal.outer(tags, tags)
        subwords = [ids[: size // 4] for ids in _tokenize_words(tokenizer, corpus.words)]
        offsets, template = compute_offsets(map(len, subwords)), tokenizer("a")
        first, stop = template.word_to_tokens(0)
        prefix, suffix = template["input_ids"][:first], template["input_ids"][stop:]
        predicted = np.full(len(corpus), NO_TAG)
        confidence = np.full(len(corpus), np.nan, np.float32)
        for batch in _batch_windows(corpus, offsets, size):
            rows = [[*prefix, *chain(*subwords[w.start : w.stop]), *suffix] for w, _ in batch]
            with torch.inference_mode():
                ids = torch.tensor(rows, device=model.device)
                logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
            for (window, output), row in zip(batch, logits.softmax(-1).cpu().numpy(), strict=True):
                words = [index for index in output if subwords[index]]
                probabilities = row[offsets[words] - offsets[window.start] + len(prefix)]
                predicted[words] = best = probabilities.argmax(1)
                confidence[words] = (probabilities * is_merged[best]).sum(1).clip(max=1)
        return [None if i == NO_TAG else tags[i] for i in predicted.tolist()], confidence

    def _map_tag(self, tag: str) -> str:
        prefix, label = parse_tag(tag)
        if tag in self.label_map or label not in self.label_map:
            return self.label_map.get(tag, tag)
        return "O" if self.label_map[label] == "O" else f"{prefix}-{self.label_map[label]}"

    def _run_gliner(self, corpus: Corpus, tagset: TagSet) -> tuple[Tags, Confidence]:
        model, tokenizer, size = self._loaded
        unmapped = {name: name for name in tagset.labels if name not in self.label_map.values()}
        labels = {k.replace("_", " ").lower(): v for k, v in (unmapped | self.label_map).items()}
        size -= sum(len(ids) + 1 for ids in _tokenize_words(tokenizer, list(labels))) + 1
        if (size := min(size, model.config.max_len)) < 16:
            raise LeaqiError(f"{len(labels)} labels leave no space for text in {self.name}.")
        words = [" ".join(re.findall(r"\w+(?:-\w+)*|\S", w[: size // 4])) for w in corpus.words]
        offsets, scores = compute_offsets(map(len, _tokenize_words(tokenizer, words))), {}
        characters = compute_offsets(len(word) + 1 for word in words)
        for batch in _batch_windows(corpus, offsets, size) if labels else ():
            texts = [" ".join(words[window.start : window.stop]) for window, _ in batch]
            results = model.inference(texts, list(labels))
            for (window, output), spans in zip(batch, results, strict=True):
                for span in spans:
                    bounds = characters[window.start] + [span["start"] + 1, span["end"]]
                    first, stop = characters.searchsorted(bounds).tolist()
                    if first - 1 in output and labels[span["label"]] != "O":
                        scores[first - 1, stop, labels[span["label"]]] = span["score"]
        matches, confidence = remove_overlaps(scores), np.full(len(corpus), np.nan, np.float32)
        for match in matches:
            confidence[match[0] : match[1]] = scores[match]
        return encode_matches(matches, len(corpus), tagset), confidence


def _tokenize_words(tokenizer: Any, words: list[str]) -> list[list[int]]:
    """Each word follows a space, because some byte-level tokenizers ignore add_prefix_space."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    ids = {word: tokenizer.encode(f" {word}", **options) for word in set(words)}
    return [ids[word] for word in words]


def _batch_windows(corpus: Corpus, offsets: Any, size: int) -> Iterator[Any]:
    """Batches of (input words, output words) with equal subword counts, so that none is padded."""
    windows = sorted(
        (offsets[right] - offsets[left], left, right, first, stop)
        for bounds in pairwise(corpus.sequence_offsets.tolist())
        for left, right, first, stop in iterate_windows(offsets, bounds, size)
    )
    with progress_bar("Running the heuristic", len(windows), "windows") as bar:
        for _, group in groupby(windows, key=lambda window: window[0]):
            for batch in batched(group, 8):
                yield [(range(a, b), range(c, d)) for _, a, b, c, d in batch]
                bar.update(len(batch))


def _resolve_model(name: str, revision: str | None) -> tuple[str, str | None, bool]:
    """The absolute path or Hub id, the Hub commit, and whether it is a GLiNER checkpoint."""
    from huggingface_hub import errors, hf_hub_download

    if (path := Path(name)).is_dir():
        return str(path.resolve()), None, (path / "gliner_config.json").is_file()
    for filename in "gliner_config.json", "config.json":
        with suppress(OSError, ValueError, errors.EntryNotFoundError):
            commit = Path(hf_hub_download(name, filename, revision=revision)).parent.name
            return name, commit, filename != "config.json"
    raise LeaqiError(f"Cannot load {name}: it is not a directory, and the Hub did not serve it.")


def _load_gliner(name: str, revision: str | None) -> Any:
    """GLiNER hard-codes trust_remote_code=True, so transformers' code loader is disabled."""
    from unittest.mock import Mock, patch

    gliner = import_optional("gliner", "GLiNER models")
    refuse = Mock(side_effect=ValueError("it requires code from a model repository"))
    overrides: Any = {"get_cached_module_file": refuse, "TIME_OUT_REMOTE_CODE": 0}
    with silence_transformers(), patch.multiple("transformers.dynamic_module_utils", **overrides):
        try:  # another attention implementation could name a kernel repository
            return gliner.GLiNER.from_pretrained(name, revision, _attn_implementation="eager")
        except Exception as error:  # each file format's parser raises its own type
            reason = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise LeaqiError(f"Cannot load the GLiNER model {name} ({reason}).") from error

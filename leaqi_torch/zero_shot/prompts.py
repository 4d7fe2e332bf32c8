"""Ask a masked language model which label's category words fit a phrase."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.batching import pack_tokens, split_evenly
from leaqi_torch.modeling.devices import CPU
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.feature_cache import FeatureCache, Prompts
from leaqi_torch.modeling.hub import load_model
from leaqi_torch.modeling.threads import map_parallel

_PROMPT = "Many {category} such as {phrase}."
_HEAD_BATCH_SIZE = 256
_DETERMINERS = frozenset({"a", "an", "the", "any", "other", "another", "some", "every", "all"})
_PHRASE_TERMINATORS = frozenset(
    {"of", "that", "which", "who", "by", "in", "on", "at", "for", "from", "with", "to", "than"}
    | {"such", "like", "including", "used", "where", "when", "not", "except", "e"}
    | {"near", "about", "as", "between", "under", "within", "into", "without", "whose", "made"}
)
_EMPTY_HEAD = re.compile(r"\b(names?|mentions?|kinds?|types?|sorts?|titles?) of\b")
_CATCH_ALL = re.compile(r"(any |an|some )?other\b|misc(ellaneous)?\b", re.IGNORECASE)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ABBREVIATIONS = {  # as the common corpora use them
    "per": "person",
    "org": "organization, company or team",
    "loc": "place, country or city",
    "gpe": "country, city or state",
    "norp": "nationality or religion",
    "fac": "building, airport or bridge",
}


def get_category_words(name: str, description: str) -> list[str]:
    """Return the nouns that head the description, or else the name, each also in the plural.

    "A planet, moon or star near ours" should count three words, and "A place other than a
    country" must not count "country".
    """
    nouns = _find_head_nouns(description) or _find_head_nouns(
        _ABBREVIATIONS.get(name.lower(), _CAMEL_CASE_BOUNDARY.sub(" ", name))
    )
    return [form for noun in nouns for form in (noun, _pluralize(noun))]


def is_catch_all(name: str, description: str) -> bool:
    """Whether the label is for what no other fits, as "Any other person" is."""
    return _CATCH_ALL.match(description or name) is not None


def _find_head_nouns(text: str) -> list[str]:
    clause = re.split(r"[.;:(]", _EMPTY_HEAD.sub("", text.lower()))[0]
    heads = [""]
    for word in re.findall(r"[^\W\d_]+|[,/]", clause):
        if word in _PHRASE_TERMINATORS:
            break
        if word in (",", "/", "or", "and"):
            heads.append("")
        elif word not in _DETERMINERS:
            heads[-1] = word
    return [head for head in heads if len(head) > 2]


def _pluralize(noun: str) -> str:
    if noun == "person":
        return "people"
    if re.search(r"[^aeiou]y$", noun):
        return f"{noun[:-1]}ies"
    return noun + ("es" if noun.endswith(("s", "x", "ch", "sh")) else "s")


class Prompter:
    """Fills the mask in "Many <mask> such as Oban." on the fast layers that encode the corpus."""

    def __init__(self, encoder: Encoder, cache: FeatureCache) -> None:
        self._encoder, self._cache, self.backbone = encoder, cache, encoder.backbones[0]
        self._tokenizer = self.backbone.tokenizer
        self.has_mask = bool(self._tokenizer.mask_token) and not self.backbone.config.layer_count

    def find_token_ids(self, words: Sequence[str]) -> list[int]:
        """Return the ids of the words that are one subword, and so could fill the mask."""
        pieces = (self._tokenizer.encode(f" {word}", add_special_tokens=False) for word in words)
        return sorted({ids[0] for ids in pieces if len(ids) == 1} - {self._tokenizer.unk_token_id})

    def create_prompts(self, phrases: Sequence[str]) -> Prompts:
        mask = self._tokenizer.mask_token
        return self._tokenize([_PROMPT.format(category=mask, phrase=phrase) for phrase in phrases])

    def score(self, prompts: Prompts, categories: Sequence[list[int]]) -> Tensor | None:
        """[prompt, category]: the log-probability that one of its token ids fills the mask.

        The whole vocabulary competes, which is how a phrase can be of no category. ``None`` if the
        backbone's files hold no trained masked-word head.
        """

        def sum_categories(log_p: Tensor) -> Tensor:
            return torch.stack([log_p[:, ids].logsumexp(1) for ids in categories], 1)

        compute = partial(self._predict, prompts, sum_categories)
        scores = self._cache.get_matrix(self._encoder, ["scores", prompts, categories], compute)
        return scores.float() if scores.isfinite().any() else None

    def find_instances(self, categories: Sequence[str], count: int) -> list[list[str]]:
        """For each plural noun, return the likeliest words after "such as"; none without a head."""
        if not (categories and self.has_mask):
            return []
        mask = self._tokenizer.mask_token
        prompts = self._tokenize(
            [_PROMPT.format(category=noun, phrase=mask) for noun in categories]
        )
        compute = partial(self._predict, prompts, lambda log_p: log_p)
        log_p = self._cache.get_matrix(self._encoder, ["instances", prompts], compute)
        best = log_p.float().topk(min(count, log_p.shape[1] - 1)).indices.tolist()
        rows = ([self._tokenizer.decode([i]).strip() for i in ids] for ids in best)
        return [[word for word in words if word.isalpha() and len(word) > 2] for words in rows]

    def _tokenize(self, texts: list[str]) -> Prompts:
        return self._tokenizer(texts, truncation=True, max_length=self.backbone.capacity).input_ids

    @torch.no_grad()
    def _predict(self, prompts: Prompts, reduce: Callable[[Tensor], Tensor]) -> Tensor:
        """Return ``reduce`` of the log-probabilities at each mask, or ``-inf`` without a head."""
        try:
            model, missing = load_model("AutoModelForMaskedLM", *self.backbone.source.address)
        except LeaqiError:
            model = None
        if model is None or missing or model.config.is_encoder_decoder:
            return torch.full((len(prompts), 1), -torch.inf)
        setattr(model, model.base_model_prefix, _Identity())
        model = model.to(self._encoder.device)
        states = self._cache.get_prompt_states(self._encoder, prompts, self._encode_masks)
        chunks = states.to(self._encoder.device).float().split(_HEAD_BATCH_SIZE)
        return torch.cat(
            [reduce(model(inputs_embeds=c[None]).logits[0].log_softmax(1)) for c in chunks]
        )

    def _encode_masks(self, prompts: Prompts) -> Tensor:
        encoder, lengths = self._encoder, np.array([len(prompt) for prompt in prompts])
        device, order = encoder.inference_device, np.argsort(lengths, kind="stable")
        runner, mask = (
            self.backbone.get_runner(device, encoder.inference_dtype),
            self._tokenizer.mask_token_id,
        )

        @torch.no_grad()
        def encode_batch(part: slice) -> Tensor:
            rows, sizes = [prompts[i] for i in order[part]], lengths[order[part]]
            tokens = pack_tokens(np.concatenate(rows), sizes, device, pad=device != CPU)
            masks = compute_offsets(sizes)[:-1] + [row.index(mask) for row in rows]
            return runner(tokens, [self.backbone.layer_count])[0][masks].float()

        apply = map_parallel if encoder.inference_dtype == torch.int8 else map
        batches = apply(encode_batch, split_evenly(lengths[order], encoder.batch_size))
        return torch.cat(list(batches))[torch.from_numpy(order.argsort())]


class _Identity(nn.Module):
    """Replaces a masked language model's body, so that any architecture's head runs alone."""

    def forward(self, *_: Any, inputs_embeds: Any, **__: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=inputs_embeds)

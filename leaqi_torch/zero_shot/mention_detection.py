"""Find a corpus's names and terms, whatever they are names of.

Capitals miss lower-case terms and cut titles at "of". So a policy learns from the primer, a page of
model-written sentences, what ``[a name]`` and ``{a term}`` look like to the encoder.
"""

import re
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.corpus import Corpus, Ints, TagSet
from leaqi_torch.modeling.decoding import decode
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import TokenFeatures
from leaqi_torch.training.configuration import FitConfig
from leaqi_torch.training.losses import compute_cross_entropy
from leaqi_torch.training.regression import compute_tag_prior, fit_linear

MENTION_KINDS = TagSet(("name", "term"))
_MARKUP = re.compile(r"\[(.+?)\]|\{(.+?)\}|(\S+)")


@cache
def read_primer() -> Corpus:
    sentences: list[list[str]] = []
    tags: list[list[str]] = []
    for line in (
        files("leaqi_torch.zero_shot").joinpath("primer.txt").read_text("utf-8").splitlines()
    ):
        sentences.append([])
        tags.append([])
        for name, term, other in _MARKUP.findall(line):
            words, kind = (name or term or other).split(), "name" if name else "term"
            sentences[-1] += words
            tags[-1] += ["O"] if other else [f"B-{kind}"] + [f"I-{kind}"] * (len(words) - 1)
    return Corpus.from_sentences(sentences, tags)


def detect_mentions(
    tokens: TokenFeatures, get_vectors: Callable[[Corpus], Tensor], config: FitConfig
) -> Ints:
    """[mention, 3]: start, end, and 0 for a name or 1 for a term."""
    primer = read_primer()
    examples = TokenFeatures(get_vectors(primer), primer.sentence_offsets, primer.sentence_offsets)
    policy = Policy.create(examples, MENTION_KINDS)
    # Fitted word by word, so short a page carries over to other text better.
    tags = torch.from_numpy(MENTION_KINDS.ids(primer.tags or ()))
    loss = partial(compute_cross_entropy, targets=tags, weights=torch.ones(len(tags)))
    inputs = policy.gather_states(examples, np.arange(len(tags))).inputs
    prior_root = config.prior_scale / 1.5 * compute_tag_prior(MENTION_KINDS, config)
    policy = policy.replace(weight=fit_linear(inputs, loss, prior_root, config.step_count))
    offsets, threshold = tokens.sentence_offsets, policy.config.span_threshold
    ids, _ = decode(policy(tokens), policy.transitions, offsets, MENTION_KINDS, threshold)
    return MENTION_KINDS.find_spans(ids, offsets)

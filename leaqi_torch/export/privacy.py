"""What `share` and every export leave out of a model, and the word lists that they disclose."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.functional import normalize

from leaqi_torch.corpus import TagSet
from leaqi_torch.corpus.relabelling import Relabelling
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import BindingRules, Gazetteer, Heuristic, Lexicon, ModelHeuristic
from leaqi_torch.heuristics.portable import is_lightweight, relabelled, to_json
from leaqi_torch.modeling.model import LeaqiConfig, LeaqiModel
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.quantization import multiply_transposed
from leaqi_torch.tagger import Tagger

logger = logging.getLogger(__name__)

_DESCRIPTIONS = {
    "rule": ("{:,} binding rule{}", "rules"),
    "gazetteer": ("a gazetteer of {:,} phrase{}", "entries"),
    "lexicon": ("a lexicon of {:,} word{}", "entries"),
    "regex": ("{:,} regular expression{}", "rules"),
    "spacy": ("{:,} spaCy pattern{}", "patterns"),
}


def load_public_model(tagger: Tagger | str | Path, word_lists: bool) -> LeaqiModel:
    """Return the model with `filter_word_lists`, no centers and no difference classifier."""
    if isinstance(tagger, Tagger):
        model = tagger.model
    else:
        model = LeaqiModel.from_pretrained(tagger, device="cpu", lazy=True)
    config, policy = filter_word_lists(model, word_lists), replace_centers(model.policy)
    return LeaqiModel(config, model.encoder, model.projection, policy)


def filter_word_lists(model: LeaqiModel, word_lists: bool) -> LeaqiConfig:
    """Keep only the entries of the model's own labels; without ``word_lists``, none."""
    config, was_relabelled = model.config, model.policy.tag_map is not None
    heuristics = [_remove_other_labels(h, config.tagset, was_relabelled) for h in config.heuristics]
    if word_lists:
        return replace(config, heuristics=tuple(heuristics))
    splitter = config.splitter.without_memorised()
    return replace(config, heuristics=tuple(map(_remove_entries, heuristics)), splitter=splitter)


def check_no_local_model(config: LeaqiConfig) -> None:
    if any(map(_is_local_model, config.heuristics)):
        raise LeaqiError(
            "This tagger runs a heuristic model from a local directory, which others cannot load. "
            "Train with that model's Hub id, or leave it out with --no-word-lists."
        )


def describe_word_lists(config: LeaqiConfig) -> list[str]:
    """Return each one's kind and size, but not its file name."""
    sizes = []
    for data in map(to_json, filter(is_lightweight, config.heuristics)):
        template, key = _DESCRIPTIONS[data["kind"]]
        sizes.append((template, sum(not _is_builtin_rule(entry) for entry in data[key])))
    template = "{:,} abbreviation{} or word cuts from the training text"
    sizes.append((template, len(config.splitter.list_memorised())))
    return [template.format(size, "s" * (size > 1)) for template, size in sizes if size]


@torch.no_grad()
def replace_centers(policy: Policy, sample_count: int = 16_384, spread: float = 0.4) -> Policy:
    """Return a policy on random features, by ridge regression on the radial-basis layer's output.

    A sample is a center plus ``spread`` times the difference of two others, so every weight
    depends on all centers.
    """
    if (centers := policy.centers) is None or not len(centers):
        return policy if centers is None else policy.with_hidden_layer(0)
    logger.warning(
        "This tagger is from an earlier release, and its radial-basis centers would identify "
        "training texts. The copy has random features instead, so a few of its tags may differ."
    )
    size, random = policy.dimension, torch.Generator().manual_seed(0)
    own, plus, minus = centers[torch.randint(len(centers), (3, sample_count), generator=random)]
    inputs, converted = own + spread * (plus - minus), policy.with_hidden_layer(12 * size)
    inputs[:, :size] = normalize(inputs[:, :size]) * policy.config.word_variance**0.5
    targets = policy.compute_hidden(inputs) @ policy.hidden_weight.T
    features = torch.cat([inputs, converted.compute_hidden(inputs)], 1).T.contiguous()
    gram = multiply_transposed(features, features)
    gram.diagonal().add_(1)
    fitted = torch.cholesky_solve(features @ targets, torch.linalg.cholesky(gram)).T
    change, hidden_weight = fitted.tensor_split([inputs.shape[1]], 1)
    return converted.replace(weight=policy.weight + change, hidden_weight=hidden_weight)


def _remove_other_labels(heuristic: Heuristic, tagset: TagSet, was_relabelled: bool) -> Heuristic:
    """A dropped label's words outlive it in a gazetteer's spellings, and as a lexicon's ``O``."""
    if type(heuristic) is Lexicon:
        tags = {*tagset.tags, *tagset.labels} - ({"O"} if tagset.spans and was_relabelled else {""})
        entries = heuristic.to_data()["entries"]
        kept = {word: tag for word, tag in entries.items() if tag in tags}
        # An abstention stays if it overrides the entry of the word in lower case.
        return Lexicon({word: None for word in entries if word.lower() in kept} | kept)
    if is_lightweight(heuristic):
        others = set(getattr(heuristic, "labels", ())).difference(tagset.labels)
        heuristic = relabelled(heuristic, Relabelling(dict.fromkeys(others)), tagset)
    return Gazetteer(heuristic.to_data()["entries"]) if type(heuristic) is Gazetteer else heuristic


def _remove_entries(heuristic: Heuristic) -> Heuristic:
    """The policy still expects hints, so it gets those of a list that matches nothing."""
    if isinstance(heuristic, BindingRules):
        builtin = list(filter(_is_builtin_rule, rules := heuristic.to_data()["rules"]))
        if count := len(rules) - len(builtin):
            logger.warning("--no-word-lists leaves out binding rules too: %d here.", count)
        return BindingRules(builtin)
    if is_lightweight(heuristic) or _is_local_model(heuristic):
        return Lexicon({}) if type(heuristic) is Lexicon else Gazetteer({})
    return heuristic


def _is_builtin_rule(entry: object) -> bool:
    return isinstance(entry, list) and entry[0].startswith("builtin:")


def _is_local_model(heuristic: Heuristic) -> bool:
    return isinstance(heuristic, ModelHeuristic) and heuristic.revision is None

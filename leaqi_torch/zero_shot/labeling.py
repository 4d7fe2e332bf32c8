"""Propose spans before any answer, from the labels' names, descriptions and examples."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot

from leaqi_torch.corpus import Corpus, Ints, TagSet
from leaqi_torch.corpus.corpus import compute_offsets, concatenate_ranges
from leaqi_torch.corpus.excerpts import take_sentences
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.feature_cache import FeatureCache
from leaqi_torch.modeling.token_features import TokenFeatures, select_offsets
from leaqi_torch.training.configuration import LearnerConfig
from leaqi_torch.training.task import ZeroShotLabels
from leaqi_torch.zero_shot.mention_detection import detect_mentions
from leaqi_torch.zero_shot.prompts import Prompter, get_category_words, is_catch_all

logger = logging.getLogger(__name__)

_EXAMPLE_PREFIX, _EXAMPLE_SUFFIX = ("They", "wrote", "about"), (".",)
_CHUNK_SIZE = 1024  # mentions


@dataclass(frozen=True)
class ZeroShotLabeler:
    encoder: Encoder
    cache: FeatureCache
    get_vectors: Callable[[Corpus], Tensor]
    config: LearnerConfig

    @torch.no_grad()
    def label(
        self,
        corpus: Corpus,
        tagset: TagSet,
        descriptions: Mapping[str, str],
        examples: Sequence[tuple[str, str]],
        matches: Ints,
    ) -> ZeroShotLabels | None:
        """Return soft span tags for a sample of the corpus; ``None`` if it has no name or term.

        ``examples`` are phrases with their labels. A heuristic's ``matches`` count as examples too,
        but their ends say nothing: "cancer" is listed, and the mention is "breast cancer".
        """
        config, vectors, random = (
            self.config.zero_shot,
            self.get_vectors(corpus),
            np.random.default_rng(0),
        )
        sentences = take_sentences(
            corpus, random.permutation(corpus.sentence_count), config.max_word_count
        )
        positions = corpus.get_positions(np.sort(sentences))
        offsets = select_offsets(corpus.sentence_offsets, positions)
        tokens = TokenFeatures(vectors[positions], offsets, offsets)
        if not len(mentions := detect_mentions(tokens, self.get_vectors, self.config.fit)):
            return None
        matches = random.permutation(matches)[: config.max_match_count]
        encoded_examples, example_labels = self._encode_examples(tagset, examples)
        example_vectors = torch.cat([_pool_spans(vectors, matches), *encoded_examples])
        example_labels = np.append(matches[:, 2], example_labels)

        described = [(name, descriptions.get(name, "")) for name in tagset.labels]
        nouns = [get_category_words(*label) for label in described]
        prompted = self._prompt([corpus.words[i] for i in positions], mentions, nouns)
        if prompted is not None:
            logger.info("Starting from the labels' names.")
        else:
            logger.info(
                "The encoder cannot interpret the labels' names: that takes English names and a "
                "masked-word head. Until there are answers, only a heuristic or examples help."
            )
        probabilities = self._weigh_evidence(
            _pool_spans(tokens.vectors, mentions),
            mentions[:, 2],
            prompted,
            (example_vectors, example_labels),
            torch.tensor([is_catch_all(*label) for label in described]),
        )
        starts, ends = mentions[:, :2].T
        tags = torch.zeros(len(tokens), len(tagset))
        tags[starts, tagset.begin_ids] = probabilities
        inner = probabilities.repeat_interleave(torch.from_numpy(ends - starts - 1), 0)
        tags[concatenate_ranges(starts + 1, ends), tagset.inside_ids] = inner
        tags[:, 0] = (1 - tags.sum(1)).clamp_min(0)
        return ZeroShotLabels(positions, tags)

    def _prompt(
        self, words: list[str], mentions: Ints, nouns: list[list[str]]
    ) -> tuple[Ints, Tensor] | None:
        """Return the mentions whose phrase was prompted for, and their [mention, label] scores.

        Each phrase is scored once, and those that cover most mentions for their cost come first.
        """
        config, prompter = self.config.zero_shot, Prompter(self.encoder, self.cache)
        categories = list(map(prompter.find_token_ids, nouns))
        if not (any(categories) and prompter.has_mask):
            return None
        ids: dict[str, int] = {}
        phrases = np.array(
            [ids.setdefault(" ".join(words[a:b]), len(ids)) for a, b, _ in mentions.tolist()]
        )
        prompts = prompter.create_prompts(list(ids))
        costs = np.array([len(prompt) for prompt in prompts])
        values = (
            np.bincount(phrases, np.where(mentions[:, 2] == 0, config.name_priority, 1)) / costs
        )
        order = np.argsort(-2 * np.log(values) - np.random.default_rng(0).gumbel(size=len(values)))
        subword_count = len(prompter.backbone.word_tokenizer(Corpus.from_sentences([words])).ids)
        budget = np.clip(config.prompt_share * subword_count, 1000, config.max_prompt_subwords)
        chosen = np.sort(order[: 1 + np.searchsorted(costs[order].cumsum(), budget)])
        if (scores := prompter.score([prompts[i] for i in chosen], categories)) is None:
            return None
        rows = np.flatnonzero(np.isin(phrases, chosen))
        return rows, scores[torch.from_numpy(np.searchsorted(chosen, phrases[rows]))]

    def _encode_examples(
        self, tagset: TagSet, examples: Sequence[tuple[str, str]]
    ) -> tuple[list[Tensor], Ints]:
        """Each phrase is read inside a sentence. One without a label has the only label."""
        ids = {name: index for index, name in enumerate(tagset.labels)} | {"": 0}
        if not (examples := [(phrase, name) for phrase, name in examples if name in ids]):
            return [], np.zeros(0, dtype=np.int64)
        text = Corpus.from_sentences(
            [[*_EXAMPLE_PREFIX, *p.split(), *_EXAMPLE_SUFFIX] for p, _ in examples]
        )
        bounds = text.sentence_offsets
        spans = np.stack([bounds[:-1] + len(_EXAMPLE_PREFIX), bounds[1:] - len(_EXAMPLE_SUFFIX)], 1)
        return [_pool_spans(self.get_vectors(text), spans)], np.array([ids[n] for _, n in examples])

    def _weigh_evidence(
        self,
        vectors: Tensor,
        kinds: Ints,
        prompted: tuple[Ints, Tensor] | None,
        examples: tuple[Tensor, Ints],
        is_catch_all: Tensor,
    ) -> Tensor:
        """[mention, label]. What a row lacks of 1 is the probability of no label."""
        config = self.config.zero_shot
        pairs = config.default_probability, config.slope, config.midpoint, config.min_probability
        default, slope, midpoint, floor = torch.tensor(pairs)[:, kinds]
        logits, span_logits = torch.zeros(len(vectors), len(is_catch_all)), default.logit()
        if prompted is not None:
            has_words = prompted[1][0].isfinite()
            scores = self._smooth_scores(vectors, prompted[0], prompted[1][:, has_words])
            # Centred, or common words would always win; but a few mentions give no reliable mean.
            logits[:, has_words] = scores - scores.sum(0) / (len(scores) + 20)
            span_logits = slope * (scores.logsumexp(1) - midpoint)
        if len(examples[1]):
            members = one_hot(torch.from_numpy(examples[1]), logits.shape[1]).float()
            shares = members / members.sum(0).clamp_min(1)
            chunks = vectors.split(_CHUNK_SIZE)
            density = torch.cat(
                [(c @ examples[0].T * config.sharpness).exp() @ shares for c in chunks]
            )
            similarity = density.clamp_min(1e-30).log() / config.sharpness
            similarity -= similarity.mean(0)
            logits += config.example_label_weight * similarity
            best = similarity.amax(1)
            for is_kind in map(torch.from_numpy, (kinds == 0, kinds == 1)):
                span_logits[is_kind] += config.example_span_weight * (
                    best[is_kind] - best[is_kind].mean()
                )
        inside = floor + (1 - floor) * span_logits.sigmoid()
        logits = logits / config.temperature - config.catch_all_penalty * is_catch_all
        return inside[:, None] * logits.softmax(1)

    def _smooth_scores(self, vectors: Tensor, rows: Ints, scores: Tensor) -> Tensor:
        """Score every mention. A prompt lacks context, which similar mentions' vectors bring in."""
        config, parts = self.config.zero_shot, []
        for first in range(0, len(vectors), _CHUNK_SIZE):
            logits = vectors[first : first + _CHUNK_SIZE] @ vectors[rows].T * config.sharpness
            own = np.flatnonzero((first <= rows) & (rows < first + _CHUNK_SIZE))
            logits.numpy()[rows[own] - first, own] = -100
            parts.append(logits.softmax(1) @ scores)
        smoothed = torch.cat(parts)
        smoothed[rows] = scores.lerp(
            smoothed[rows], config.neighbour_share * len(rows) / (len(rows) + 20)
        )
        return smoothed


def _pool_spans(vectors: Tensor, spans: Ints) -> Tensor:
    """[span, dimension], on the CPU: the mean direction of each span's words."""
    words = vectors[concatenate_ranges(spans[:, 0], spans[:, 1])].float().cpu()
    starts = torch.from_numpy(compute_offsets(spans[:, 1] - spans[:, 0])[:-1])
    return normalize(embedding_bag(torch.arange(len(words)), words, starts))

"""A corpus prepared for learning, once for any number of runs."""

from collections.abc import Mapping, Sequence, Sized
from copy import copy
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.active_learning.learner import Learner
from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.corpus import NO_TAG, Corpus, Ints, TagSet, WordSplitter
from leaqi_torch.corpus.excerpts import take_sentences
from leaqi_torch.errors import LeaqiError
from leaqi_torch.evaluation.scores import Scores, score
from leaqi_torch.heuristics import BindingRules, ColumnHeuristic, Gazetteer, Heuristic, is_portable
from leaqi_torch.heuristics.base import run_heuristics
from leaqi_torch.heuristics.gazetteer import MAX_EXAMPLE_COUNT
from leaqi_torch.heuristics.portable import is_lightweight
from leaqi_torch.heuristics.rules import apply_rules
from leaqi_torch.modeling.difference_classifier import DifferenceClassifier
from leaqi_torch.modeling.encoder import Encoder
from leaqi_torch.modeling.feature_cache import FeatureCache
from leaqi_torch.modeling.model import LeaqiConfig, LeaqiModel
from leaqi_torch.modeling.policy import Policy
from leaqi_torch.modeling.token_features import Projection, TokenFeatures
from leaqi_torch.tagger import Tagger
from leaqi_torch.training.configuration import LearnerConfig, ProjectionConfig
from leaqi_torch.training.finetuning import Finetuning, OnlineFinetuner
from leaqi_torch.training.task import IsolatedSentences, Mask, Task, ZeroShotLabels
from leaqi_torch.zero_shot.labeling import ZeroShotLabeler
from leaqi_torch.zero_shot.mention_detection import read_primer


@dataclass(kw_only=True, eq=False)
class Features:
    """A corpus's word vectors, and the means to give other text the same kind. All is lazy."""

    corpus: Corpus
    encoder: Encoder
    cache: FeatureCache = field(default_factory=FeatureCache)
    config: ProjectionConfig = field(default_factory=ProjectionConfig)

    def __post_init__(self) -> None:
        self.corpus = self.corpus.unlabelled()
        self._vectors: dict[Corpus, Tensor] = {}

    @property
    def context(self) -> bool:
        """Whether any record has several sentences for its words to see."""
        return bool((np.diff(self.corpus.record_offsets) > 1).any())

    @cached_property
    def splitter(self) -> WordSplitter:
        return WordSplitter.fit(self.corpus)

    @cached_property
    def projection(self) -> Projection:
        features, device = self._encode(self.corpus), self.encoder.device
        get_cached = partial(self.cache.get_derived, self.encoder, self.corpus, self.context)
        key = astuple(self.config)
        rows = get_cached(["projection", key], partial(self._fit_projection, features))
        mean, axes = rows.view(torch.float32).to(device).split([1, len(rows) - 1])
        projection = Projection(mean[0].clone(), axes.clone())
        vectors = get_cached(["vectors", key], partial(projection.project, features))
        self._vectors[self.corpus] = vectors.to(device)
        return projection

    def get_vectors(self, corpus: Corpus) -> Tensor:
        projection = self.projection
        if corpus not in self._vectors:
            self._vectors[corpus] = projection.project(self._encode(corpus))
        return self._vectors[corpus]

    def _fit_projection(self, features: Tensor) -> Tensor:
        """Return the mean above the axes, with each float32 viewed as two float16 for the cache."""
        config = self.config
        rows = np.random.default_rng(0).permutation(len(features))[: config.sample_size]
        sample = features[torch.from_numpy(np.sort(rows))]
        if len(sample) < config.sample_size // 3:
            sample = torch.cat([sample, self._encode(read_primer().unlabelled()).to(sample.device)])
        sample = sample.to(self.encoder.device).float()
        projection = Projection.fit(sample, config.size, config.variance_exponent)
        return torch.cat([projection.mean[None], projection.axes]).cpu().view(torch.half)

    def _encode(self, corpus: Corpus) -> Tensor:
        return self.cache.get_features(self.encoder, corpus, context=self.context)


class Problem:
    """Features, a tag set and heuristics: what learners and taggers are made from."""

    def __init__(
        self,
        features: Features,
        tagset: TagSet,
        heuristics: Sequence[Heuristic] = (),
        descriptions: Mapping[str, str] | None = None,
        config: LearnerConfig | None = None,
    ) -> None:
        self.features, self.tagset, self.heuristics = features, tagset, tuple(heuristics)
        self.descriptions, self.config = dict(descriptions or {}), config or LearnerConfig()
        self.corpus, self._held_out = features.corpus, dict[Corpus, Corpus]()
        self.heuristic_ids, self._confidence = run_heuristics(self.heuristics, self.corpus, tagset)

    @cached_property
    def zero_shot_labels(self) -> ZeroShotLabels | None:
        """``None`` if the heuristic finds every label and is the better start."""
        tagset, features = self.tagset, self.features
        heuristics = [h for h in self.heuristics if not isinstance(h, BindingRules)]
        matches = tagset.find_spans(self.heuristic_ids, self.corpus.sequence_offsets)
        finds_all = len(np.unique(matches[:, 2])) == len(tagset.labels)
        _, rule_tags = apply_rules(self.heuristics, self.corpus, tagset)
        if len(rule_tags) == len(self.corpus):  # a rule's matches are no examples of a name
            matches = matches[rule_tags[matches[:, 0]] == NO_TAG]
        is_short = all(isinstance(h, Sized) and len(h) <= MAX_EXAMPLE_COUNT for h in heuristics)
        if not tagset.spans or (finds_all and not (is_short and len(matches))):
            return None
        examples = [pair for h in heuristics if isinstance(h, Gazetteer) for pair in h.examples()]
        labeler = ZeroShotLabeler(
            features.encoder, features.cache, features.get_vectors, self.config
        )
        labels = labeler.label(self.corpus, tagset, self.descriptions, examples, matches)
        if labels is None or not finds_all:
            return labels
        expected = float(labels.tags[:, tagset.begin_ids].sum(1).mean()) * len(self.corpus)
        return labels if len(matches) < self.config.zero_shot.min_list_coverage * expected else None

    def with_encoder(self, encoder: Encoder) -> Self:
        problem = copy(self)
        problem.features = replace(self.features, encoder=encoder)
        problem.features.splitter = self.features.splitter
        return problem

    def create_task(self, settings: Settings, askable: Mask | None = None) -> Task:
        corpus, config = self.corpus, self.create_config(settings)
        is_all = len(config.heuristics) == len(self.heuristics) > 0
        has_rules = any(isinstance(h, BindingRules) for h in self.heuristics)
        hints = self.heuristic_ids if is_all and not has_rules else config.compute_hints(corpus)
        offsets = corpus.sentence_offsets, corpus.sequence_offsets
        return Task(
            corpus=corpus,
            tagset=self.tagset,
            words=TokenFeatures(self.features.get_vectors(corpus), *offsets, hints),
            heuristic=self.heuristic_ids,
            heuristic_confidence=self._confidence,
            follows_hints=not all(map(is_lightweight, config.heuristics)),
            askable=askable,
            zero_shot_labels=None if settings.feature == "none" else self.zero_shot_labels,
            encode_isolated=partial(self._encode_isolated, hints),
            config=self.config,
        )

    def create_config(self, settings: Settings) -> LeaqiConfig:
        """Its heuristics are those that the policy reads, which prediction therefore runs."""
        for heuristic in self.heuristics if settings.feature == "all" else ():
            if not (is_portable(heuristic) or isinstance(heuristic, ColumnHeuristic)):
                raise LeaqiError(
                    f"A {type(heuristic).__name__} cannot be saved for prediction to run. Use "
                    "--heuristic-feature portable, or write its tags to a column of the data."
                )
        saved = tuple(
            h
            for h in self.heuristics
            if isinstance(h, BindingRules)
            or settings.feature == "all"
            or (settings.feature == "portable" and is_lightweight(h))
        )
        splitter, context = self.features.splitter, self.features.context
        return LeaqiConfig(tagset=self.tagset, splitter=splitter, heuristics=saved, context=context)

    def learner(
        self, settings: Settings, askable: Mask | None = None, finetuning: Finetuning | None = None
    ) -> Learner:
        """With ``finetuning``, the stream schedule trains a copy of the encoder online."""
        task, finetuner = self.create_task(settings, askable), None
        if finetuning and settings.schedule == "stream":
            model = self.tagger(Policy.create(task.words, self.tagset), settings).model
            finetuner = OnlineFinetuner(model, task, finetuning)
        return Learner(task, settings, finetuner)

    def tagger(
        self, policy: Policy, settings: Settings, difference: DifferenceClassifier | None = None
    ) -> Tagger:
        parts = self.features.encoder, self.features.projection, policy, difference
        return Tagger(LeaqiModel(self.create_config(settings), *parts))

    def score(self, tagger: Tagger, gold: Corpus) -> Scores:
        """Score one of this problem's taggers, encoding ``gold`` only the first time."""
        text = self._held_out.setdefault(gold, tagger.split(gold.unlabelled()))
        return score(gold, tagger.tag(text, self.features.get_vectors(text)))

    @cached_property
    def _isolated_text(self) -> tuple[Corpus, Ints] | None:
        """Some sentences that see others of their record, each as a record of its own."""
        corpus, config, sizes = self.corpus, self.config.fit, np.diff(self.corpus.record_offsets)
        sentences, bounds = np.flatnonzero(np.repeat(sizes > 1, sizes)), corpus.sentence_offsets
        count = min(
            config.isolated_word_count, config.isolated_share * np.diff(bounds)[sentences].sum()
        )
        if count < 1 or not config.isolated_weight:
            return None
        sentences = np.sort(
            take_sentences(corpus, np.random.default_rng(0).permutation(sentences), int(count))
        )
        words = [corpus.words[bounds[index] : bounds[index + 1]] for index in sentences]
        return Corpus.from_sentences(words), corpus.get_positions(sentences)

    def _encode_isolated(self, hints: Ints | None) -> IsolatedSentences | None:
        if self._isolated_text is None:
            return None
        corpus, positions = self._isolated_text
        vectors, offsets = self.features.get_vectors(corpus), corpus.sentence_offsets
        hints = None if hints is None else hints[positions]
        return IsolatedSentences(positions, TokenFeatures(vectors, offsets, offsets, hints))

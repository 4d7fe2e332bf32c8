"""The pool schedule: each round ranks the corpus and asks where an answer is worth most."""

import numpy as np
import torch
from torch import Tensor

from leaqi_torch.active_learning.apple_tasting import count_prior_duplicates
from leaqi_torch.active_learning.query_strategies import Selection
from leaqi_torch.active_learning.schedule import RollIn, Schedule, compute_margins
from leaqi_torch.active_learning.variance_reduction import (
    compute_posterior_covariance,
    select_informative,
)
from leaqi_torch.corpus import NO_TAG, Ints
from leaqi_torch.corpus.corpus import compute_offsets
from leaqi_torch.corpus.excerpts import take_sentences
from leaqi_torch.training.head_fitting import fit_policy
from leaqi_torch.training.label_buffer import Origin


class PoolSchedule(Schedule):
    """Scores a bounded sample of sentences per round, and refits the policy after each."""

    def __post_init__(self) -> None:
        super().__post_init__()
        corpus, self.config = self.task.corpus, self.task.config.pool
        self._lengths = np.diff(corpus.sentence_offsets)
        self._uncertainty = np.zeros(len(corpus), dtype=np.float32)  # as last scored
        self._last_rounds, self._round_count = np.zeros(corpus.sentence_count, np.int64), 0
        self._search_counts = np.zeros(len(self.task.tagset.labels), dtype=np.int64)
        self._searched_words, self._search_questions = set[str](), np.zeros(0, dtype=np.int64)

    def roll_in(self) -> RollIn | None:
        if not self.is_open.any():
            return None
        self._round_count += 1
        if self.strategy.is_selective:
            sentences = self._choose_sentences()
            marginals = self.task.compute_marginals(self.policy, self.labels.tags, sentences)
        else:
            sentences, marginals = self.random.permutation(len(self._lengths)), torch.empty(0)
        self._last_rounds[sentences] = self._round_count
        return RollIn(sentences, self.task.corpus.get_positions(sentences), marginals)

    def select(self, states: RollIn) -> Ints:
        sentences, positions, marginals = states
        is_open = self.is_open[positions]
        if not self.strategy.is_selective:
            return positions[is_open]
        self._uncertainty[positions] = (1 - compute_margins(marginals)).clip(1e-9) * is_open
        if self.strategy.selection is Selection.SENTENCES:
            return self._select_least_confident(sentences, marginals)
        if self.task.zero_shot_labels is not None:
            self._search_questions = self._search_labels(
                positions[is_open], marginals.numpy()[is_open]
            )
        return self._draw_candidates(sentences, positions)

    def partition(self, selected: Ints, agreement: np.ndarray) -> tuple[Ints, Ints]:
        if self.strategy.selection is not Selection.UNCERTAIN_STATES:
            return super().partition(selected, agreement)
        config, corpus, searched = self.config, self.task.corpus, self._search_questions
        is_other = ~np.isin(selected, searched)
        # A heuristic in whose tags the guide found no pattern is ignored.
        has_pattern = self.settings.feature == "none" or len(self.start.guide) > 0
        selected, agreement = selected[is_other], agreement[is_other] * has_pattern
        agrees = agreement > self.settings.trust
        types = np.unique([corpus.words[i].lower()[:64] for i in selected], return_inverse=True)[1]
        first_of_type = np.sort(np.unique(types[agrees], return_index=True)[1])
        trusted = np.flatnonzero(agrees)[first_of_type[: self._compute_trust_limit()]]
        # Agreement beyond what the heuristic has earned is asked about like any other state.
        rows = np.flatnonzero(~(agrees & np.isin(types, types[trusted])))
        sentences = corpus.find_sentences(selected[rows])
        values = 1 + config.agreed_question_value - agreement[rows]
        if self.settings.answers == "sentence":  # a sentence's most uncertain word stands for it
            is_first = count_prior_duplicates(sentences) == 0
            rows, sentences = rows[is_first], sentences[is_first]
            totals = np.add.reduceat(self._uncertainty, corpus.sentence_offsets[:-1])[sentences]
            values = values[is_first] * totals / (config.question_cost + self._lengths[sentences])
        candidates, answered = selected[rows], self.labels.answered.positions
        known = self._gather_features(answered[-config.conditioning_count :])
        features = self._gather_features(candidates)
        picks = select_informative(
            compute_posterior_covariance(features, known, config.noise_variance),
            self._uncertainty[candidates],
            types[rows],
            np.unique(sentences, return_inverse=True)[1],
            count=self._round_size - len(searched),
            group_size=self.settings.questions_per_sentence,
            noise=config.noise_variance,
            values=values,
        )
        return np.append(searched, candidates[picks]), selected[trusted]

    def update(self) -> None:
        if self.is_open.any():
            step_count = self.task.config.fit.round_step_count
            self.policy = fit_policy(self.start, self.task, self.labels, step_count)

    @property
    def max_taste_count(self) -> int:
        return max(1, int(self.config.tasting_share * self._round_size))

    @property
    def _round_size(self) -> int:
        size = min(
            self.config.max_round_size,
            int(self.config.growth * len(self.labels.answered.positions)),
        )
        return max(self.config.min_round_size, 2 * self.settings.questions_per_sentence, size)

    def _gather_features(self, positions: Ints) -> Tensor:
        return self.start.gather_states(self.task.words, positions).inputs

    def _compute_trust_limit(self) -> int:
        """Many times the round's questions if the heuristic mostly agrees, and few if not."""
        labels, config = self.labels, self.config
        agreed, compared = labels.count_agreements(
            self.task.heuristic, spans=self.task.tagset.spans
        )
        rate = agreed / (compared + config.prior_disagreement_count)
        minimum, bonus = config.trusted_per_question
        earned = (minimum + bonus * rate**config.agreement_exponent) * self._round_size
        remaining = config.max_trusted_count - len(labels.find_positions(Origin.HEURISTIC))
        return max(0, int(min(earned, remaining)))

    def _choose_sentences(self) -> Ints:
        """Half were the most uncertain when last scored, and half were scored longest ago."""
        corpus, starts = self.task.corpus, self.task.corpus.sentence_offsets[:-1]
        unfinished = np.flatnonzero(np.logical_or.reduceat(self.is_open, starts))
        unfinished = self.random.permutation(unfinished)
        uncertainty = np.maximum.reduceat(self._uncertainty * self.is_open, starts)[unfinished]
        keys = -uncertainty, self._last_rounds[unfinished]
        ranks = np.minimum(*(np.argsort(np.argsort(key, kind="stable")) for key in keys))
        ranked = unfinished[np.argsort(ranks, kind="stable")]
        return np.sort(take_sentences(corpus, ranked, self.config.scored_word_count))

    def _draw_candidates(self, sentences: Ints, positions: Ints) -> Ints:
        """Return open words, drawn with a steep preference for uncertainty, in the order drawn."""
        rows, exponent = np.flatnonzero(self.is_open[positions]), self.config.uncertainty_exponent
        rows = rows[self._draw_order(self._uncertainty[positions[rows]], exponent)]
        if (count := self.settings.questions_per_sentence) > 1:
            # Take the best `count` words of the sentences in which those are most uncertain.
            owners = np.repeat(np.arange(len(sentences)), self._lengths[sentences])
            rows = rows[count_prior_duplicates(owners[rows]) < count]
            totals = np.bincount(owners[rows], self._uncertainty[positions[rows]])
            ranks = np.argsort(self._draw_order(totals, 2 * exponent))
            rows = rows[np.argsort(ranks[owners[rows]], kind="stable")]
        return positions[rows[: self.config.candidate_count]]

    def _draw_order(self, odds: np.ndarray, exponent: float) -> Ints:
        """Draw all indices without replacement, in proportion to ``odds ** exponent``."""
        return np.argsort(-exponent * np.log(odds + 1e-9) - self.random.gumbel(size=len(odds)))

    def _search_labels(self, positions: Ints, marginals: np.ndarray) -> Ints:
        """Return the likeliest first word of each label that no answer has shown yet."""
        tagset, words, counts = self.task.tagset, self.task.corpus.words, self._search_counts
        known = self.labels.certain_tags
        unseen = np.setdiff1d(np.arange(len(counts)), tagset.label_ids[known[known != NO_TAG]])
        unseen = unseen[
            counts[unseen] <= self.config.search_limit * len(self.labels.answered.positions) ** 0.5
        ]
        begins, picks = marginals[:, tagset.begin_ids][:, unseen], list[int]()
        for column in np.lexsort((-begins.max(0, initial=0), counts[unseen])):
            if len(picks) >= self.config.search_share * self._round_size:
                break
            ranked = positions[np.argsort(-begins[:, column], kind="stable")]
            untried = (i for i in ranked if words[i].lower() not in self._searched_words)
            if (pick := next(untried, None)) is not None:
                self._searched_words.add(words[pick].lower())
                counts[unseen[column]] += 1
                picks.append(pick)
        return np.array(picks, dtype=np.int64)

    def _select_least_confident(self, sentences: Ints, marginals: Tensor) -> Ints:
        """Whole sentences, by the mean log-probability of their words' likeliest tags (MNLP)."""
        corpus, lengths = self.task.corpus, self._lengths[sentences]
        totals = np.add.reduceat(marginals.amax(1).log().numpy(), compute_offsets(lengths)[:-1])
        if not (len(self.labels.labelled.positions) or len(self.start.guide)):
            totals = self.random.random(len(sentences)) * lengths
        ranked = sentences[np.argsort(totals / lengths, kind="stable")]
        positions = corpus.get_positions(take_sentences(corpus, ranked, self._round_size))
        return positions[self.is_open[positions]]

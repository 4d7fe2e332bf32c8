"""LeaQI itself, as a learner that asks questions and is told the answers."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch

from leaqi_torch.active_learning.apple_tasting import Taster
from leaqi_torch.active_learning.audit import Audit, audit_labels
from leaqi_torch.active_learning.pool import PoolSchedule
from leaqi_torch.active_learning.schedule import RollIn
from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.active_learning.stream import StreamSchedule
from leaqi_torch.corpus import NO_TAG, Ints
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.difference_classifier import DifferenceClassifier
from leaqi_torch.modeling.policy import Policy, gather_context
from leaqi_torch.training.finetuning import OnlineFinetuner
from leaqi_torch.training.head_fitting import (
    fit_difference_classifier,
    fit_final_policy,
    fit_guide,
    fit_policy,
)
from leaqi_torch.training.label_buffer import LabelBuffer, Origin
from leaqi_torch.training.task import Mask, Task

_EMPTY = np.zeros(0, dtype=np.int64)


class Learner:
    """Call `ask` for positions, `tell` it their tags, and take `policy` whenever you like.

    What it asks depends on the seed and the answers alone, not on how many questions are taken at
    a time, so a run with a larger budget begins as the run with a smaller one did.
    """

    def __init__(
        self, task: Task, settings: Settings, finetuner: OnlineFinetuner | None = None
    ) -> None:
        self.task, self.settings, self.strategy = task, settings, settings.query_strategy
        selecting, tasting, self._replaying = np.random.default_rng(settings.seed).spawn(3)
        self.labels = LabelBuffer(len(task.words))
        self._is_open = (
            np.ones(len(task.words), bool) if task.askable is None else task.askable.copy()
        )
        start = (
            Policy.create(task.words, task.tagset)
            if settings.feature == "none"
            else fit_guide(task)
        )
        self.schedule = (StreamSchedule if settings.schedule == "stream" else PoolSchedule)(
            task=task,
            settings=settings,
            labels=self.labels,
            is_open=self._is_open,
            start=start,
            random=selecting,
            finetuner=finetuner,
        )
        self._difference = DifferenceClassifier.create(start)
        self._taster = Taster(len(task.tagset), settings.tasting, tasting)
        self._questions = self._pending_trust = _EMPTY
        self._is_pending, self._is_stale = np.zeros(len(task.words), dtype=bool), False

    @torch.no_grad()
    def next_round(self) -> bool:
        """Run one round of LeaQI. Returns False when there is nothing left to select.

        `ask` calls this. Call it yourself to have more questions ready before these are answered.
        """
        self._update_heads()  # on what `tell` has aggregated
        if (states := self.schedule.roll_in()) is None:
            return False
        self.schedule.is_read[states.sentences] = True
        selected = self.schedule.select(states)
        disputed, agreed = self.schedule.partition(
            selected, self._predict_agreement(states, selected)
        )
        is_tasted = self._taste(agreed)
        self._enqueue(np.concatenate([agreed[is_tasted], disputed]), trusted=agreed[~is_tasted])
        return True

    @property
    def queries(self) -> int:
        return len(self.labels.answered.positions)

    def ask(self, limit: int | None = None) -> Ints:
        """Return the round's unanswered questions, or else a new round's. Empty at the end."""
        while not len(self._unanswered) and self.next_round():
            pass
        return self._unanswered[:limit]

    def tell(
        self,
        positions: Ints | Sequence[int],
        tags: Ints | Sequence[int | None],
        *,
        asked: bool = True,
    ) -> None:
        """Record tag ids; ``None`` or ``NO_TAG`` skips. Those not ``asked`` cost no query."""
        positions = _validate_ids(positions, range(len(self._is_open)), "positions")
        tags = _validate_ids(tags, range(NO_TAG, len(self.task.tagset)), "tag ids")
        if len(positions) != len(tags):
            raise LeaqiError(f"Give one tag per position, not {len(tags)} for {len(positions)}.")
        self._is_open[positions] = self._is_pending[positions] = False
        positions, tags = positions[tags != NO_TAG], tags[tags != NO_TAG]
        if asked:
            heuristic = self.task.heuristic[positions]
            is_new = (self.labels.origins[positions] != Origin.EXPERT) & (heuristic != NO_TAG)
            is_tasted = ~np.isnan(self.labels.taste_probabilities[positions])
            self._taster.count_answers(heuristic[is_new], (is_tasted & (tags != heuristic))[is_new])
        self.labels.add(positions, tags, Origin.EXPERT if asked else Origin.GIVEN)
        self._is_stale |= len(positions) > 0
        self._flush_trust()

    def restore_queries(
        self, positions: Ints, taste_probabilities: np.ndarray, confidence: np.ndarray
    ) -> None:
        """Record what another learner knew when it asked about these words, before `tell`."""
        tasted = positions[~np.isnan(taste_probabilities) & self._is_open[positions]]
        self._taster.count_agreements(self.task.heuristic[tasted])
        self.labels.taste_probabilities[positions] = taste_probabilities
        is_known = ~np.isnan(confidence)
        self.labels.confidence[positions[is_known]] = confidence[is_known]

    def restore_trusted(self, positions: Ints) -> None:
        """Take the heuristic's tag where another learner did."""
        self._taster.count_agreements(self.task.heuristic[positions[self._is_open[positions]]])
        self._trust(positions)

    def teacher(self) -> Policy:
        """Return the quick, linear fit to every label so far. It changes nothing in the run."""
        step_count = self.task.config.fit.round_step_count
        return fit_policy(self.schedule.start, self.task, self.labels, step_count)

    def policy(self) -> Policy:
        """Fit the policy to save, with a hidden layer and learnt transitions."""
        return deepcopy(
            fit_final_policy(self.schedule.start, self.task, self.labels)
        ).requires_grad_()

    @property
    def difference(self) -> DifferenceClassifier:
        """The difference classifier, fitted to the latest answers without changing the run."""
        rows = self.labels.answered.positions[-self.task.config.fit.difference_row_count :]
        return fit_difference_classifier(self._difference, self.task, self.labels, rows)

    def audit(self) -> list[Audit]:
        return audit_labels(self.labels, self.task.heuristic)

    @property
    def _unanswered(self) -> Ints:
        return self._questions[self._is_pending[self._questions]]

    def _update_heads(self) -> None:
        if self._is_stale:
            self.schedule.update()
        if self._is_stale and self.strategy.learns_difference:
            rows = self.labels.answered.sample(
                self.task.config.fit.difference_row_count, self._replaying
            )
            self._difference = fit_difference_classifier(
                self._difference, self.schedule.task, self.labels, rows
            )
        self._is_stale = False

    def _predict_agreement(self, states: RollIn, selected: Ints) -> np.ndarray:
        """Return the probability that the heuristic is right; 0 where it abstains."""
        task, has_tag = self.schedule.task, self.task.heuristic[selected] != NO_TAG
        if not (self.strategy.learns_difference and has_tag.any()):
            return 2.0 * (has_tag & self.strategy.takes_heuristic_labels)  # above any threshold
        order = states.positions.argsort()
        rows = order[states.positions.searchsorted(selected, sorter=order)]
        tags = torch.from_numpy(task.heuristic[selected].clip(0))
        confidence = states.probabilities[torch.from_numpy(rows), tags].logit(1e-3)
        if task.heuristic_confidence is not None:
            neutral = torch.tensor(task.config.fit.neutral_confidence).logit()
            own = torch.from_numpy(task.heuristic_confidence[selected]).logit(1e-2)
            confidence += (own - neutral).nan_to_num()
        self.labels.confidence[selected] = confidence.numpy() * has_tag
        context = gather_context(self.schedule.start.config, task.words, selected)
        logits = self._difference(context, confidence.to(context), tags.to(context.device))
        return logits.sigmoid().cpu().numpy() * has_tag

    def _taste(self, agreed: Ints) -> Mask:
        if not self.strategy.asks_expert:
            return np.zeros(len(agreed), dtype=bool)
        is_tasted, probabilities = self._taster.draw(
            self.task.heuristic[agreed], self.schedule.max_taste_count
        )
        self.labels.taste_probabilities[agreed[is_tasted]] = probabilities[is_tasted]
        return is_tasted

    def _enqueue(self, questions: Ints, trusted: Ints) -> None:
        self._is_open[questions] = self._is_open[trusted] = False
        if self.strategy.asks_expert:
            self._questions = np.concatenate([self._unanswered, questions])
            self._is_pending[questions] = True
        self._pending_trust = np.concatenate([self._pending_trust, trusted])
        self._flush_trust()

    def _flush_trust(self) -> None:
        """A label is trusted only after its round's tastes, or the audit would have a gap."""
        if np.isnan(self.labels.taste_probabilities[self._unanswered]).all():
            self._trust(self._pending_trust)
            self._pending_trust = _EMPTY

    def _trust(self, positions: Ints) -> None:
        positions = positions[self.labels.origins[positions] == Origin.NONE]
        self._is_open[positions] = False
        self.labels.add(positions, self.task.heuristic[positions], Origin.HEURISTIC)
        self._is_stale |= len(positions) > 0


def _validate_ids(values: Ints | Sequence[int | None], allowed: range, name: str) -> Ints:
    array = np.asarray(values)
    if array.dtype == object and array.ndim == 1:
        array = np.array([NO_TAG if value is None else value for value in values])
    is_integer = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    if not (is_integer and ((allowed.start <= array) & (array < allowed.stop)).all()):
        raise LeaqiError(f"The {name} must be a list of integers from 0 to {allowed.stop - 1}.")
    return array.astype(np.int64)

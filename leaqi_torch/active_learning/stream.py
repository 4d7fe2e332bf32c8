"""The stream schedule: one pass over the sentences, a batch per round, as in the paper."""

from dataclasses import replace

import numpy as np
import torch

from leaqi_torch.active_learning.schedule import RollIn, Schedule, compute_margins
from leaqi_torch.corpus import Ints
from leaqi_torch.modeling.batching import to_tensor
from leaqi_torch.modeling.crf import PackedSequences, roll_in
from leaqi_torch.modeling.token_features import select_offsets


class StreamSchedule(Schedule):
    """Its policy is linear and learns online, as a ``finetuner``'s encoder does, so the work of a
    round never grows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.finetuner:
            self.task = replace(self.task, words=self.finetuner.words)
        config = self.task.config.stream
        self._order, self._read_count = self.random.permutation(len(self.is_read)), 0
        self._weight = self.start.weight.clone().requires_grad_()
        self._transitions = torch.zeros_like(self.start.transitions, requires_grad=True)
        groups = [{"params": [self._weight]}, {"params": [self._transitions]}]
        self._optimizer = torch.optim.Adam(groups, lr=config.learning_rate)
        self._optimizer.param_groups[1]["lr"] = config.transition_learning_rate

    def roll_in(self) -> RollIn | None:
        config, task = self.task.config.stream, self.task
        size = min(config.max_batch_size, 1 + self._read_count // config.warmup_count)
        if not len(sentences := self._order[self._read_count : self._read_count + size]):
            return None
        self._read_count += len(sentences)
        positions = task.corpus.get_positions(sentences)
        if self.finetuner:
            self.finetuner.encode(positions)
        emissions, transitions = (
            self.policy(task.words, positions).cpu(),
            self.policy.transitions.cpu(),
        )
        sequences = PackedSequences(select_offsets(task.corpus.sentence_offsets, positions))
        previous = roll_in(emissions, transitions, sequences)
        self.labels.previous_tags[positions] = previous.numpy()
        return RollIn(sentences, positions, (emissions + transitions[previous]).softmax(1))

    def select(self, states: RollIn) -> Ints:
        is_selected, b = self.is_open[states.positions], self.settings.b
        if self.strategy.is_selective:
            rates = b / (b + compute_margins(states.probabilities))
            is_selected &= self.random.random(len(rates)) < rates
        return states.positions[is_selected]

    def update(self) -> None:
        """The loss forbids no transition: the right tag may not follow the policy's last."""
        config, labels = self.task.config.stream, self.labels
        size = config.step_count * config.replay_batch_size
        if not len(replayed := labels.labelled.sample(size, self.random)):
            return
        positions = np.resize(self.random.permutation(replayed), size)
        if self.finetuner:
            self.finetuner.step(self.policy, labels.tags, positions[: config.max_batch_size])
        columns = [*self.start.gather_states(self.task.words, positions)]
        columns += [
            to_tensor(a[positions], self._weight.device)
            for a in (labels.previous_tags, labels.tags)
        ]
        batches = zip(*(column.chunk(config.step_count) for column in columns), strict=True)
        for inputs, prior, previous, tags in batches:
            self._optimizer.zero_grad()
            with torch.enable_grad():
                scores = (
                    prior + inputs @ self._weight.T + self._transitions.index_select(0, previous)
                )
                torch.nn.functional.cross_entropy(scores, tags).backward()
            self._optimizer.step()
        rate = max(
            config.averaging_rate, config.warmup_count / (config.warmup_count + self._read_count)
        )
        self.policy = self.policy.replace(
            weight=self.policy.weight.lerp(self._weight.detach(), rate),
            transition_scores=self.start.transition_scores + self._transitions.detach(),
        )

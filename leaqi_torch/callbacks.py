"""Callbacks, which observe and steer a `Trainer`."""

from dataclasses import dataclass, field
from typing import Any

from leaqi_torch.evaluation.scores import Scores
from leaqi_torch.heuristics.base import import_optional


@dataclass(kw_only=True)
class TrainerState:
    round_count: int = 0
    query_count: int = 0
    epoch: int = 0
    step: int = 0
    """This and ``epoch`` count what the current fine-tuning has completed, of ``step_count``."""
    step_count: int = 0
    tagged_share: float = 0.0
    """How much of a large text has been labelled for the export."""
    log_history: list[dict[str, float]] = field(default_factory=list)
    """Each epoch's loss and each evaluation's scores, as saved in ``metrics.json``."""
    should_stop: bool = False
    """Set it to stop asking. The tagger is still fitted and saved; raise to prevent that."""

    def log(self, values: dict[str, float]) -> None:
        self.log_history.append({"expert_queries": self.query_count, **values})


class TrainerCallback:
    """Override any of these methods. ``trainer.state`` has the `TrainerState`."""

    def on_train_begin(self, trainer: Any) -> None:
        """The data is read, and nothing is encoded yet."""

    def on_round_begin(self, trainer: Any) -> None:
        """The learner is about to learn from the answers so far, and to select questions."""

    def on_round_end(self, trainer: Any) -> None:
        """The round's answers are stored."""

    def on_step_end(self, trainer: Any, loss: float) -> None:
        """Fine-tuning has made an optimiser step."""

    def on_epoch_end(self, trainer: Any, loss: float) -> None:
        """Fine-tuning has completed an epoch with this mean ``loss``."""

    def on_evaluate(self, trainer: Any, split: str, scores: Scores) -> None:
        """A tagger was scored on ``split``, which is ``dev`` or ``test``."""

    def on_export_progress(self, trainer: Any) -> None:
        """``state.tagged_share`` has grown."""

    def on_train_end(self, trainer: Any) -> None:
        """The tagger is saved."""


class TensorBoardCallback(TrainerCallback):
    """Writes losses by optimiser step, and scores by query count."""

    def __init__(self) -> None:
        import_optional("tensorboard", "TensorBoard reports")
        self._step = 0

    def on_train_begin(self, trainer: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(trainer.directory.root / "tensorboard")

    def on_step_end(self, trainer: Any, loss: float) -> None:
        self._step += 1
        self._writer.add_scalar("train/loss", loss, self._step)

    def on_evaluate(self, trainer: Any, split: str, scores: Scores) -> None:
        self._writer.add_scalar(f"{split}/{scores.metric}", scores.score, trainer.state.query_count)
        self._writer.flush()

    def on_train_end(self, trainer: Any) -> None:
        self._writer.close()

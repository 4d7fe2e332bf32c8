"""What a user can set about a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, cast

from leaqi_torch.active_learning.settings import (
    AnswerKind,
    Choices,
    HeuristicFeature,
    ScheduleName,
    Settings,
    StrategyName,
    Tasting,
)
from leaqi_torch.corpus import ReadOptions, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.modeling.devices import Precision
from leaqi_torch.text_pool import PoolConfig
from leaqi_torch.training.finetuning import Finetuning

Labels = TagSet | Mapping[str, str] | Iterable[str] | Path
"""A tag set, descriptions by name, a list of names, or a value of ``--labels``."""

FINETUNING_FIELDS = {
    "finetune_layers": "layers",
    "epoch_count": "epochs",
    "learning_rate": "learning_rate",
    "batch_size": "batch_size",
    "refresh_at": "refresh_at",
}
"""The field of `Finetuning` that each of these arguments sets."""


@dataclass(frozen=True, kw_only=True)
class TrainingArguments:
    """A resumed run takes the budget, the learner's settings and fine-tuning from its project
    where they are ``None`` here. What is still ``None`` then gets its default."""

    output_directory: str | Path | None = None
    """Without one, nothing is saved."""
    resume: bool = False
    overwrite: bool = False
    budget: int | None = None
    """The maximum number of queries, including those of earlier runs in the project."""
    eval_at: Sequence[int] = ()
    """Query counts at which the frozen model is also scored."""
    report_to: str | None = None
    """``tensorboard`` writes losses and scores to ``tensorboard/`` in the output directory."""

    # The fields of `Settings`.
    strategy: StrategyName | None = None
    schedule: ScheduleName | None = None
    answers: AnswerKind | None = None
    b: float | None = None
    trust: float | None = None
    tasting: Tasting | None = None
    heuristic_feature: HeuristicFeature | None = None
    questions_per_sentence: int | None = None
    seed: int | None = None

    # The fields of `Finetuning`. Setting any of them implies ``finetune``.
    finetune: bool | None = None
    finetune_layers: int | None = None
    epoch_count: int | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    refresh_at: Sequence[int] | None = None

    labels: Labels | None = None
    plain_tags: bool = False
    read: ReadOptions | None = None
    dev_split: str | None = None
    test_split: str | None = None
    forget_heuristics: bool = False
    """Whether to leave out the heuristics of the project's earlier runs."""
    pool: PoolConfig = field(default_factory=PoolConfig)
    resplit_at: Sequence[int] = (50, 400)
    """Query counts at which the pool schedule learns word boundaries, as each final fit does."""
    min_resplit_growth: float = 0.01
    """Boundaries that add a smaller share of words wait for the final fit."""

    device: str = "auto"
    precision: Precision = "fast"
    with_encoder: bool = False
    """Whether the checkpoint holds a copy of a Hub encoder."""
    label_formats: Sequence[str] | None = None
    """Formats of the labelled text. The default is ``dataset``, unless gold labels answer."""

    def __post_init__(self) -> None:
        if min([self.budget or 0, *self.eval_at]) < 0:
            raise LeaqiError("--budget and --eval-at take numbers of queries, 0 or more.")
        if self.report_to and not (self.report_to == "tensorboard" and self.output_directory):
            raise LeaqiError("report_to takes only 'tensorboard', and needs an output_directory.")
        Settings(**self.get_choices())  # both validate their fields
        self.get_finetuning()

    def get_choices(self) -> Choices:
        """Return the fields of `Settings` that are set."""
        return cast(Choices, self._get_values(f.name for f in fields(Settings)))

    def get_finetuning(self) -> Finetuning | None:
        values = {FINETUNING_FIELDS[k]: v for k, v in self._get_values(FINETUNING_FIELDS).items()}
        return Finetuning(**values) if (values and self.finetune is None) or self.finetune else None

    def get_remembered(self) -> dict[str, Any]:
        """Return the values that a project stores for later runs."""
        finetune = {"finetune": True} if self.get_finetuning() else {}
        others = self._get_values(["budget", "finetune", *FINETUNING_FIELDS])
        return {**self.get_choices(), **others, **finetune}

    def with_defaults(self, remembered: Mapping[str, Any]) -> Self:
        """Return a copy whose unset values are the ``remembered`` ones."""
        known = {name: value for name, value in remembered.items() if name in vars(self)}
        return replace(self, **known | self.get_remembered())

    def _get_values(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}

"""What a user can choose about learning."""

import logging
from dataclasses import dataclass, fields, replace
from typing import Literal, TypedDict, get_args, get_origin

from leaqi_torch.active_learning.query_strategies import STRATEGIES, Selection, Strategy
from leaqi_torch.errors import LeaqiError

logger = logging.getLogger(__name__)

DEFAULT_BUDGET = 1000

StrategyName = Literal["leaqi", "active", "dagger", "heuristic", "sentence"]
ScheduleName = Literal["pool", "stream"]
Tasting = Literal["stap", "skewed", "none"]
AnswerKind = Literal["word", "span", "sentence"]
HeuristicFeature = Literal["auto", "none", "portable", "all"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    strategy: StrategyName = "leaqi"
    schedule: ScheduleName = "pool"
    b: float = 0.5
    """The stream schedule selects a state with probability ``b / (b + margin)``."""
    trust: float = 0.9
    """The difference classifier predicts agreement above this probability; 1 never does."""
    tasting: Tasting = "stap"
    heuristic_feature: HeuristicFeature = "auto"
    """What the policy sees of the heuristic. ``portable``: the guide, and heuristics that travel
    in the checkpoint. ``all``: also the heuristic column, which prediction then needs. ``auto``
    is ``portable`` for the strategies that take the heuristic's labels and ``none`` for the rest.
    """
    questions_per_sentence: int = 1
    """Above 1, the pool schedule asks about this many words of each sentence it shows."""
    answers: AnswerKind = "word"
    """``span``: an answer also gives the extent of the word's span. ``sentence``: every tag of
    the word's sentence."""
    seed: int = 0

    def __post_init__(self) -> None:
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise LeaqiError(f"{field.name} is one of {', '.join(choices)}, not {value!r}.")
        if not 0 < self.b < float("inf"):
            raise LeaqiError(f"b must be above 0, not {self.b}.")
        if not 0.5 <= self.trust <= 1:
            raise LeaqiError(f"trust must be between 0.5 and 1, not {self.trust}.")
        if self.questions_per_sentence < 1 or self.seed < 0:
            raise LeaqiError("questions_per_sentence must be at least 1, and seed at least 0.")
        if self.schedule == "stream" and self.query_strategy.selection is Selection.SENTENCES:
            raise LeaqiError("The strategy sentence ranks the whole corpus: use --schedule pool.")
        if self.schedule == "stream" and self.questions_per_sentence > 1:
            raise LeaqiError("Only the pool schedule groups questions: use --schedule pool.")

    @property
    def query_strategy(self) -> Strategy:
        return STRATEGIES[self.strategy]

    @property
    def ranks(self) -> bool:
        """Whether each round picks from the whole corpus, so that only a budget ends the run."""
        return self.schedule == "pool" and self.query_strategy.is_selective

    @property
    def feature(self) -> HeuristicFeature:
        """``heuristic_feature``, with ``auto`` resolved."""
        if self.heuristic_feature != "auto":
            return self.heuristic_feature
        return "portable" if self.query_strategy.takes_heuristic_labels else "none"


class Choices(TypedDict, total=False):
    """Some of the `Settings`, as keyword arguments."""

    strategy: StrategyName
    schedule: ScheduleName
    b: float
    trust: float
    tasting: Tasting
    heuristic_feature: HeuristicFeature
    questions_per_sentence: int
    answers: AnswerKind
    seed: int


def decide(
    choices: Choices, budget: int | None, *, has_heuristic: bool, spans: bool, simulated: bool
) -> tuple[Settings, int | None]:
    """Fill in the strategy and budget that the user left open, and say what was taken."""
    settings = Settings(**choices)
    if budget is not None and budget < 0:
        raise LeaqiError(f"The budget must be 0 or more, not {budget}.")
    if "b" in choices and settings.schedule == "pool":
        logger.warning("b has no effect in the pool schedule. Did you mean --schedule stream?")
    if not has_heuristic and settings.query_strategy.takes_heuristic_labels:
        if not settings.query_strategy.asks_expert:
            raise LeaqiError("The strategy heuristic needs one, such as --gazetteer FILE.")
        if simulated and budget is None and "strategy" not in choices:
            logger.info("No budget, strategy or heuristic was given: using every label.")
            settings = replace(settings, strategy="dagger")
        elif not spans:
            logger.info("There is no heuristic: using the strategy active.")
            settings = replace(settings, strategy="active")
    paid_for = not simulated and settings.query_strategy.is_selective
    if budget is None and (settings.ranks or paid_for):
        logger.info("No budget was given: asking at most %s questions.", f"{DEFAULT_BUDGET:,}")
        budget = DEFAULT_BUDGET
    return settings, budget

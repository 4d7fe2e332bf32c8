"""Run a `Trainer` for each method and seed, on shared features and with gold labels as expert."""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any, get_args

from leaqi_torch.active_learning.audit import ALL_TAGS
from leaqi_torch.active_learning.problem import Problem
from leaqi_torch.active_learning.settings import DEFAULT_BUDGET, Choices, Settings, StrategyName
from leaqi_torch.comparison.results import Comparison, claim_directory
from leaqi_torch.comparison.trials import Trial, uses_heuristic
from leaqi_torch.corpus import Source
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import Heuristic, RandomHeuristic
from leaqi_torch.trainer import Trainer
from leaqi_torch.training.label_buffer import Origin
from leaqi_torch.training_args import TrainingArguments
from leaqi_torch.training_data import TrainingData

logger = logging.getLogger(__name__)

_DEFAULT_EVAL_AT = (25, 50, 100, 250, 500, 1000, 4000, 16_000, 64_000)


@dataclass(frozen=True)
class Method:
    choices: Choices
    """These override the settings that all methods share."""
    random_heuristic: bool = False
    every_label: bool = False
    """It ignores the budget, and is scored once."""


METHODS = {
    **{name: Method({"strategy": name}) for name in get_args(StrategyName)},
    "every-label": Method({"strategy": "dagger"}, every_label=True),
    "active+heuristic": Method({"strategy": "active", "heuristic_feature": "portable"}),
    "leaqi+feat": Method({"strategy": "leaqi", "heuristic_feature": "all"}),
    "active+feat": Method({"strategy": "active", "heuristic_feature": "all"}),
    "dagger+feat": Method({"strategy": "dagger", "heuristic_feature": "all"}),
    "leaqi-no-tasting": Method({"strategy": "leaqi", "tasting": "none"}),
    "leaqi-skewed-tasting": Method({"strategy": "leaqi", "tasting": "skewed"}),
    "leaqi-no-difference": Method({"strategy": "leaqi", "trust": 1.0}),
    "leaqi-no-feature": Method({"strategy": "leaqi", "heuristic_feature": "none"}),
    "leaqi-random-heuristic": Method({"strategy": "leaqi"}, random_heuristic=True),
    "leaqi-grouped": Method({"strategy": "leaqi", "questions_per_sentence": 4}),
    "active-grouped": Method({"strategy": "active", "questions_per_sentence": 4}),
}
Methods = str | Iterable[str] | Mapping[str, Method]
"""Names from `METHODS`, in a list or joined by commas, or methods under names of your own."""


def compare(
    data: Source,
    *,
    dev: Source | None = None,
    test: Source | None = None,
    out: str | Path | None = None,
    heuristics: Sequence[Heuristic] = (),
    methods: Methods | None = None,
    seeds: int = 3,
    encoder: Any = None,
    overwrite: bool = False,
    **arguments: Any,
) -> Comparison:
    """Score the methods on ``test``, or else on ``dev``, and save the results in ``out``.

    ``arguments`` are the `TrainingArguments` that all methods share; ``seed`` is the first seed.
    Without a budget a stream runs to its end, and a pool to the last count in ``eval_at``.
    """
    args = TrainingArguments(**arguments)
    prepared = TrainingData.read(data, args, heuristics, dev=dev, test=test)
    if out is not None:
        claim_directory(Path(out), overwrite=overwrite)
    comparison = compare_on(
        prepared, None, methods=methods, seeds=seeds, encoder=encoder, **arguments
    )
    if out is not None:
        comparison.save(out, overwrite=overwrite)
    return comparison


def compare_on(
    data: TrainingData,
    problem: Problem | None,
    *,
    methods: Methods | None = None,
    seeds: int = 3,
    encoder: Any = None,
    **arguments: Any,
) -> Comparison:
    """`compare`, on data that is already read and, as ``problem``, perhaps already encoded."""
    args = TrainingArguments(**arguments)
    if not (any(data.corpus.tags or ()) and data.held_out and seeds > 0):
        raise LeaqiError("A comparison needs gold labels, --test or --dev, and at least one seed.")
    split, held_out = next(iter(data.held_out.items()))
    heuristics = problem.heuristics if problem else data.heuristics
    data = replace(data, held_out={split: held_out}, heuristics=heuristics)
    chosen, budget = select_methods(methods, args.get_choices(), data), args.budget
    schedules = {method.choices.get("schedule", args.schedule) for method in chosen.values()}
    if budget is None and schedules != {"stream"}:
        budget = max(args.eval_at, default=DEFAULT_BUDGET)
        logger.info("No budget was given: asking at most %s questions.", f"{budget:,}")
    limit = len(data.corpus) if budget is None else budget
    counts = {count for count in args.eval_at or _DEFAULT_EVAL_AT if count <= limit}
    budgets = sorted(counts if budget is None else counts | {budget})
    if problem is None:
        trainer = Trainer(encoder, replace(args, strategy="dagger"), train_dataset=data)
        with trainer.open():
            problem = trainer.session.get_problem()
    trials = []
    for name, method in chosen.items():
        choices: Any = method.choices
        limits = {"budget": None, "eval_at": ()} if method.every_label else {}
        first = replace(args, **{"budget": budget, "eval_at": budgets} | limits | choices)
        for seed in range(first.seed or 0, (first.seed or 0) + seeds):
            trials.append(_run_trial(name, method, replace(first, seed=seed), data, problem))
    corpus, encoder_name = data.corpus, trials[0].settings["encoder"]
    corpora = [(part.words, part.tags) for part in (corpus, held_out)]
    content = [corpora, problem.heuristic_ids.tolist(), encoder_name]
    return Comparison(
        about=f"Trained on {corpus.reading.source} ({len(corpus):,} words) with the encoder "
        f"{encoder_name}. Scored on the {split} data, {held_out.reading.source} "
        f"({len(held_out):,} words). A query is a {args.answers or 'word'} answer.",
        fingerprint=sha256(json.dumps(content).encode()).hexdigest(),
        metric=data.tagset.metric,
        budgets=budgets,
        trials=trials,
    )


def select_methods(
    methods: Methods | None, shared: Choices, data: TrainingData
) -> dict[str, Method]:
    """Return the methods by name, or raise if one cannot run on ``data`` as its name says."""
    if "strategy" in shared:
        raise LeaqiError("Each method has its own strategy. Name the strategies as methods.")
    if methods is None:
        unguided = "leaqi,active,dagger" if data.tagset.spans else "active,dagger"
        guided = "leaqi,active+heuristic,active,dagger,heuristic"
        methods = guided if data.has_heuristic else unguided
    if not isinstance(methods, Mapping):
        given = methods.split(",") if isinstance(methods, str) else methods
        names = [name.strip().lower() for name in given]
        if unknown := [name for name in names if name not in METHODS]:
            raise LeaqiError(
                f"There is no method {unknown[0]!r}. Choose from {', '.join(METHODS)}."
            )
        methods = {name: METHODS[name] for name in names}
    if not methods:
        raise LeaqiError("Name at least one method to run.")
    for name, method in methods.items():
        settings = Settings(**shared | method.choices)
        can_use_names = settings.query_strategy.asks_expert and settings.feature != "all"
        is_guided = data.has_heuristic or method.random_heuristic
        if uses_heuristic(settings) and not (is_guided or (data.tagset.spans and can_use_names)):
            raise LeaqiError(f"The method {name} needs a heuristic, such as --gazetteer FILE.")
    return dict(methods)


def _run_trial(
    name: str, method: Method, args: TrainingArguments, data: TrainingData, problem: Problem
) -> Trial:
    if method.random_heuristic:
        data = replace(data, heuristics=(RandomHeuristic(args.seed or 0),))
        problem = Problem(problem.features, problem.tagset, data.heuristics, problem.descriptions)
    trainer = Trainer(problem.features.encoder, args, train_dataset=replace(data, problem=problem))
    with trainer.open():
        metrics, session = trainer.train().metrics, trainer.session
        trusted = session.update_learner().labels.find_positions(Origin.HEURISTIC)
        is_wrong = session.get_problem().heuristic_ids != data.tagset.ids(session.gold.tags or ())
    result = f"{100 * (metrics.score or 0):.1f} from {metrics.expert_queries:,} queries"
    logger.info("%s, seed %s: %s", name, args.seed, result)
    return Trial(
        method=name,
        seed=args.seed or 0,
        settings=metrics.settings | {"random_heuristic": method.random_heuristic},
        curve=metrics.curve,
        labels=next(iter(metrics.scores.values())).labels,
        audit=metrics.audit,
        wrong_labels={ALL_TAGS: int(is_wrong[trusted].sum())},
    )

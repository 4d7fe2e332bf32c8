"""One method's run with one seed, means over seeds, and tables of those."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from statistics import fmean, stdev
from typing import Any, NamedTuple, Self

from leaqi_torch.active_learning.audit import Audit, Estimate
from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.corpus.tables import escape_cell
from leaqi_torch.evaluation.scores import Counts
from leaqi_torch.metrics import Point

BASELINES = ("active+heuristic", "active")
_COSTS = ("expert_queries", "sentences_shown", "words_seen", "heuristic_labels")


@dataclass(frozen=True, kw_only=True)
class Trial:
    method: str
    seed: int
    settings: dict[str, Any]
    curve: list[Point]
    """It ends with the finished run, which the fields below describe."""
    labels: dict[str, Counts]
    audit: list[Audit]
    wrong_labels: dict[str, int]
    """For each row of the audit, how many trusted labels differ from the gold ones."""

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        audit = [
            Audit(**r | {"estimate": r["estimate"] and Estimate(**r["estimate"])})
            for r in saved["audit"]
        ]
        labels = {label: Counts(*counts) for label, counts in saved["labels"].items()}
        curve = [Point(**point) for point in saved["curve"]]
        return replace(cls(**saved), curve=curve, labels=labels, audit=audit)

    def get_settings(self) -> Settings:
        return Settings(**{f.name: self.settings.get(f.name, f.default) for f in fields(Settings)})

    def get_point(self, budget: int) -> Point | None:
        """Return where a run with this budget would have ended, if that is known."""
        end = self.curve[-1]
        if end.expert_queries < budget and end.expert_queries != self.settings["budget"]:
            return end  # it had no more to ask
        return next((point for point in self.curve if point.expert_queries == budget), None)


TrialsByMethod = Mapping[str, Sequence[Trial]]


class Mean(NamedTuple):
    """A `Point`, averaged over seeds."""

    score: float
    spread: float | None
    """The score's standard deviation; one seed has none."""
    expert_queries: float
    sentences_shown: float
    words_seen: float

    @classmethod
    def from_points(cls, points: Sequence[Point]) -> Self:
        scores = [point.score or 0.0 for point in points]
        costs = (fmean(getattr(point, name) for point in points) for name in _COSTS[:3])
        return cls(fmean(scores), stdev(scores) if len(scores) > 1 else None, *costs)

    def __str__(self) -> str:
        return f"{100 * self.score:.1f}" + (
            "" if self.spread is None else f" ±{100 * self.spread:.1f}"
        )


def uses_heuristic(settings: Settings) -> bool:
    return settings.query_strategy.takes_heuristic_labels or settings.feature != "none"


def compute_mean(trials: Sequence[Trial], budget: int) -> Mean | None:
    points = [point for trial in trials if (point := trial.get_point(budget))]
    return Mean.from_points(points) if len(points) == len(trials) else None


def compute_curve(trials: Sequence[Trial]) -> list[Mean]:
    """Return the means at the counts at which every seed was scored, and at the seeds' ends."""
    counts = set.intersection(*({p.expert_queries for p in trial.curve[:-1]} for trial in trials))
    means = filter(None, (compute_mean(trials, count) for count in sorted(counts)))
    return [*means, Mean.from_points([trial.curve[-1] for trial in trials])]


def interpolate_queries(curve: Sequence[Mean], score: float) -> tuple[float, str]:
    """Return where ``curve`` first reaches ``score``, on a log scale, with ≤ or > for a bound."""
    if curve[0].score >= score:
        return curve[0].expert_queries, "≤" if curve[0].expert_queries else ""
    for before, after in pairwise(curve):
        if after.score >= score:
            share = (score - before.score) / (after.score - before.score)
            count = before.expert_queries ** (1 - share) * after.expert_queries**share
            return (count, "") if before.expert_queries else (after.expert_queries, "≤")
    return curve[-1].expert_queries, ">"


def compute_label_scores(methods: TrialsByMethod) -> dict[str, list[float]]:
    """Return each gold label's F1 in percent under each method, the most frequent label first."""
    labels = next(iter(methods.values()))[0].labels
    ranked = sorted((name for name in labels if labels[name].gold), key=lambda n: -labels[n].gold)
    return {
        n: [100 * fmean(t.labels[n].f1 for t in own) for own in methods.values()] for n in ranked
    }


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""

    def __str__(self) -> str:
        rows = [self.header, *self.rows]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
        return "\n".join([self.title, *lines])


def build_score_table(methods: TrialsByMethod, budgets: Sequence[int], metric: str) -> Table:
    """The end of the runs has columns of its own, unless all end at a budget."""
    header, rows = ["method", "seeds", *(f"{n:,}" for n in budgets), "at the end", "queries"], []
    ends = [compute_curve(trials)[-1] for trials in methods.values()]
    for (name, trials), end in zip(methods.items(), ends, strict=True):
        scores = (str(compute_mean(trials, budget) or "-") for budget in budgets)
        rows.append([name, str(len(trials)), *scores, str(end), f"{end.expert_queries:,.0f}"])
    stop = -2 if budgets and all(end.expert_queries in (0, *budgets) for end in ends) else None
    title = f"{metric} by expert queries (mean ± standard deviation)"
    return Table(title, header[:stop], [row[:stop] for row in rows])


def build_saving_table(methods: TrialsByMethod, budgets: Sequence[int]) -> Table:
    means = {n: compute_mean(methods["leaqi"], n) for n in budgets if "leaqi" in methods}
    targets = {budget: mean for budget, mean in means.items() if mean and mean.expert_queries}

    def format_saving(name: str, target: Mean) -> str:
        count, bound = interpolate_queries(compute_curve(methods[name]), target.score)
        return f"{bound}{count:,.0f} ({bound}{count / target.expert_queries:.1f}x)"

    return Table(
        "Queries needed for the score that leaqi has at each budget",
        ["method", *(f"{budget:,}" for budget in targets)],
        [
            [n, *(format_saving(n, t) for t in targets.values())]
            for n in BASELINES
            if n in methods and targets
        ],
        "In brackets is the ratio to leaqi's queries. Against active+heuristic, that is what the "
        "method saves; against active, it includes what the heuristic saves any method. > means "
        "that the score was never reached, and ≤ that it already was when first measured.",
    )


def build_audit_table(trials: Iterable[Trial]) -> Table:
    """It lists the runs that asked, and that have an estimate or a wrong label."""
    return Table(
        "The audit of trusted labels, with 95% intervals",
        ["method", "seed", "tag", "trusted", "tastes", "estimated wrong", "really wrong"],
        [
            [
                t.method,
                str(t.seed),
                a.tag,
                f"{a.trusted:,}",
                f"{a.tastes:,}",
                str(a.estimate or "unknown"),
                f"{t.wrong_labels.get(a.tag, 0):,}",
            ]
            for t in trials
            for a in t.audit
            if t.curve[-1].expert_queries and (a.estimate or t.wrong_labels.get(a.tag))
        ],
        "The estimate comes from tastes: random questions about words that would have been "
        "trusted. With too few it is unknown. The last column comes from the gold labels.",
    )


def format_csv(trials: Iterable[Trial], metric: str) -> str:
    """Return a row for each point of each curve, and one for each label at a run's end."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["method", "seed", *_COSTS, "label", "metric", "score"])
    for trial in trials:
        rows = [(point, "", metric, point.score) for point in trial.curve]
        rows += [(trial.curve[-1], escape_cell(n), "f1", c.f1) for n, c in trial.labels.items()]
        for point, *cells in rows:
            costs = (getattr(point, name) for name in _COSTS)
            writer.writerow([escape_cell(trial.method), trial.seed, *costs, *cells])
    return text.getvalue()

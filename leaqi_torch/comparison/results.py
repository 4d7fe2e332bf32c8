"""The results of a comparison: plain data to print, save, load and merge."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from textwrap import fill
from typing import Any, Self

from matplotlib.figure import Figure

from leaqi_torch.active_learning.settings import Settings
from leaqi_torch.comparison import report
from leaqi_torch.comparison import trials as tables
from leaqi_torch.comparison.trials import Mean, Table, Trial, TrialsByMethod, uses_heuristic
from leaqi_torch.corpus.files import read_text
from leaqi_torch.corpus.outputs import make_directory, write_pieces
from leaqi_torch.errors import LeaqiError

VERSION = 1
RESULTS, CSV, REPORT = "comparison.json", "comparison.csv", "report.html"
_STRATEGY_DESCRIPTIONS = {
    "leaqi": "Asks about uncertain words, unless it expects the heuristic to be right.",
    "active": "Asks about uncertain words.",
    "dagger": "Asks about every word of random sentences.",
    "heuristic": "Asks nothing, and learns from the heuristic's tags.",
    "sentence": "Asks about every word of the least certain sentences.",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison:
    """Print it for the result and the tables. A notebook shows the whole report."""

    about: str
    fingerprint: str
    """Of the data, the heuristic's tags and the encoder's name."""
    metric: str
    budgets: list[int]
    trials: list[Trial]

    @property
    def methods(self) -> TrialsByMethod:
        names = dict.fromkeys(trial.method for trial in self.trials)
        return {name: [trial for trial in self.trials if trial.method == name] for name in names}

    def at(self, method: str, budget: int) -> Mean | None:
        """Return the mean over seeds, or ``None`` if the method was not scored at that budget."""
        if method not in self.methods:
            raise LeaqiError(f"{method!r} is not among {', '.join(self.methods)}.")
        return tables.compute_mean(self.methods[method], budget)

    def headline(self) -> str:
        """Compare ``leaqi``, or else the best method, with its baselines, or else the runner-up."""
        when, means = "At the end of the runs", dict[str, Mean]()
        for budget in self.budgets:  # the largest at which most methods were scored
            scored = {name: mean for name in self.methods if (mean := self.at(name, budget))}
            if scored and len(scored) >= len(means):
                when, means = f"With a budget of {budget:,} queries", scored
        means = means or {name: tables.compute_curve(own)[-1] for name, own in self.methods.items()}
        subject, *rest = sorted(means, key=lambda name: (name != "leaqi", -means[name].score))
        others = [name for name in tables.BASELINES if name in rest] or rest[:1]
        helped = {name for name in means if uses_heuristic(self.methods[name][0].get_settings())}
        own, gaps = means[subject], []
        for name in others:
            gap = round(100 * own.score, 1) - round(100 * means[name].score, 1)  # as in the table
            direction = "ahead of" if gap > 0 else "behind"
            relation = f"{abs(gap):.1f} {direction}" if gap else "level with"
            spread = (own.spread or 0) + (means[name].spread or 0)
            overlaps = 0 < abs(own.score - means[name].score) <= spread
            remark = ", which has no heuristic" * (subject in helped and name not in helped)
            gaps.append(f"{relation} {name}{remark}{' (within the spread over seeds)' * overlaps}")
        text = f"{when}, {subject} has {100 * own.score:.1f} {self.metric.replace('f1', 'F1')}"
        text += f": {', and '.join(gaps)}." if gaps else "."
        if others and subject in helped and helped.isdisjoint(others):
            text += f" That includes what the heuristic gives any method: to see what {subject} "
            text += "itself adds, run active+heuristic too."
        if others and any(means[name].spread is None for name in (subject, *others)):
            text += " One seed cannot tell a difference from chance."
        return text

    def audit(self) -> Table:
        return tables.build_audit_table(self.trials)

    def figures(self) -> dict[str, Figure]:
        """Return them by title. The report leaves out those with nothing to show."""
        drawn = report.draw_figures(self.methods, self.metric.capitalize())
        return {title: figure for title, (figure, _) in drawn.items()}

    def merge(self, *others: Self) -> Self:
        """Join comparisons that ran other methods or other seeds on the same problem."""
        if any(other.fingerprint != self.fingerprint for other in others):
            raise LeaqiError("These comparisons differ in their data, heuristic or encoder.")
        trials = [trial for part in (self, *others) for trial in part.trials]
        budgets = sorted({budget for part in (self, *others) for budget in part.budgets})
        merged = replace(self, budgets=budgets, trials=trials)
        for name, own in merged.methods.items():
            if len({trial.seed for trial in own}) < len(own):
                raise LeaqiError(f"{name} was run twice with the same seed.")
            if any(t.settings | {"seed": 0} != own[0].settings | {"seed": 0} for t in own):
                raise LeaqiError(f"{name} was run with different settings. Give each its own name.")
        return merged

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the results as JSON and CSV, and the report."""
        claim_directory(path := Path(folder), overwrite=overwrite)
        write_pieces([json.dumps({"version": VERSION, **asdict(self)}), "\n"], path / RESULTS)
        write_pieces([tables.format_csv(self.trials, self.metric)], path / CSV)
        write_pieces([report.PAGE.format(self._repr_html_())], path / REPORT)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read the directory that `save` wrote, or its JSON file."""
        text = read_text(path := Path(path, RESULTS) if Path(path).is_dir() else Path(path))
        try:
            saved = json.loads(text)
            if (version := saved.pop("version")) != VERSION:
                raise LeaqiError(f"{path} has format {version}, but this version reads {VERSION}.")
            return cls(**saved | {"trials": [Trial.from_json(trial) for trial in saved["trials"]]})
        except (AttributeError, KeyError, TypeError, ValueError):
            raise LeaqiError(f"{path} is not a saved comparison, or is damaged.") from None

    def __repr__(self) -> str:
        summary = (str(table) for table in self._build_summary() if table.rows)
        return "\n\n".join([fill(self.headline(), 100), *summary])

    def _repr_html_(self) -> str:
        methods, metric = self.methods, self.metric.capitalize()
        figures = [(k, *drawn) for k, drawn in report.draw_figures(methods, metric).items()]
        scores = tables.compute_label_scores(methods)
        rows = [[label, *(f"{f1:.1f}" for f1 in scores[label])] for label in scores]
        labels = Table("F1 by label at the end of the runs", ["label", *methods], rows)
        descriptions = {name: _describe_method(trials[0]) for name, trials in methods.items()}
        parts: list[Any] = [*self._build_summary(), *figures, labels, self.audit()]
        return report.render_report(self.headline(), self.about, descriptions, parts)

    def _build_summary(self) -> list[Table]:
        scores = tables.build_score_table(self.methods, self.budgets, self.metric.capitalize())
        return [scores, tables.build_saving_table(self.methods, self.budgets)]


def claim_directory(path: Path, *, overwrite: bool) -> None:
    """Create the directory, and raise if saving would replace a file without ``overwrite``."""
    make_directory(path)
    for name in (RESULTS, CSV, REPORT):
        if (path / name).exists() and not overwrite:
            raise LeaqiError(f"{path} already holds a {name}. Use --overwrite or another --out.")


def _describe_method(trial: Trial) -> str:
    """Users choose their own names, so this goes by the settings."""
    settings = trial.get_settings()
    defaults = Settings(strategy=settings.strategy, seed=settings.seed)
    changed = vars(settings).items() - vars(defaults).items()
    sentences = {
        _STRATEGY_DESCRIPTIONS[settings.strategy]: True,
        "The tagger has the heuristic as a feature.": settings.feature != "none",
        "It has no heuristic.": not uses_heuristic(settings),
        "Random tags replace the heuristic.": trial.settings.get("random_heuristic"),
        "It has no budget.": trial.settings["budget"] is None and settings.strategy != "heuristic",
        f"Settings: {', '.join(f'{name} {value}' for name, value in sorted(changed))}.": changed,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)

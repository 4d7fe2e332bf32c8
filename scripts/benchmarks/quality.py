"""F1 by the number of answers, with the default settings."""

import time

import numpy as np
from check_rules import PII_RULES

from leaqi_torch import BindingRules, ReadOptions, evaluate, read_corpus, train

USER_TASKS = ("restaurants", "software", "pii", "recipes", "skills", "genia")
NOISE_COLUMNS = ("language model", "crowd", "weak rules", "distant supervision", "annotators")
BUDGETS = (0, 25, 100, 250, 1000)


def find_file(options, task, stem):
    return next((options.data / task).glob(f"{stem}.*"))


def train_task(options, task, stem="train", **arguments):
    """With ``labels.tsv`` if the task has one, scored on the chosen split."""
    labels = options.data / task / "labels.tsv"
    defaults = {"encoder": options.encoder, "device": options.device}
    defaults |= {
        "labels": labels if labels.exists() else None,
        "test": find_file(options, task, options.split),
    }
    return train(find_file(options, task, stem), **defaults | arguments)


def measure_curve(options, task, budgets=BUDGETS, name=None, **arguments):
    """Print and return [seed, budget] scores. A run with no more to ask keeps its last score."""
    start, rows, arguments = time.process_time(), [], {"answers": "span"} | arguments
    for seed in range(options.seeds):
        run = train_task(options, task, budget=budgets[-1], eval_at=budgets, seed=seed, **arguments)
        scores = {point.expert_queries: point.score for point in run.metrics.curve}
        rows.append([100 * scores.get(budget, run.metrics.score) for budget in budgets])
    end, seconds = run.metrics.curve[-1], (time.process_time() - start) / options.seeds
    note = f"{end.words_read:,} words read, {end.spans_marked:,} spans; {seconds:.0f} CPU s a run"
    print_row(name or task, np.array(rows), note)
    return np.array(rows)


def print_row(name, rows, note=""):
    cells = "  ".join(
        f"{mean:5.1f} ±{deviation:.1f}"
        for mean, deviation in zip(rows.mean(0), rows.std(0), strict=True)
    )
    print(f"{name:38} {cells}  {note}", flush=True)


def measure_mean(options, tasks, budgets=BUDGETS, **arguments):
    curves = [measure_curve(options, task, budgets, **arguments) for task in options.only or tasks]
    print_row(f"mean at {budgets}", np.mean(curves, 0))


def run_tasks(options):
    """Six user tasks, with span answers."""
    measure_mean(options, USER_TASKS)


def run_sentences(options):
    """Six user tasks, with sentence answers."""
    measure_mean(options, USER_TASKS, (25, 100, 250), answers="sentence")


def run_crossner(options):
    """Three CrossNER domains, with span answers."""
    measure_mean(options, [f"crossner-{domain}" for domain in ("ai", "music", "science")])


def run_other_tasks(options):
    """Fashion brands, the same when they are rare, and CoNLL-03 from its bare label names."""
    no_heuristic = ReadOptions(columns=("word", "_", "label"))
    rows = {
        "fashion": ("fashion", {}),
        "rare": ("fashion", {"stem": "rare"}),
        "conll2003": ("conll2003", {"read": no_heuristic}),
    }
    for name in options.only or rows:
        measure_curve(options, rows[name][0], name=name, **rows[name][1])


def run_multilingual(options):
    """Spanish names with span answers, and Greek parts of speech with word answers."""
    measure_curve(options, "spanish")
    measure_curve(
        options, "ud-greek", answers="word", read=ReadOptions(columns=("word", "_", "label"))
    )


def run_heuristics(options):
    """NoiseBench, with each noisy column as the heuristic."""
    budgets = (0, 25, 100, 200, 1000)

    def measure(column, method, budgets=budgets, **arguments):
        roles = ["heuristic" if name == column else "_" for name in NOISE_COLUMNS]
        read = ReadOptions(columns=("word", *roles, "label"))
        return measure_curve(
            options, "noisebench", budgets, f"{column}: {method}", read=read, **arguments
        )

    print("at", budgets)
    measure("none", "leaqi")
    leaqi, active = [], []
    for column in options.only or NOISE_COLUMNS:
        measure(column, "heuristic", (0,), strategy="heuristic")
        leaqi.append(measure(column, "leaqi"))
        active.append(
            measure(
                column,
                "active+heuristic",
                budgets[:-1],
                strategy="active",
                heuristic_feature="portable",
            )
        )
    print_row("mean: leaqi", np.mean(leaqi, 0))
    print_row("mean: active+heuristic", np.mean(active, 0))


def run_privacy(options):
    """pii: the gain from the ready-made rules, and what redaction leaves after 250 span answers."""
    rules = [BindingRules(PII_RULES)]
    measure_curve(options, "pii", (100,), "100 answers")
    measure_curve(options, "pii", (100,), "100 answers, with rules", heuristics=rules)
    gold = read_corpus(find_file(options, "pii", options.split))
    labelled_count = sum(map(bool, gold.gold_spans))
    for seed in range(options.seeds):
        run = train_task(options, "pii", budget=250, answers="span", heuristics=rules, seed=seed)
        coverage = evaluate(run.tagger, gold, redact=True).coverage
        leak_count = round((1 - coverage.texts_covered) * labelled_count)
        print(f"{coverage}; {leak_count} of {labelled_count} texts leak", flush=True)

"""Run the LeaQI paper's three tasks on the stream schedule: reproduce_paper.py DATA --out DIR.

DATA is the directory that fetch_corpora.py fills. Each task gets a report in a directory of DIR.
"""

import argparse
import logging
import sys
from dataclasses import replace
from pathlib import Path

from corpora import BENCHMARKS

from leaqi_torch import LeaqiError, compare_on
from leaqi_torch.active_learning.settings import Choices
from leaqi_torch.comparison.results import claim_directory

TASKS = ["conll2003", "semeval2017", "ud-greek"]
METHODS = ["leaqi", "active", "active+feat", "dagger", "dagger+feat"]
ABLATIONS = ["leaqi+feat", "leaqi-no-tasting", "leaqi-skewed-tasting", "leaqi-random-heuristic"]
EVAL_AT = [250, 1000, 4000, 16_000, 64_000]
# As in the paper, the policy sees the heuristic only in the +feat methods.
CHOICES: Choices = {"schedule": "stream", "b": 0.5, "heuristic_feature": "none"}


def reproduce(arguments: argparse.Namespace) -> None:
    for task in arguments.tasks:
        if not (path := BENCHMARKS[task].path(arguments.data, "train")).is_file():
            raise LeaqiError(f"There is no {path}. Run scripts/fetch_corpora.py {arguments.data}.")
        claim_directory(arguments.out / task, overwrite=arguments.overwrite)
    for task in arguments.tasks:
        benchmark = replace(BENCHMARKS[task], encoder=arguments.encoder or BENCHMARKS[task].encoder)
        inputs, problem = benchmark.load(arguments.data)
        comparison = compare_on(
            inputs,
            problem,
            methods=arguments.methods,
            seeds=arguments.seeds,
            eval_at=EVAL_AT,
            **CHOICES,
        )
        comparison.save(arguments.out / task, overwrite=arguments.overwrite)
        print(f"{task}\n{comparison}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", default=",".join(METHODS + ABLATIONS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--encoder", help="in place of each task's own")
    parser.add_argument("--overwrite", action="store_true")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("leaqi_torch").setLevel(logging.INFO)
    try:
        reproduce(parser.parse_args())
    except LeaqiError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()

"""Run benchmarks by name: benchmark.py PART... [--data DIRECTORY]

docs/benchmarks.md says what the data directory holds, and has the current figures.
"""

import argparse
from importlib import import_module
from pathlib import Path

PARTS = {
    "quality": "tasks sentences crossner other-tasks multilingual heuristics privacy",
    "finetuning": "finetuning-ncbi finetuning-tasks finetuning-budget",
    "speed": "cpu overhead startup export-quality export-speed",
    "reading": "reading",
    "page": "page review",
    "gpu": "gpu",
}
MODULES = {part: module for module, parts in PARTS.items() for part in parts.split()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="+", choices=MODULES, metavar="PART", help=", ".join(MODULES)
    )
    parser.add_argument("--data", type=Path, help="the directory of corpora")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="just these tasks of a part")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--encoder", help="in place of the part's own")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    for part in options.parts:
        function = getattr(
            import_module(f"benchmarks.{MODULES[part]}"), f"run_{part.replace('-', '_')}"
        )
        print(f"\n== {part}: {function.__doc__}", flush=True)
        function(options)


if __name__ == "__main__":
    main()

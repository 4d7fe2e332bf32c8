"""Check that `BatchTagger` on a local Ray cluster gives the output of `leaqi predict`.

    pip install "ray[data]"
    python scripts/check_ray.py RUN texts.txt

The cluster listens on the loopback interface only, without a dashboard or usage statistics.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import numpy as np

from leaqi_torch.serving.tables import BatchTagger

WORKER_COUNT = 2


class CountingTagger(BatchTagger):
    """Creates a file in ``log_directory`` each time that the tagger is loaded."""

    def __init__(self, run, log_directory):
        super().__init__(run)
        Path(log_directory, uuid4().hex).touch()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=os.path.abspath)
    parser.add_argument("source")
    arguments = parser.parse_args()
    command = [sys.executable, "-m", "leaqi_torch", "predict", arguments.run, arguments.source]
    expected = [json.loads(line) for line in subprocess.check_output(command).splitlines()]
    expected = [{key: row[key] for key in ("text", "words", "tags", "spans")} for row in expected]

    with TemporaryDirectory() as home:
        isolate_ray(home)
        check_batch_formats(arguments.run, expected)


def isolate_ray(home):
    """Without this file, Ray queries cloud metadata addresses even if statistics are off."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ |= {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # selects loopback on Linux too


def pop_scores(rows):
    """Scores are compared separately, because their rounding depends on the batch."""
    return [span.pop("score") for row in rows for span in row["spans"]]


def check_batch_formats(run, expected):
    import ray

    expected_scores = pop_scores(expected)
    ray.init("local", num_cpus=WORKER_COUNT + 1, include_dashboard=False, object_store_memory=10**8)
    dataset = ray.data.from_items(
        [{"id": i, "text": row["text"]} for i, row in enumerate(expected)]
    )
    for batch_format in "numpy", "pandas", "pyarrow":
        with TemporaryDirectory() as log_directory:
            tagged = dataset.map_batches(
                CountingTagger,
                fn_constructor_args=[run, log_directory],
                compute=ray.data.ActorPoolStrategy(size=WORKER_COUNT),
                batch_size=16,
                batch_format=batch_format,
                num_cpus=1,
            )
            batches = tagged.iter_batches(batch_format="pyarrow")
            rows = sorted(
                (row for b in batches for row in b.to_pylist()), key=lambda r: r.pop("id")
            )
            load_count = len(list(Path(log_directory).iterdir()))
        scores = pop_scores(rows)
        if rows != expected or load_count != WORKER_COUNT:
            differing = [(a, b) for a, b in zip(rows, expected, strict=True) if a != b]
            raise SystemExit(f"{batch_format}: {load_count} loads; differences: {differing[:1]}")
        np.testing.assert_allclose(scores, expected_scores, atol=1e-4)
        print(f"ok  {batch_format}: {len(rows)} rows, {len(scores)} spans, {load_count} loads")
    ray.shutdown()


if __name__ == "__main__":
    main()

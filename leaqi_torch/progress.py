"""Progress bars, on standard error and only where that is a terminal."""

import warnings

from tqdm import TqdmWarning

with warnings.catch_warnings(action="ignore", category=TqdmWarning):  # a notebook without widgets
    from tqdm.auto import tqdm


def progress_bar(title: str, total: int | None, unit: str) -> tqdm:
    return tqdm(desc=title, total=total, unit=f" {unit}", disable=None, leave=False, delay=0.5)

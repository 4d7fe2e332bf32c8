"""``python -m leaqi_torch``."""

from leaqi_torch.cli import main

main(prog_name="leaqi")

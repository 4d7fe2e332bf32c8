"""Learn from a budget of answers, fine-tune, and score. A launcher can run this file as it is:

    accelerate launch scripts/train.py --train train.tsv --dev dev.tsv --out run --finetune

`leaqi train` is the same with more options, and takes over if any of those is given.
"""

import argparse
import sys

from leaqi_torch import LeaqiError, Trainer, TrainerCallback, TrainingArguments, distributed


class LossPrinter(TrainerCallback):
    def on_epoch_end(self, trainer: Trainer, loss: float) -> None:
        print(f"epoch {trainer.state.epoch}: loss {loss:.4f}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--train", "--dev", "--out", "--encoder"):
        parser.add_argument(name)
    parser.add_argument("--budget", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--finetune", action="store_true", default=None)
    options, others = parser.parse_known_args()
    if others or not (options.train and options.out):
        from leaqi_torch.cli import main as run_command

        run_command(["train", *sys.argv[1:]], prog_name="leaqi")

    args = TrainingArguments(
        output_directory=options.out,
        budget=options.budget,
        finetune=options.finetune,
        learning_rate=options.learning_rate,
    )
    trainer = Trainer(
        model=options.encoder,
        args=args,
        train_dataset=options.train,
        eval_dataset=options.dev,
        callbacks=[LossPrinter()],
    )
    with distributed():
        print(trainer.train())


if __name__ == "__main__":
    try:
        main()
    except LeaqiError as error:
        sys.exit(f"Error: {error}")

"""Run the language-model heuristic and expert against a real server that enforces JSON schemas.

    llama-server -m SmolLM2-135M-Instruct.gguf --port 8080
    python scripts/check_language_model.py http://localhost:8080/v1 small

It checks the protocol, on the example corpus, and prints what each kind of request costs. It does
not judge the model's labels.
"""

import argparse
from tempfile import TemporaryDirectory

from leaqi_torch import Encoder, example_folder, read_corpus, train
from leaqi_torch.experts import LanguageModelExpert
from leaqi_torch.experts.chat import ChatModel
from leaqi_torch.heuristics import LanguageModelHeuristic


def report_usage(title: str, model: ChatModel) -> None:
    usage = model.usage
    print(f"{title:14} {usage}", flush=True)
    if usage.unusable["malformed"] or usage.unusable.total() == usage.replies:
        raise SystemExit("The server does not hold its model to the schema, or none was usable.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=16, help="Of each kind.")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    arguments = parser.parse_args()
    corpus = read_corpus(example_folder() / "train.tsv").select(range(200))
    common = {"data": corpus, "encoder": Encoder(arguments.encoder)}
    client = {"base_url": arguments.url, "model": arguments.model, "options": {"max_tokens": 150}}

    heuristic = LanguageModelHeuristic(**client, budget=arguments.requests)
    with TemporaryDirectory() as out:
        for _ in range(2):
            train(**common, heuristics=[heuristic], budget=10, out=out, resume=True)
    report_usage("heuristic", heuristic)
    if heuristic.usage.replies != arguments.requests:
        raise SystemExit("The resumed run sent requests again.")

    labels = sorted({tag[2:] for tag in corpus.tags if tag != "O"})
    common |= {"data": corpus.unlabelled(), "labels": labels, "budget": arguments.requests}
    for answers in "word", "span":
        expert = LanguageModelExpert(**client)
        train(**common, expert=expert, answers=answers)
        report_usage(f"{answers} answers", expert)


if __name__ == "__main__":
    main()

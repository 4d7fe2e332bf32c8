"""Precision and recall of the built-in binding rules, by exact character offsets.

python scripts/check_rules.py corpora/pii/train.jsonl corpora/pii/dev.jsonl
"""

import json
import sys
from pathlib import Path

from leaqi_torch.heuristics import BindingRules

PII_RULES = [
    ("builtin:email", "EMAIL_ADDRESS"),
    ("builtin:url", "DOMAIN_NAME"),
    ("builtin:ip", "IP_ADDRESS"),
    ("builtin:phone", "PHONE_NUMBER"),
    ("builtin:card", "CREDIT_CARD"),
    ("builtin:iban", "IBAN_CODE"),
]


def main(paths: list[str]) -> None:
    lines = [line for path in paths for line in Path(path).read_bytes().splitlines()]
    records = list(map(json.loads, lines))
    matches = BindingRules(PII_RULES).find_spans(record["text"] for record in records)
    predicted = {(index, *span[:3]) for index, spans in enumerate(matches) for span in spans}
    gold = {
        (index, span["start"], span["end"], span["label"])
        for index, record in enumerate(records)
        for span in record["spans"]
    }
    for pattern, label in PII_RULES:
        correct, found, expected = (
            sum(span[3] == label for span in spans) for spans in (predicted & gold, predicted, gold)
        )
        print(f"{pattern:14} precision {correct}/{found}  recall {correct}/{expected}")


if __name__ == "__main__":
    main(sys.argv[1:])

"""What each process of `test_two_processes_against_one` runs."""

import json
import sys

from leaqi_torch import distributed, read_corpus, train
from leaqi_torch.experts import GoldExpert

data, encoder, out = sys.argv[1:]
asked = []


class CountingExpert(GoldExpert):
    def answer(self, corpus, tagset, positions):
        asked.extend(positions.tolist())
        return super().answer(corpus, tagset, positions)


with distributed("cpu"):
    corpus, options = read_corpus(data), {"test": data, "encoder": encoder, "device": "cpu"}
    frozen = train(
        data, expert=CountingExpert(corpus.tags), budget=30, out=f"{out}/frozen", **options
    )
    tuned = train(data, finetune=True, out=f"{out}/tuned", **options)
    text = " ".join(corpus.texts[:20])
    tags = frozen.tagger(text).tags
    print(json.dumps({"asked": asked, "text": text, "tags": tags, "tuned": tuned.metrics.score}))

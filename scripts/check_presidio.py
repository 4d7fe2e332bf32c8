"""Redaction coverage of Presidio's analyzer, with its default recognizers and spaCy model.

pip install presidio-analyzer && python -m spacy download en_core_web_lg
python scripts/check_presidio.py corpora/pii/test.jsonl
"""

import sys

from leaqi_torch.corpus import Span, Tagged, TagSet, read_corpus
from leaqi_torch.evaluation.scores import score


def measure_presidio(source):
    """The coverage that `leaqi evaluate` reports, for Presidio's spans under any label."""
    import tldextract
    from presidio_analyzer import AnalyzerEngine

    # Its e-mail recognizer would otherwise download the public suffix list.
    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)
    gold, analyzer = read_corpus(source), AnalyzerEngine()
    spans = [
        sorted(
            Span(result.start, result.end, result.entity_type, text[result.start : result.end])
            for result in analyzer.analyze(text, language="en")
        )
        for text in gold.texts
    ]
    labels = {*TagSet.of(gold).labels, *(span.label for record in spans for span in record)}
    return score(
        gold, Tagged(gold.unlabelled(), TagSet(tuple(sorted(labels))), spans=spans)
    ).coverage


if __name__ == "__main__":
    print(measure_presidio(sys.argv[1]))

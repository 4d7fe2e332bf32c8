import json
from dataclasses import replace

import numpy as np
import pytest
from seqeval.metrics import classification_report

from leaqi_torch import Corpus, LeaqiError, TagSet
from leaqi_torch.corpus import Span, Tagged, WordSplitter, corpus_from_texts
from leaqi_torch.evaluation.scores import score


def score_tags(gold, predicted, tagset=None):
    words = [[f"w{i}" for i in range(len(tags))] for tags in gold]
    guess = Corpus.from_sentences(words, predicted)
    return score(Corpus.from_sentences(words, gold), Tagged(guess, tagset or TagSet.of(guess)))


@pytest.mark.parametrize("seed", range(5))
def test_scores_agree_with_seqeval(seed):
    random, tagset = np.random.default_rng(seed), TagSet(("LOC", "PER", "WORK-OF-ART"))

    def sample_tags(length):
        tags = [len(tagset)]
        for _ in range(length):
            tags.append(random.choice(np.flatnonzero(tagset.transitions[tags[-1]])))
        return tagset.names(np.array(tags[1:]))

    lengths = random.integers(1, 9, 60)
    gold, predicted = ([sample_tags(n) for n in lengths] for _ in range(2))
    expected = classification_report(gold, predicted, output_dict=True)
    scores = score_tags(gold, predicted)
    for name, counts in {**scores.labels, "micro avg": scores.overall}.items():
        ours = [counts.precision, counts.recall, counts.f1, counts.gold]
        assert ours == pytest.approx(list(expected[name].values()))


def test_plain_tags_are_scored_by_accuracy():
    scores = score_tags([["VB", "NN"]], [["RB", "NN"]])
    assert (scores.metric, scores.score) == ("accuracy", 0.5)
    assert score_tags([["VB"]], [["RB"]]).score == 0


def test_labels_match_by_name():
    tags = [["B-LOC", "B-PER"]]
    assert score_tags(tags, tags, TagSet(("PER", "LOC"))).score == 1


def test_an_unseen_label_is_missed_and_named():
    scores = score_tags([["B-PER", "B-SHIP"]], [["B-PER", "O"]])
    assert (scores.overall.recall, scores.unseen_labels) == (0.5, ("SHIP",))
    assert "SHIP" in scores.remarks()[0]


def test_unlabelled_words_are_not_judged():
    assert score_tags([["B-PER", None, "O"]], [["B-PER", "B-PER", "O"]]).score == 1
    assert score_tags([["NN", None]], [["NN", "VB"]]).score == 1


def test_data_without_spans_gets_a_statement():
    scores = score_tags([["O"]], [["O"]])
    assert scores.score == 0
    assert "no spans" in str(scores)


def test_mistakes_have_their_sentence_as_context():
    scores = score_tags([["O"], ["O", "B-PER", "I-PER"]], [["B-LOC"], ["O", "B-LOC", "I-LOC"]])
    assert list(map(str, scores.mistakes)) == [
        "sentence 1: gold -, predicted LOC: [w0]",
        "sentence 2: gold PER, predicted LOC: w0 [w1 w2]",
    ]


def test_spans_that_overlap_are_one_mistake_and_those_that_touch_are_two():
    gold = [["B-PER", "I-PER", "B-LOC", "O"], ["B-PER", "B-LOC"], ["B-PER", "I-PER", "I-PER"]]
    found = [["B-PER", "O", "O", "B-LOC"], ["B-PER", "I-PER"], ["B-PER", "O", "B-PER"]]
    assert str(score_tags(gold, found).mistakes).splitlines() == [
        "Missing (1)",
        "  sentence 1: gold LOC, predicted -: w0 w1 [w2] w3",
        "",
        "Spurious (1)",
        "  sentence 1: gold -, predicted LOC: w0 w1 w2 [w3]",
        "",
        "Wrong ends (2)",
        '  sentence 1: gold PER "w0 w1", predicted PER "w0": [w0 w1] w2 w3',
        '  sentence 3: gold PER "w0 w1 w2", predicted PER "w0" PER "w2": [w0 w1 w2]',
        "",
        "Wrong label and ends (1)",
        '  sentence 2: gold PER "w0" LOC "w1", predicted PER "w0 w1": [w0 w1]',
    ]


def test_a_mistake_has_its_record_and_characters():
    (mistake,) = score_tags([["O"], ["O", "B-PER", "I-PER"]], [["O"], ["O", "O", "B-PER"]]).mistakes
    assert json.loads(json.dumps(mistake.to_json())) == {
        "record": 1,
        "start": 3,
        "end": 8,
        "text": "w1 w2",
        "kind": "wrong ends",
        "sentence": 2,
        "context": "w0 [w1 w2]",
        "gold": "PER",
        "predicted": "PER",
        "spans": {
            "gold": [{"start": 3, "end": 8, "label": "PER"}],
            "predicted": [{"start": 6, "end": 8, "label": "PER"}],
        },
    }


def test_control_characters_are_escaped():
    gold, guess = (Corpus.from_sentences([["\x1b[2J"]], [[tag]]) for tag in ("B-PER", "O"))
    (mistake,) = score(gold, Tagged(guess, TagSet.of(gold))).mistakes
    assert str(mistake).endswith(r"[\x1b[2J]")


def test_the_wrong_kind_of_tags_is_refused():
    with pytest.raises(LeaqiError, match="plain tags, but the tagger gives spans"):
        score_tags([["NN"]], [["B-PER"]])


def label_texts(texts, spans_per_text):
    corpus = corpus_from_texts(texts)
    pairs = zip(texts, spans_per_text, strict=True)
    spans = [[Span(a, b, name, text[a:b]) for a, b, name in own] for text, own in pairs]
    return corpus.with_gold(["O"] * len(corpus), spans)


def test_overlapping_and_sub_word_spans_count_whatever_the_words_are():
    gold = label_texts(["add 350g rye"], [[(4, 7, "N"), (7, 8, "U"), (4, 12, "FOOD")]])
    tagset = TagSet(("N", "U"))
    finer = corpus_from_texts(gold.texts, WordSplitter(cut_rules=("digit-letter",)))
    scores = score(gold, Tagged(replace(finer, tags=["O", "B-N", "B-U", "O"]), tagset))
    assert (scores.overall, scores.macro_f1) == ((2, 2, 3), pytest.approx(2 / 3))
    scores = score(gold, Tagged(replace(gold, tags=["O", "B-N", "O"]), tagset))
    assert scores.overall == (0, 1, 3)
    assert [mistake.context for mistake in scores.mistakes] == ["add [350g rye]"]
    with pytest.raises(LeaqiError, match="texts differ"):
        score(gold, Tagged(corpus_from_texts(["other"]), tagset))


def test_coverage_ignores_labels_and_spaces():
    texts = ["to New Perth now", "Ana Orr left", "no names", "Bo"]
    gold = label_texts(texts, [[(3, 12, "LOC")], [(0, 7, "PER")], [], [(0, 2, "PER")]])
    found = label_texts(texts, [[(3, 6, "A"), (7, 16, "B")], [(0, 6, "PER")], [], [(0, 2, "PER")]])
    scores = score(gold, Tagged(found, TagSet.of(found), spans=found.gold_spans))
    assert scores.coverage == pytest.approx((2 / 3, 3 / 4, 1 / 5))


def test_the_interval_is_seeded_and_matches_the_binomial_one():
    gold, predicted = [["B-A"]] * 400, [["B-A"], ["B-B"]] * 200
    low, high = score_tags(gold, predicted).interval
    assert (low, high) == score_tags(gold, predicted).interval
    assert (low, high) == pytest.approx((0.451, 0.549), abs=0.01)

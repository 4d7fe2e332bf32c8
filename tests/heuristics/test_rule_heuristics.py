import json
import sys

import pytest

from leaqi_torch.corpus import Corpus, TagSet, corpus_from_texts
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import (
    Gazetteer,
    Keyphrases,
    Lexicon,
    Regexes,
    SpacyPatterns,
    from_json,
    heuristic_ids,
    to_json,
)

TAGSET = TagSet(("A", "B"))
POS = TagSet(("DET", "NOUN", "PROPN", "VERB"), spans=False)


def find_spans(heuristic, *texts, tagset=TAGSET):
    corpus = corpus_from_texts(texts)
    spans = tagset.find_spans(heuristic_ids([heuristic], corpus, tagset), corpus.sequence_offsets)
    at = corpus.char_offsets
    return [
        (
            corpus.texts[corpus.find_records(start)][at[start, 0] : at[end - 1, 1]],
            tagset.labels[label],
        )
        for start, end, label in spans
    ]


def round_trip(heuristic):
    return from_json(json.loads(json.dumps(to_json(heuristic))))


def test_regexes_take_the_longest_match_of_whole_words():
    rules = round_trip(Regexes([(r"\d+", "A"), (r"(?i)\d+ ?mg\s*", "B"), ("x*", "A")]))
    texts = ["", "🚲 Wait. Take 20 MG  or 5mg, for 7 days in ward B12.", "3"]
    assert find_spans(rules, *texts) == [("20 MG", "B"), ("5mg", "B"), ("7", "A"), ("3", "A")]


def test_of_equally_many_words_the_leftmost_match_wins():
    assert find_spans(Regexes([("b long", "A"), ("a b", "B")]), "a b long") == [("a b", "B")]


def test_regexes_and_gazetteers_cross_guessed_sentence_ends():
    text = "Meet at Yahoo! Park"
    assert corpus_from_texts([text]).sentence_count == 2
    for heuristic in Regexes([("Yahoo! Park", "A")]), Gazetteer({"Yahoo! Park": "A"}):
        assert find_spans(heuristic, text) == [("Yahoo! Park", "A")]


@pytest.mark.parametrize("address", ["10.1.2.3", "Ana.Orr@Example.COM"])
def test_a_regex_matches_an_address_that_is_several_words(address):
    regexes = Regexes([(r"\d+(\.\d+){3}|[\w.]+@\w+\.\w+", "A")])
    assert find_spans(regexes, f"It came from {address}. Why?") == [(address, "A")]


def test_regexes_stay_within_a_given_sentence():
    corpus = Corpus.from_sentences([["take", "20"], ["mg"]])
    assert Regexes([(r"\d+\s*mg", "A")]).tag(corpus, TAGSET) == ["O", "O", "O"]


def test_a_regex_that_backtracks_without_end_is_stopped(monkeypatch):
    monkeypatch.setattr("leaqi_torch.heuristics.patterns.REGEX_TIMEOUT", 0.05)
    with pytest.raises(LeaqiError, match=r"\(a\|aa\)\+\$ exceeded .* starts 'aaa"):
        find_spans(round_trip(Regexes([("(a|aa)+$", "A")])), "a" * 60 + "!")


def test_bad_regex_is_named():
    with pytest.raises(LeaqiError, match=r"expression \(a: missing \)"):
        Regexes([("(a", "A")])


def test_lexicon_abstains_on_unknown_and_ambiguous_words(tmp_path, caplog):
    path = tmp_path / "lexicon.tsv"
    path.write_text(
        "word\ttag\nthe\tDET\nmay\tVERB\nMay\tPROPN\nsaw\tNOUN\nsaw\tVERB\ncafe\u0301\tNOUN\n",
        encoding="utf-8",
    )
    corpus = Corpus.from_sentences([["The", "May", "may", "saw", "café", "zzz"]])
    tags = round_trip(Lexicon.read(path)).tag(corpus, POS)
    assert tags == ["DET", "PROPN", "VERB", None, "NOUN", None]
    assert "1 words that have several tags" in caplog.text


def test_lexicon_needs_tags(tmp_path):
    (tmp_path / "words.txt").write_text("the\nmay\n")
    with pytest.raises(LeaqiError, match="only one column"):
        Lexicon.read(tmp_path / "words.txt")


def test_spacy_patterns(tmp_path):
    rules = [
        {"label": "A", "pattern": [{"lower": "wren"}, {"lower": "'s"}, {"lower": "yard"}]},
        {"label": "B", "pattern": "Wren", "id": "wren"},
        {"label": "B", "pattern": [{"LIKE_NUM": True, "OP": "+"}, {"LOWER": {"IN": ["kg"]}}]},
    ]
    path = tmp_path / "patterns.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, rules)), encoding="utf-8-sig")
    text = "At Wren's Yard, Wren fed a wren two hundred kg."
    expected = [("Wren's Yard", "A"), ("Wren", "B"), ("two hundred kg", "B")]
    assert find_spans(round_trip(SpacyPatterns.read(path)), text) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"label": "A", "pattern": [{"lemma": "be"}]}', "attribute LEMMA"),
        ('{"label": "A", "pattern": [{"COLOUR": "red"}]}', "COLOUR"),
        ('{"label": "A", "pattern": [{"TEXT": {"REGEX": "("}}]}', "rejects"),
        ('{"label": "A", "pattern": ["word"]}', "rejects"),
        ('{"pattern": "word"}', "expected an object"),
        ('{"label": "A",', "not JSON"),
    ],
)
def test_bad_spacy_patterns_are_refused_by_line(tmp_path, line, message):
    path = tmp_path / "patterns.jsonl"
    path.write_text('{"label": "A", "pattern": "fine"}\n\n' + line)
    with pytest.raises(LeaqiError, match=f"patterns.jsonl, line 3: .*{message}"):
        SpacyPatterns.read(path)


def test_keyphrases_are_each_records_best_phrases():
    text = (
        "Tidal turbines are now common. We tested tidal turbines in the bay, and it is clear that "
        "tidal turbines do not harm the fish there."
    )
    spans = find_spans(Keyphrases(density=0.03), "", text, "of the", tagset=TagSet(("KEY",)))
    assert spans == [("Tidal turbines", "KEY"), *[("tidal turbines", "KEY")] * 2]
    with pytest.raises(LeaqiError, match="names no label"):
        find_spans(Keyphrases(), text)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "yake", None)
    with pytest.raises(LeaqiError, match="pip install yake"):
        Keyphrases()

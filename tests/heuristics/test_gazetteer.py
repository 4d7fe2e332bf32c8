import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.heuristics import Gazetteer, Regexes, from_json, to_json
from leaqi_torch.heuristics.gazetteer import compute_match_key

ONE = TagSet(("X",))
TWO = TagSet(("LOC", "PER"))


def tag(gazetteer, text, tagset=ONE):
    corpus = Corpus.from_sentences([sentence.split(" ") for sentence in text.split(" | ")])
    return " ".join(map(str, gazetteer.tag(corpus, tagset)))


def write(tmp_path, content, encoding="utf-8"):
    path = tmp_path / "names.tsv"
    path.write_bytes(content.encode(encoding))
    return path


@pytest.mark.parametrize(
    ("entry", "text", "expected"),
    [
        ("A.R.C", "the a.r.c met", "O B-X O"),
        ("A.R.C", "A . R . C .", "B-X I-X I-X I-X I-X O"),
        ("C#", "C# or C # or C", "B-X O B-X I-X O O"),
        ("C #", "C#", "B-X"),
        ("non-small cell carcinoma", "Non-small cell carcinoma", "B-X I-X I-X"),
        ("non-small cell carcinoma", "non - small cell carcinoma", "B-X I-X I-X I-X I-X"),
        ("Port Ellis", "Port\u00a0Ellis", "B-X"),
        ("Addison's", "Addison ’s", "B-X I-X"),
        ("Straße", "STRASSE", "B-X"),
        ("北京", "北 京 北京", "B-X I-X B-X"),
        ("therapist", "the rapist", "O O"),
        ("art", "party art-house arts", "O O O"),
        ("new york", "new | york", "O O"),
        ("york", " york ", "O B-X O"),
        ("Dr", "Dr. Marsh", "B-X O"),
        ("Acme Corp", "Acme Corp. or Acme Corp .", "B-X I-X O B-X I-X O"),
        ("St Ives", "St. Ives or St . Ives", "B-X I-X O B-X I-X I-X"),
        ("new york", "new . york", "O O O"),
        ("U.K", "the U.K.", "O B-X"),
        ("5", "5. place", "O O"),
    ],
)
def test_matches_whole_words_however_they_are_split(entry, text, expected):
    assert tag(Gazetteer([entry]), text) == expected


@given(
    st.lists(st.lists(st.sampled_from(["a", "ab", "-"]), min_size=1, max_size=4), max_size=6),
    st.lists(st.sampled_from(["a", "ab", "-"]), min_size=1, max_size=12),
)
def test_agrees_with_brute_force_longest_match(entries, words):
    expected = []
    while rest := words[len(expected) :]:
        length = max((len(e) for e in entries if rest[: len(e)] == e), default=0)
        expected += ["B-X"] + ["I-X"] * (length - 1) if length else ["O"]
    assert tag(Gazetteer(map(" ".join, entries)), " ".join(words)).split() == expected


@given(st.text())
def test_a_saved_key_reads_back_as_itself(text):
    assert compute_match_key(compute_match_key(text)) == compute_match_key(text)


def test_a_regex_may_leave_out_the_full_stop_of_a_word():
    assert tag(Regexes([("Dr", "X")]), "Ask Dr. Marsh") == "O B-X O"


def test_survives_json():
    gazetteer = Gazetteer({"Zoë O'Neil": "PER", "St. Ives": "LOC"})
    loaded = from_json(json.loads(json.dumps(to_json(gazetteer))))
    assert tag(loaded, "Zoë O'Neil of St. Ives", TWO) == "B-PER I-PER O B-LOC I-LOC"


def test_abstains_outside_matches_under_plain_tags():
    tagset = TagSet(("NOUN", "PROPN"), spans=False)
    assert tag(Gazetteer({"new york": "PROPN"}), "in New York", tagset) == "None PROPN PROPN"


def test_first_label_of_a_repeated_phrase_wins(caplog):
    assert tag(Gazetteer([("Paris", "LOC"), ("paris", "PER")]), "Paris", TWO) == "B-LOC"
    assert "1 entries, such as 'paris'" in caplog.text


CLEAN = "Zoë Marsh\tPER\nIves, Cornwall\tLOC\nOslo\tLOC\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\t\n\t\t\n\n"),
        CLEAN.replace("\t", " ; ") + ";\n",
        'Zoë Marsh,PER\n,\n"Ives, Cornwall",LOC\nOslo,LOC',
        "Names we know\t\n\nPhrase\tLABEL\n" + CLEAN,
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("\n", "\t0.9\n"),
        "type;term\nPER;Zoë Marsh\nLOC;Ives, Cornwall\nLOC;Oslo\n",
        CLEAN.replace("Oslo\tLOC", "Oslo\tLOC\ta capital"),
        "Zoë Marsh\tQ17\tPER\nIves, Cornwall\tQ29\tLOC\nOslo\tQ585\tLOC\n",
        "Zoë Marsh\tZoë\tPER\nIves, Cornwall\tIves\tLOC\nOslo\tChristiania\tLOC\n",
        "name\tsource\tlabel\n" + CLEAN.replace("\t", "\tWEB\t"),
    ],
)
def test_reads_files_as_people_save_them(tmp_path, content):
    gazetteer = Gazetteer.read(write(tmp_path, content))
    assert (len(gazetteer), gazetteer.labels) == (3, ("LOC", "PER"))
    assert tag(gazetteer, "Zoë Marsh Ives , Cornwall", TWO) == "B-PER I-PER B-LOC I-LOC I-LOC"


def test_skipped_headings_are_reported(tmp_path, caplog):
    Gazetteer.read(write(tmp_path, "Our names\nname\ttype\n" + CLEAN))
    assert "line 1: skipped 'Our names'" in caplog.text
    assert "line 2: skipped 'name type'" in caplog.text


def test_word_list_takes_the_only_label_or_a_given_one(tmp_path):
    path = write(tmp_path, 'Oslo\n1,2-diol\n"Weird" Al\n')
    assert tag(Gazetteer.read(path), 'Oslo 1,2-diol "Weird" Al') == "B-X B-X B-X I-X"
    assert tag(Gazetteer.read(path, label="LOC"), "Oslo", TWO) == "B-LOC"
    with pytest.raises(LeaqiError, match=r"names no label.*LOC, PER.*LABEL=FILE"):
        tag(Gazetteer.read(path), "Rome", TWO)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "Rome\n", r"names.tsv, line 4: expected a phrase, '\\t' and a label"),
        ("Oslo,LOC\nBern,LOC\nIves, Cornwall,LOC\n", "line 3"),
        ("Oslo\tQ585\t7\nRome\tQ220\t9\n", "cannot tell which column"),
        (CLEAN + "\tLOC\n", "line 4"),
        ("Oslo\nRome\nBern\tLOC\n", "line 3: expected a phrase alone"),
        ("LOC\tOslo\nLOC\tRome\nPER\tNora\n", "phrase column first"),
        ("\n\t\n", "no entries"),
        ("phrase\tlabel\n", "no entries"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(LeaqiError, match=message):
        Gazetteer.read(write(tmp_path, content))


def test_other_encodings_must_be_named(tmp_path):
    path = write(tmp_path, CLEAN, "latin-1")
    with pytest.raises(LeaqiError, match="encoding"):
        Gazetteer.read(path)
    assert tag(Gazetteer.read(path, "latin-1"), "Zoë Marsh", TWO) == "B-PER I-PER"

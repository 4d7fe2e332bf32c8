import json
import unicodedata

import numpy as np
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from leaqi_torch.corpus import Corpus, WordSplitter, corpus_from_texts, resplit

NEWS = "The U.S. all-rounder 's Inc. did n't pay 5.975,74 on 1996-08-30 ... Vance , who left ."


def fit_splitter(words):
    return WordSplitter.fit(Corpus.from_sentences([words.split()]))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Vance, who left,", "Vance , who left ,"),
        (
            "Dr. O'Neil can't; Al’s U.S. fee: 5.975,74",
            "Dr. O ' Neil ca n't ; Al ’s U.S. fee : 5.975,74",
        ),
        ("see https://a.org/b?c=1, ok...", "see https://a.org/b?c=1 , ok ..."),
        ("東京のiPhone。", "東 京 の iPhone 。"),
        ("ที่นี่ दिल्ली में", "ที่ นี่ दिल्ली में"),
        ("hi👩‍🚀🇳🇴🇸🇪", "hi 👩‍🚀 🇳🇴 🇸🇪"),
    ],
)
def test_default_words(text, words):
    assert corpus_from_texts([text]).words == words.split()


def test_fit_follows_the_corpus():
    text = "The U.S. all-rounder's Inc. didn't pay 5.975,74 on 1996-08-30... Vance, who left."
    assert fit_splitter(NEWS).split(text)[0] == NEWS.split()
    fine = fit_splitter("non - small cell , Crohn ' s 1 . 5")
    assert fine.split("all-rounder's 2.5")[0] == ["all", "-", "rounder", "'", "s", "2", ".", "5"]
    assert fit_splitter("@al saw l' eau").split("@bo: l'air")[0] == ["@bo", ":", "l'", "air"]


def test_fit_returns_the_splitter_that_made_the_corpus(read):
    assert WordSplitter.fit(corpus_from_texts(["plain words"])) == WordSplitter()
    own = WordSplitter(joiners="-")
    assert WordSplitter.fit(read("a.txt", "a b-c d", splitter=own)) == own


def test_json_round_trip():
    splitter = fit_splitter(NEWS)
    assert WordSplitter.from_json(json.loads(json.dumps(splitter.to_json()))) == splitter


def test_sentences_and_records():
    corpus = corpus_from_texts(['Mr. Al has E. coli. "Go!" He went\n\nhome', "", "好。好", " "])
    assert corpus.sentence_offsets.tolist() == [0, 7, 11, 13, 14, 16, 17]
    assert corpus.record_offsets.tolist() == [0, 4, 4, 6, 6]
    assert corpus_from_texts(["a", "b", "c"]).record_count == 3


@pytest.mark.parametrize("unit", ["a", "a.", ".", "!", "a-", "n't", "http://", "\n ", ". ", "1,"])
def test_long_runs_take_linear_time(unit):
    text = unit * 20_000
    assert "".join(corpus_from_texts([text], fit_splitter(NEWS)).words) == "".join(text.split())


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(st.text("abnNt1 .,-'’!\n\u0301\u200b\xa0東🚲") | st.text(), max_size=3),
    st.sampled_from([WordSplitter(), fit_splitter(NEWS)]),
)
def test_words_cover_the_text_exactly(texts, splitter):
    corpus = corpus_from_texts(texts, splitter)
    assert corpus.texts == texts
    assert (np.diff(corpus.sentence_offsets) > 0).all()
    for r, text in enumerate(texts):
        record = corpus.select([r])
        slices = [text[start:end] for start, end in record.char_offsets]
        assert [unicodedata.normalize("NFC", piece) for piece in slices] == record.words
        assert "".join(slices) == regex.sub(r"\s", "", text)


@pytest.mark.parametrize(
    "splitter", [WordSplitter(), fit_splitter("no marks at all"), fit_splitter(NEWS)]
)
@pytest.mark.parametrize(
    "text",
    [
        "We saw Nora K. Vance near St. Ives.|Nobody else came.",
        "Dr. He joined the U.S. Navy with Prof. A. B. Marsh and Acme Corp. Europe.",
        "Symphony No. 5 opened on Oct. 9, as Fig. 2 shows.|Critics left.",
        "She has hepatitis B.|The test said so.|It was Al's.|Bo knew.",
        "Sie kam am 3. Mai an.|Er nicht.",
        "Ο κ. Λάμπρου ήρθε.|Μετά έφυγε.",
        "Signed by Nora K.\n\n|Oslo",
    ],
)
def test_names_are_not_cut_at_their_full_stops(splitter, text):
    corpus = corpus_from_texts(text.replace("|", " "), splitter)
    starts = corpus.char_offsets[corpus.sentence_offsets[1:-1], 0]
    assert starts.tolist() == [i + 1 for i, mark in enumerate(text) if mark == "|"]


def test_empty_settings_give_the_first_default_splitter():
    words, _ = WordSplitter.from_json({}).split("Mr. J. Vale of St. Ives, U.K., can't pay 1,200.50")
    assert " ".join(words) == "Mr. J . Vale of St. Ives , U.K. , ca n't pay 1,200.50"


PIECES = [" ", "  ", "\n", "\x1c", "\x85", "\xa0", "\u3000", "\u200d", "\u0301", "東", "🇳", "n't"]
PIECES += ["a", "N", "7", "K.", "The", "Mr.", "U.S.", "'s", "https://a", "x" * 40, *".,-'’@"]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PIECES) | st.characters()).map("".join), max_size=3))
def test_a_batch_splits_as_each_text_does_alone(texts):
    by_character = WordSplitter(spaces=True, cut_rules=("character",))
    for splitter in WordSplitter(), fit_splitter(f"@al l' eau {NEWS}"), by_character:
        batch = corpus_from_texts(texts, splitter)
        for record, text in enumerate(texts):
            alone = batch.select([record])
            assert alone.char_offsets.ravel().tolist() == splitter.split(text)[1]
            expected = corpus_from_texts(text, splitter).sentence_offsets
            assert alone.sentence_offsets.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("我们|去|杭州|开会|。", "我们去杭州开会。"),
        ("ฉัน|ไป|เชียงใหม่", "ฉันไปเชียงใหม่"),
        ("K|T|는| |부|산|에| |1|2|곳", "KT는 부산에 12곳"),
        ("KT|는|부산|에서|왔다", "KT는 부산에서 왔다"),
        ("زار|عمان|و|بيروت", "زار عمان وبيروت"),
    ],
)
def test_raw_text_is_cut_as_a_segmented_corpus_is(words, text):
    corpus = Corpus.from_sentences([words.split("|")] * 20)
    splitter = WordSplitter.fit(corpus)
    finer = resplit(corpus, splitter)
    assert next(finer.sentences()) == tuple(corpus_from_texts(text, splitter).words)
    assert resplit(finer, splitter) is finer
    assert splitter.list_memorised() == []


def test_words_with_plain_tags_are_never_cut():
    corpus = Corpus.from_sentences([["我们", "开会"]], [["PRON", "VERB"]])
    assert WordSplitter.fit(corpus).cut_rules == ()
    assert resplit(corpus, WordSplitter(cut_rules=("unspaced",))) is corpus


def test_initials_keep_their_periods_unless_the_corpus_splits_them():
    text = "They thanked Ana K. Orr in St. Ives."
    expected = ["They", "thanked", "Ana", "K.", "Orr", "in", "St.", "Ives", "."]
    assert fit_splitter("Nora left Oban .").split(text)[0] == expected
    detached = fit_splitter("Bo J . Vale left St . Kilda .").split(text)[0]
    assert " ".join(detached) == "They thanked Ana K . Orr in St . Ives ."


def test_a_url_ends_before_a_clause_unless_an_old_checkpoint_says_otherwise():
    text = "见https://example.org/a，地点在杭州。"
    assert WordSplitter().split(text)[0] == ["见", "https://example.org/a", *"，地点在杭州。"]
    assert WordSplitter.from_json({}).split(text)[0] == ["见", text[1:-1], "。"]


def test_memorised_text_can_be_listed_and_removed():
    splitter = fit_splitter("see Abb. 2").learn_boundaries(["Tartusse"], [[(0, 5)]])
    assert splitter.list_memorised() == ["Abb.", "|sse"]
    assert splitter.without_memorised().list_memorised() == []

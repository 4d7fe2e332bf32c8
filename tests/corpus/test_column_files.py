import gzip
import re
import unicodedata

import pytest

from leaqi_torch.corpus import TagSet, files, read_corpus, read_text
from leaqi_torch.errors import LeaqiError

CLEAN = "Zoë\tB-PER\nVance\tI-PER\nleft\tO\n\nOslo\tB-LOC\n"
WORDS, TAGS = ["Zoë", "Vance", "left", "Oslo"], ["B-PER", "I-PER", "O", "B-LOC"]


@pytest.mark.parametrize("name", ["a.txt", "a.tsv", "a"])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n\n", "\n\t\n"),
        CLEAN.replace("\n\n", "\n   \n\n\n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        CLEAN.replace("\t", "   "),
        "\ufeff" + CLEAN,
        CLEAN.rstrip(),
        "# sent_id = 4\n# a remark\n" + CLEAN,
        "# sent_id = 4\n# a remark\n" + CLEAN.replace("\t", " "),
        "Word\tLabel\n" + CLEAN,
        CLEAN.replace("\t", ";"),
        re.sub(r"\S+", r'"\g<0>"', CLEAN),
        re.sub(r"(.+)\t(.+)", r"\2 \1", CLEAN),
        "word label\n" + CLEAN.replace("\t", " "),
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_irregular_files_read_as_the_clean_one(read, name, content):
    corpus = read(name, content)
    assert (corpus.words, corpus.tags) == (WORDS, TAGS)
    assert corpus.sentence_offsets.tolist() == [0, 3, 4]
    assert corpus.record_count == 2


@pytest.mark.parametrize(
    "word", ["#Harbour", "#", "Port Ellis", "\xa0", "\u2028", "", '"', "#newdoc", "# a = b", "1"]
)
def test_unusual_words_are_words(read, word):
    corpus = read("a.conll", f"{word}\tB-LOC\nis\tO\n\nnear\tO\n{word}\tB-LOC\n")
    assert corpus.words == [word, "is", "near", word]
    assert corpus.tags == ["B-LOC", "O", "O", "B-LOC"]


def test_unusual_words_between_spaces(read):
    assert read("a.txt", "# O\n\xa0 O\n#Harbour B-LOC\nx O\n").words == [
        "#",
        "\xa0",
        "#Harbour",
        "x",
    ]


@pytest.mark.parametrize(
    ("scheme", "tags"),
    [
        ("BIO", "B-A I-A B-A O B-C"),
        ("IOB1", "I-A I-A B-A O I-C"),
        ("BIOES", "B-A E-A S-A O S-C"),
        ("BILOU", "B-A L-A U-A O U-C"),
        ("BIO", "A-B A-I A-B O C-B"),
    ],
)
def test_schemes_become_bio(read, scheme, tags):
    corpus = read("a.conll", "".join(f"w {tag}\n" for tag in tags.split()))
    assert corpus.tags == ["B-A", "I-A", "B-A", "O", "B-C"]
    assert (corpus.reading.scheme, corpus.reading.adjustments) == (scheme, {})


@pytest.mark.parametrize("inside", ["I-PER", "PER"])
def test_io_spans_end_with_the_sentence(read, inside):
    corpus = read("a.conll", f"so O\nAl {inside}\nBo {inside}\n\nCy {inside}\nran O\n")
    assert (corpus.tags, corpus.reading.scheme) == (["O", "B-PER", "I-PER", "B-PER", "O"], "IO")


def test_repairs_are_counted_and_unlabelled_words_kept(read):
    corpus = read("a.conll", "a B-X\nb O\nc I-X\nd _\ne I-X\n")
    assert corpus.tags == ["B-X", "O", "B-X", None, "I-X"]
    assert corpus.reading.adjustments == {"spans that began with an inside tag": 1}


def test_plain_tags(read):
    corpus = read("a.txt", "Run VB\nfast RB\n")
    assert (corpus.tags, corpus.reading.scheme) == (["VB", "RB"], "plain")
    assert TagSet.of(corpus) == TagSet(("RB", "VB"), spans=False)


@pytest.mark.parametrize("marker", ["-DOCSTART- -X- -X- O\n\n", "# newdoc id = x\n", "# newdoc\n"])
def test_markers_delimit_records(read, marker):
    corpus = read("a.txt", f"{marker}a O\n\nb B-X\n\n{marker}c O\n")
    assert corpus.words == ["a", "b", "c"]
    assert corpus.record_offsets.tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("rows", "roles"),
    [
        ("Al I-PER I-PER|in O O|Rome O I-LOC", "word heuristic label"),
        ("Al O I-PER|in O O|Rome O I-LOC", "word heuristic label"),
        ("a DET DET|cat X NOUN|zz X X", "word heuristic label"),
        ("Al NNP B-PER|in IN O|Rome NNP B-LOC", "word _ label"),
        ("Al B-PER NNP|in O IN|Rome B-LOC NNP", "word label _"),
        ("Al NNP B-NP B-PER|in IN B-PP O|Rome NNP B-NP B-LOC", "word _ _ label"),
        ("Al B-PER B-NP|in O B-PP|Rome B-LOC B-NP", "word label _"),
        ("1 FC B-ORG O|2 Rome I-ORG B-LOC|3 won O O", "_ word label _"),
        ("1 Al B-PER - ann|2 won O - -", "_ word label _ _"),
        ("1 O|2 O|3 B-NUM", "word label"),
        ("1 Al B-PER|1 won O|1 . O|2 Bo B-PER", "sentence word label"),
    ],
)
def test_unambiguous_roles(read, rows, roles):
    assert read("a.conll", rows.replace("|", "\n")).reading.columns == tuple(roles.split())


@pytest.mark.parametrize(
    "rows",
    [
        "Al NNP B-NP|in IN B-PP",
        "cats cat NOUN|ran run VERB",
        "FC B-ORG O|Rome I-ORG B-LOC|won O O",
        "Al B-PER B-AGENT|won O B-ACT",
        "Al B-PER B-PER B-PER|won O O O",
    ],
)
def test_ambiguity_asks_for_columns(read, rows):
    with pytest.raises(LeaqiError, match=r"line 1: cannot tell.*--columns"):
        read("a.conll", rows.replace("|", "\n"))


def test_given_roles_and_abstentions(read):
    corpus = read("a.txt", "NOUN cat NOUN\nX zz X\n", columns="label,word,heuristic", abstain="X")
    assert corpus.words == ["cat", "zz"]
    assert (corpus.tags, corpus.heuristic_tags) == (["NOUN", "X"], ["NOUN", None])


def test_conllu(read):
    rows = [
        "1 I I PRON PRP",
        "2-3 don't _ _ _",
        "2 do do AUX VBP",
        "3 n't not PART RB",
        "3.1 go go VERB VB",
    ]
    text = "# text = I don't\n" + "".join("\t".join(r.split() + ["_"] * 5) + "\n" for r in rows)
    corpus = read("a.conllu", text)
    assert (corpus.words, corpus.tags) == (["I", "do", "n't"], ["PRON", "AUX", "PART"])
    assert corpus.reading.adjustments == {"ranges and empty nodes, which are not words": 2}
    assert read("a.conllu", text, label_column="xpos").tags == ["PRP", "VBP", "RB"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a\tO\nb\nc\tO\n", {}, "a.txt, line 2: expected 2 columns but found 1"),
        ("a\tO\nb\t\nc\tO\n", {}, "a.txt, line 2: a tag is empty"),
        ("a O\nb O\n#c\nd B-X\n", {}, "line 3: expected 2 columns"),
        ("a O\nb O\nPort Ellis B-LOC\n", {}, "line 3: expected 2 columns but found 3"),
        ("a\tO\nb\tB-X\n\nc\t0\n", {}, "line 4: the tag '0' does not fit"),
        ("a\t0\nb\t1\n", {}, "--label-names"),
        (CLEAN, {"columns": "word,_,label"}, "gives 3 roles, but the rows have 2"),
        (CLEAN, {"columns": "word,lable"}, "give each column one of the roles"),
        (CLEAN, {"encoding": "rot13"}, "Unknown encoding"),
        (b"a\tO\nZo\xeb\tO\n", {}, "line 2: not utf-8 text.*--encoding"),
        (CLEAN.encode("utf-16-le")[:4], {}, "line 1: a NUL byte"),
        ("".join(f"NOUN\tw{i}\n" for i in range(20)), {}, "no column of single words"),
        (" \n\n", {}, "holds no words"),
    ],
)
def test_errors_name_their_cause(read, content, options, message):
    with pytest.raises(LeaqiError, match=message):
        read("a.txt", content, **options)


def test_gzip_and_encodings(read, write):
    assert read("a.tsv.gz", gzip.compress(CLEAN.encode())).words == WORDS
    assert read("a.tsv", CLEAN.encode("latin-1"), encoding="latin-1").words == WORDS
    assert read_text(write("g.txt", "\ufeffa\r\nb"), "UTF8") == "a\nb"
    with pytest.raises(LeaqiError, match="cut off"):
        read("a.tsv.gz", gzip.compress(CLEAN.encode())[:-9])


def test_missing_file(tmp_path):
    with pytest.raises(LeaqiError, match="no such file"):
        read_corpus(tmp_path / "nothing")


def test_limits(read, monkeypatch):
    with pytest.raises(LeaqiError, match="line 2: longer than 10,000,000"):
        read("a.conll", "a O\n" + "x" * (files.MAX_LINE_LENGTH + 1))
    with pytest.raises(LeaqiError, match="over 10,000 different tags"):
        read("a.tsv", "".join(f"w\tT{i}\n\n" for i in range(10_001)), columns="word,label")
    monkeypatch.setattr(files, "MIN_DECOMPRESSION_LIMIT", 1_000)
    with pytest.raises(LeaqiError, match="unpacks to over 200 times"):
        read("a.txt.gz", gzip.compress(b"\n" * 10**6))


def test_rows_beyond_the_sample_are_checked(read):
    with pytest.raises(LeaqiError, match="line 60001: expected 2"):
        read("a.conll", "a O\nb B-X\n\n" * 20_000 + "c\n")


@pytest.mark.parametrize("name", ["a.txt", "a.conll", "a.csv"])
@pytest.mark.parametrize("outside", ["0", "o", "I-O", "B-O"])
def test_other_spellings_of_o(read, name, outside):
    rows = [("so", outside), ("Nora", "B-PER"), ("left", outside), ("us", outside)]
    corpus = read(name, "".join(f"{w}{',' if name == 'a.csv' else ' '}{t}\n" for w, t in rows))
    assert (corpus.tags, TagSet.of(corpus)) == (["O", "B-PER", "O", "O"], TagSet(("PER",)))


def test_tags_in_lower_case(read):
    assert read("a.txt", "Nora b-per\nleft o\n").tags == ["B-per", "O"]


def test_an_unknown_spelling_of_o_is_named(read):
    with pytest.raises(LeaqiError, match="line 1: the tag 'none' does not fit"):
        read("a.conll", "so none\nNora B-PER\nleft none\nus none\n")


def test_a_dash_is_a_missing_span_tag(read):
    assert read("a.txt", "Nora U-PER\nleft O\nOslo -\n").tags == ["B-PER", "O", None]
    assert read("a.jsonl", [{"tokens": ["a", "b"], "ner": ["-", "U-X"]}]).tags == [None, "B-X"]
    assert read("a.conll", "Run VB\n- -\nfast RB\n").tags == ["VB", "-", "RB"]
    with pytest.raises(LeaqiError, match="the tag '-' does not fit"):
        read("a.conll", "Nora B-PER\n" + "left -\n" * 30)


@pytest.mark.parametrize("rest", ["", "left -X- _ O\n"])
def test_a_label_with_spaces(read, rest):
    corpus = read(
        "a.conll", "-DOCSTART- -X- O\nZoë -X- _ B-Given name\nM -X- _ I-Given name\n" + rest
    )
    assert corpus.tags[:2] == ["B-Given name", "I-Given name"]


@pytest.mark.parametrize("separator", ["\t", " "])
def test_document_brackets_are_comments(read, separator):
    content = (
        "#begin document (a/b); part 000\n" + CLEAN.replace("\t", separator) + "#end document\n"
    )
    corpus = read("a.conll", content)
    assert (corpus.words, corpus.tags) == (WORDS, TAGS)


def test_conll_2012(read):
    rows = zip(WORDS, ["(PER*", "*)", "*", "(LOC)"], strict=True)
    lines = "".join(f"a/b 0 {i}  {w} NNP * - - - - {e} * -\n" for i, (w, e) in enumerate(rows))
    corpus = read("a.v4_gold_conll", f"#begin document (a/b); part 000\n{lines}\n#end document\n")
    assert (corpus.words, corpus.tags) == (WORDS, TAGS)

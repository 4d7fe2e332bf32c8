import pytest

from leaqi_torch.errors import LeaqiError

CLEAN = (
    "Sentence #,Word,POS,Tag\nSentence: 1,Al,NNP,B-per\n,won,VBD,O\nSentence: 2,Rome,NNP,B-geo\n"
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.txt", CLEAN),
        ("a.tsv", CLEAN.replace(",", "\t")),
        ("a.csv", CLEAN.replace(",", ";")),
        ("a.csv", CLEAN.replace(",", ", ")),
        ("a.csv", "sep=;\n" + CLEAN.replace(",", ";")),
        ("a.csv", "\ufeffMy corpus,,,\n,,,\n" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", CLEAN.replace("\n", "\n,,,\n")),
        ("a.csv", CLEAN.replace("\n", ",,\n")),
        ("a.tsv", CLEAN.replace(",", "\t") + "  \n"),
        ("a.csv", CLEAN.replace("Word,POS,Tag", "WORD,pos,TAG")),
        ("a.csv", "tag,token,sentence_id\nB-per,Al,7\nO,won,7\nB-geo,Rome,9\n"),
        ("a.csv", "word,label\nAl,B-per\nwon,O\n,\nRome,B-geo\n"),
        ("a.csv", "1,Al,B-per\n1,won,O\n2,Rome,B-geo\n"),
        ("a.csv", "sentence,tags\nAl won,B-per O\nRome,B-geo\n"),
        ("a.csv", """tokens,ner_tags\n"['Al', 'won']","['B-per', 'O']"\n['Rome'],['B-geo']\n"""),
        ("a.csv", "tokens,ner_tags\n['Al' 'won'],['B-per' 'O']\n['Rome'],['B-geo']\n"),
    ],
)
def test_spreadsheet_forms(read, name, content):
    corpus = read(name, content)
    assert (corpus.words, corpus.tags) == (["Al", "won", "Rome"], ["B-per", "O", "B-geo"])
    assert corpus.sentence_offsets.tolist() == [0, 2, 3]


def test_cells_stay_strings(read):
    words = ["NA", "null", "nan", "007", "1e5", '"', ",", "#"]
    rows = "".join('1,"{}",O\n'.format(word.replace('"', '""')) for word in words)
    assert read("a.csv", "sentence,word,label\n" + rows).words == words


@pytest.mark.parametrize("header", ["word\tlabel\n", ""])
@pytest.mark.parametrize("quote", ['"', '""""'])
def test_tsv_with_and_without_quoting(read, header, quote):
    assert read("a.tsv", f"{header}{quote}\tO\nhi\tB-X\n{quote}\tO\n").words == ['"', "hi", '"']


def test_a_row_of_words_is_no_header(read):
    corpus = read(
        "a.tsv", "Long\tlong\tADJ\nwords\tword\tNOUN\nText\ttag\tX\n", columns="word,_,label"
    )
    assert corpus.words == ["Long", "words", "Text"]


def test_texts_without_a_header_are_not_words(read):
    with pytest.raises(LeaqiError, match="no column of single words"):
        read("a.tsv", "1\tThe first text here\n2\tThe second one here\n")


def test_named_columns(read):
    content = "Satz;Wort;Wortart;Klasse\n1;Al;NE;B-PER\n1;kam;VVFIN;O\n"
    corpus = read("a.csv", content, word_column="wort", label_column="Wortart")
    assert (corpus.words, corpus.tags) == (["Al", "kam"], ["NE", "VVFIN"])


def test_a_text_a_row(read, list_tag_spans):
    corpus = read("a.csv", 'id,text,keyphrases\n1,"Deep nets, and\nrust",deep nets; rust; tin\n')
    assert corpus.texts == ["Deep nets, and\nrust"]
    assert list_tag_spans(corpus) == [("Deep nets", "KEYPHRASE"), ("rust", "KEYPHRASE")]
    assert corpus.reading.adjustments == {"keyphrases that are not in their text": 1}


def test_a_class_for_the_whole_text_is_no_tag(read):
    corpus = read("a.csv", "text,label\nGood film,positive\nBad film,negative\n")
    assert (corpus.texts, corpus.tags) == (["Good film", "Bad film"], None)
    assert list(corpus.reading.adjustments.values()) == [2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sentence,word,label\n1,a,O\n1,,,O\n", "line 3: expected 3 columns"),
        ('sentence,word,label\n1,",O\n1,a,O\n', "line 2: not valid CSV"),
        (
            'sentence,word,label\n1,a,O\n1,",O\n1,b,O\n1,",O\n1,c,O\n1,d,O\n',
            "line 3: a word runs over",
        ),
        ("text\nwell, then\n", "line 2: expected 1 columns"),
        ("Wort,Klasse\nStadt,x\nLand,y\n", "no header"),
        ("word,x,label\n" + "a,p,O\n" * 600, "nothing says where sentences end"),
        ("word,label\n" + "a,O\n.,O\n" * 3, "nothing says where sentences end"),
    ],
    ids=range(7),
)
def test_errors_name_their_cause(read, content, message):
    with pytest.raises(LeaqiError, match=message):
        read("a.csv", content)

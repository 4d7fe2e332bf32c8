"""What Label Studio, Prodigy, INCEpTION, PubTator and spaCy export."""

import json
import zlib

import pytest
from spacy.tokens import Doc, DocBin, Span
from spacy.vocab import Vocab

from leaqi_torch.corpus import ReadOptions, files, read_batches, read_corpus
from leaqi_torch.errors import LeaqiError

TEXT = "Nora left Oslo"
TAGS = ["B-PER", "O", "B-LOC"]
NORA = {"start": 0, "end": 4, "text": "Nora", "labels": ["PER"]}
OSLO = {"start": 10, "end": 14, "text": "Oslo", "labels": ["LOC"]}
BARE = {"start": 10, "end": 14, "text": "Oslo"}


def make_task(*values, text=TEXT, **annotation):
    results = [{"type": "labels", "value": value} for value in values]
    return {"data": {"text": text}, "annotations": [{"result": results, **annotation}]}


@pytest.mark.parametrize("bare", [BARE, BARE | {"labels": []}])
def test_a_span_without_a_label_is_left_out(read, bare):
    minimal = {"text": TEXT, "label": [NORA, bare], "annotator": 1, "annotation_id": 1}
    for row in make_task(NORA, bare), minimal, {"text": TEXT, "spans": [NORA, bare]}:
        corpus = read("a.jsonl", [row])
        assert corpus.tags == ["B-PER", "O", "O"]
        assert list(corpus.reading.adjustments.values()) == [1]
    assert read("a.jsonl", [make_task(bare)]).tags == ["O"] * 3


def test_a_skipped_task_is_unlabelled(read):
    assert (
        read("a.jsonl", [make_task(skipped=True), make_task(NORA, OSLO)]).tags == [None] * 3 + TAGS
    )


@pytest.mark.parametrize("path", ["/data/upload/3/a1-note.txt", "s3://notes/first one.txt"])
def test_a_path_in_place_of_the_text(read, path):
    with pytest.raises(LeaqiError, match="line 3: the task holds the path"):
        read("a.jsonl", [make_task(), make_task(), make_task(text=path)])


def test_json_min_is_read_as_the_full_export_is(read):
    rows = [
        {"id": 1, "text": "Nobody came", "annotator": 1, "annotation_id": 5},
        {"id": 2, "text": TEXT, "who": [NORA, OSLO], "annotator": 2, "annotation_id": 10},
        {"id": 3, "text": "Not yet", "annotator": None, "annotation_id": None},
        {"id": 2, "text": TEXT, "who": [NORA], "annotator": 1, "annotation_id": 9},
    ]
    corpus = read("a.json", json.dumps(rows))
    assert corpus.tags == ["O", "O", *TAGS, None, None]
    assert corpus.reading.adjustments["further annotations of one task, left out"] == 1
    assert read("a.json", json.dumps(rows[:1])).tags == ["O", "O"]
    assert read("a.json", json.dumps([rows[0] | {"mood": "calm"}])).tags is None


@pytest.mark.parametrize(
    ("fields", "tags"),
    [
        ({"_view_id": "ner"}, ["B-PER", None, None]),
        ({"meta": {"score": 0.5}}, ["B-PER", None, None]),
        ({"_view_id": "ner_manual"}, ["B-PER", "O", "O"]),
        ({"_view_id": "classification", "spans": []}, None),
    ],
)
def test_prodigy_knows_only_what_it_asked(read, fields, tags):
    spans = [{"start": 0, "end": 4, "label": "PER"}]
    assert (
        read("a.jsonl", [{"text": TEXT, "spans": spans, "answer": "accept", **fields}]).tags == tags
    )


WEBANNO = """\
#FORMAT=WebAnno TSV 3.3
#T_SP=de.tudarmstadt.ukp.dkpro.core.api.lexmorph.type.pos.POS|PosValue|coarseValue
#T_SP=de.tudarmstadt.ukp.dkpro.core.api.ner.type.NamedEntity|identifier|value
#T_RL=webanno.custom.Link|kind|BT_de.tudarmstadt.ukp.dkpro.core.api.ner.type.NamedEntity


#Text=🚲 Nora Vance, Oslo Bern
1-1|0-2|🚲|SYM|*|_|_|_|_|
1-2|3-7|Nora|NNP|*|*[1]¦*[2]|PER[1]¦FIRST[2]|_|_|
1-3|8-13|Vance|NNP|*|*[1]|PER[1]|_|_|
1-4|13-14|,|,|*|_|_|_|_|
1-5|15-19|Oslo|NNP|*|Q585|BIG\\_CITY|near|1-6|
1-6|20-24|Bern|NNP|*|*|BIG\\_CITY|_|_|

#Text=\\_ Romes
2-1|25-26|\\_|SYM|*|*|*|_|_|
2-2|27-32|Romes|NNP|*|_|_|_|_|
2-2.1|27-31|Rome|_|_|*|BIG\\_CITY|_|_|
"""
WEBANNO = "\n".join(
    line if line.startswith("#") else line.replace("|", "\t").replace("¦", "|")
    for line in WEBANNO.split("\n")
)


def test_webanno(read, list_tag_spans):
    corpus = read("a.tsv", WEBANNO)
    assert corpus.texts == ["🚲 Nora Vance, Oslo Bern _ Romes"]
    assert corpus.sentence_offsets.tolist() == [0, 6, 8]
    cities = [(city, "BIG_CITY") for city in ("Oslo", "Bern", "Romes")]
    assert list_tag_spans(corpus) == [("Nora Vance", "PER"), *cities]
    assert read("a.tsv", WEBANNO, label_column="PosValue").tags[:4] == ["SYM", "NNP", "NNP", ","]
    assert corpus.gold_spans[0][-1].text == "Rome"
    assert read("a.tsv", WEBANNO * 2).record_count == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WEBANNO.replace("identifier", "link"), "NamedEntity.link, NamedEntity.value.*--label-col"),
        (WEBANNO + "2-3\t33-34\tx\n", "line 19: not a WebAnno row"),
        ("1-1\t0-4\tNora\tB-PER\n1-2\t5-9\tleft\tO\n", "no column of single words"),
    ],
    ids=range(3),
)
def test_webanno_errors(read, content, message):
    with pytest.raises(LeaqiError, match=message):
        read("a.tsv", content)


PUBTATOR = """\
71|t|Gout in sailors.
71|a|Aspirin eased it.
71\t0\t4\tGout\tDisease\tD1
71\t17\t24\tAspirin\tChemical\tD2
71\tCID\tD2\tD1

72|t|Nothing here
72|a|
"""


@pytest.mark.parametrize("name", ["a.txt", "a.pubtator"])
def test_pubtator(read, write, list_tag_spans, name):
    corpus = read(name, PUBTATOR)
    assert corpus.texts == ["Gout in sailors. Aspirin eased it.", "Nothing here "]
    assert list_tag_spans(corpus) == [("Gout", "Disease"), ("Aspirin", "Chemical")]
    assert corpus.tags[-2:] == ["O", "O"]
    assert read(name, PUBTATOR.split("\n\n")[1]).tags is None
    with pytest.raises(LeaqiError, match="line 9: not a PubTator line"):
        read(name, PUBTATOR + "71\t0\t4\tGout\tDisease\n")


def make_document(**annotations):
    words = ["Nora", "left", "\n", "Oslo", "slept"]
    return Doc(Vocab(), words, sent_starts=[True, False, True, False, False], **annotations)


def test_docbin(read, write):
    tags = ["NNP", "VBD", "_SP", "NNP", "VBD"]
    named = make_document(ents=["B-PER", "O", "O", "B-LOC", None], tags=tags)
    path = write("corpus/train.spacy", DocBin(docs=[named, make_document()]).to_bytes())
    corpus = read_corpus(path.parent)
    assert corpus.tags == [*TAGS, None] + [None] * 4
    assert corpus.sentence_offsets.tolist() == [0, 2, 4, 6, 8]
    assert read_corpus(path, ReadOptions(label_column="tag")).tags[:2] == ["NNP", "VBD"]
    assert next(read_batches(path)).texts == [named.text] * 2

    grouped = make_document(tags=tags)
    grouped.spans["sc"] = [Span(grouped, 0, 1, "PER"), Span(grouped, 3, 4, "LOC")]
    assert read("a.spacy", DocBin(docs=[grouped]).to_bytes()).tags == [*TAGS, "O"]
    assert read("a.spacy", DocBin(docs=[make_document(tags=tags)]).to_bytes()).tags[0] == "NNP"


def test_damaged_docbin(read, monkeypatch):
    with pytest.raises(LeaqiError, match=r"Cannot read .*a\.spacy"):
        read("a.spacy", DocBin(docs=[make_document()]).to_bytes()[:-20])
    monkeypatch.setattr(files, "MIN_DECOMPRESSION_LIMIT", 1_000)
    with pytest.raises(LeaqiError, match="unpacks to over 200 times"):
        read("a.spacy", zlib.compress(b"\0" * 10**6))


@pytest.mark.parametrize("name", ["a.iob", "a.txt"])
@pytest.mark.parametrize(
    "content",
    [
        "Nora|NNP|B-PER left|VBD|O\nand/or|CC|O Oslo|NNP|B-LOC\n",
        "Nora|B-PER left|O\n\nand/or|O Oslo|B-LOC\n",
        "Nora/PER left/O\nand/or/O Oslo/LOC\n",
    ],
)
def test_tagged_text(read, name, content):
    corpus = read(name, content)
    assert corpus.words == ["Nora", "left", "and/or", "Oslo"]
    assert (corpus.tags, corpus.sentence_count) == (["B-PER", "O", "O", "B-LOC"], 2)


def test_tagged_text_in_lower_case(read):
    assert read("a.txt", "The/at ship/nn left/vbd ./.\n" * 2).tags[:4] == ["at", "nn", "vbd", "."]

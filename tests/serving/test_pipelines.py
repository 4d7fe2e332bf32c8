"""A tagger in the libraries where users' data lives."""

import json
import pickle
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import spacy
from click.testing import CliRunner
from spacy.training import Example

from leaqi_torch import LeaqiError, evaluate, tag_table
from leaqi_torch.cli import main
from leaqi_torch.serving.tables import BatchTagger

TEXTS = ["We met in London.", "Thanks", "Then London and Vancouver."]


@pytest.fixture
def tagger(trained):
    return trained[0].tagger


def test_a_threshold_trades_recall_for_precision(tagger, example):
    low, high = (evaluate(tagger, example / "test.tsv", threshold=p).overall for p in (0.05, 0.7))
    assert low.recall > high.recall > 0 and high.precision > low.precision
    assert all(span.score > 0.7 for p in tagger(TEXTS, threshold=0.7) for span in p.spans)
    with pytest.raises(LeaqiError, match="below 1"):
        tagger("Oban", threshold=35)


def test_a_pandas_column(tagger):
    table = pd.DataFrame({"text": [*TEXTS, None]}, index=[9, 7, 5, 3])
    assert tagger(table["text"]) == tagger([*TEXTS, ""])
    with pytest.raises(LeaqiError, match="the column"):
        tagger(table)


def test_a_data_frame_gains_columns(tagger):
    table = pd.DataFrame({"body": TEXTS, "tags": [1, 2, 3]}, index=[9, 9, 5])
    tagged = tag_table(tagger, table, "body")
    assert list(table) == ["body", "tags"] and tagged["input_tags"].tolist() == [1, 2, 3]
    assert tagged["spans"].tolist() == [p.to_json()["spans"] for p in tagger(TEXTS)]
    with pytest.raises(LeaqiError, match="no column 'text', only body, tags"):
        tag_table(tagger, table)


def test_a_data_set_whose_first_rows_have_no_spans(tagger):
    words = [[], ["the"], ["We", "met", "in", "London", "."]]
    splits = datasets.DatasetDict(test=datasets.Dataset.from_dict({"words": words}))
    tagged = tag_table(tagger, splits, "words", batch_size=1)["test"]
    assert tagged.column_names == ["input_words", "words", "tags", "spans"]
    assert [[span["text"] for span in row] for row in tagged["spans"]] == [[], [], ["London"]]
    streamed = tag_table(tagger, splits["test"].to_iterable_dataset(), "words", batch_size=1)
    assert list(streamed) == list(tagged)


@pytest.mark.parametrize("convert", [pa.table, dict, pd.DataFrame])
def test_a_batch_function_takes_each_of_rays_batch_formats(trained, tagger, convert):
    batch = convert({"text": np.array(TEXTS, object), "tags": np.arange(3)})
    rows = pa.table(BatchTagger(trained[1])(batch)).to_pylist()
    assert rows == [{"input_tags": i, **p.to_json()} for i, p in enumerate(tagger(TEXTS))]


def test_the_command_writes_a_table_with_keyphrases(trained, tagger, tmp_path):
    source, output = tmp_path / "in.parquet", tmp_path / "out.csv"
    pd.DataFrame({"id": [7, 8, 9], "text": TEXTS}).to_parquet(source)
    arguments = ["predict", trained[1], source, "--output", output, "--keyphrases", 1]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    table = pd.read_csv(output, converters={"keyphrases": json.loads})
    assert table["id"].tolist() == [7, 8, 9]
    found = [[phrase["text"] for phrase in row] for row in table["keyphrases"]]
    assert found == [[phrase.text for phrase in p.keyphrases(1)] for p in tagger(TEXTS)]
    assert len(found[2]) == 1


def test_a_used_tagger_can_be_sent_to_another_process(tagger):
    assert tagger(TEXTS) == pickle.loads(pickle.dumps(tagger))(TEXTS)


FORKING = """
import sys, datasets, torch
from leaqi_torch import Tagger, tag_table

torch.set_num_threads(2)
tagger, texts = Tagger.load(sys.argv[1], device="cpu"), ["We met in London. " * 200] * 4
here = [p.tags for p in tagger(texts)]
rows = datasets.Dataset.from_dict({"text": texts})
rows = rows.map(lambda row: {"tags": tagger(row["text"]).tags}, num_proc=2)
print(list(rows["tags"]) == here == list(tag_table(tagger, rows, num_proc=2)["tags"]))
"""


def test_datasets_map_in_several_processes(trained):
    command = [sys.executable, "-c", FORKING, trained[1]]
    assert subprocess.check_output(command, text=True, timeout=300).strip() == "True"


def test_spacy_sets_entities_and_keeps_earlier_ones(trained, tagger):
    nlp = spacy.blank("en")
    nlp.add_pipe("entity_ruler").add_patterns([{"label": "PORT", "pattern": "Vancouver"}])
    nlp.add_pipe("leaqi", config={"model": str(trained[1])})
    found = [[(span.text, span.label_) for span in doc.ents] for doc in nlp.pipe(TEXTS)]
    assert found[:2] == [[(span.text, span.label) for span in p.spans] for p in tagger(TEXTS[:2])]
    assert found[2] == [("London", "LOC"), ("Vancouver", "PORT")]
    assert nlp(TEXTS[0]).ents[-1].text == "London"


@pytest.fixture
def pipeline(trained):
    nlp = spacy.blank("en")
    nlp.add_pipe("leaqi", config={"model": str(trained[1])})
    return nlp


def test_spacy_leaves_blocked_tokens_and_marks_the_others_as_outside(pipeline):
    assert [token.ent_iob_ for token in pipeline(TEXTS[0])] == ["O", "O", "O", "B", "O"]
    doc = pipeline.make_doc(TEXTS[0])
    doc.set_ents([], blocked=[doc[3:4]], default="unmodified")
    assert [token.ent_iob_ for token in pipeline(doc)] == ["O", "O", "O", "B", "O"]
    assert doc.ents == ()


def test_spacy_reports_labels_and_scores(pipeline, tagger):
    assert pipeline.pipe_labels == {"leaqi": list(tagger.tagset.labels)}
    gold = {"entities": [(0, 2, "PER"), (10, 16, "LOC")]}
    scores = pipeline.evaluate([Example.from_dict(pipeline.make_doc(TEXTS[0]), gold)])
    assert (scores["ents_p"], scores["ents_r"]) == (1, 0.5)


def test_a_saved_spacy_pipeline_holds_its_tagger(trained, tmp_path):
    nlp, original = spacy.blank("en"), shutil.copytree(trained[1], tmp_path / "original")
    nlp.add_pipe("leaqi", "places", config={"model": str(original)})
    nlp.to_disk(tmp_path / "pipeline")
    data = nlp.to_bytes()
    shutil.rmtree(original)
    loaded = spacy.load((tmp_path / "pipeline").rename(tmp_path / "moved"))
    copy = type(loaded).from_config(loaded.config).from_bytes(data)
    for restored in loaded, copy:
        assert [span.text for span in restored(TEXTS[0]).ents] == ["London"]

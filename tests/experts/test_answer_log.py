import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from leaqi_torch.corpus import Corpus, TagSet
from leaqi_torch.errors import LeaqiError
from leaqi_torch.experts import Answer, AnswerLog, Kind

NORA, ELLIS = ["🚲", "Nora", "rode"], ["to", "Port", "Ellis"]
CORPUS = Corpus.from_sentences([NORA, ELLIS, NORA])
TAGSET = TagSet(("LOC", "PER"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "answers.sqlite"


@pytest.fixture
def log(path):
    with AnswerLog(path) as log:
        yield log


def standing(log, corpus=CORPUS, tagset=TAGSET):
    answers = log.answers(corpus, tagset)
    return list(zip(answers.positions.tolist(), tagset.names(answers.tags), strict=True))


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def test_answers_and_settings_come_back_in_order(path):
    with AnswerLog(path) as log:
        first = log.add(CORPUS, [Answer(np.int64(5), "I-LOC", Kind.ASKED, "O", np.float32(0.25))])
        second = log.add(CORPUS, [Answer(4, "B-LOC", Kind.VOLUNTEERED), Answer(0, None)])
        log.set_setting("labels", ["LOC"])
        log.set_setting("labels", ["LOC", "PER"])
    with AnswerLog(path) as log:
        answers = log.answers(CORPUS, TAGSET)
        assert standing(log) == [(5, "I-LOC"), (4, "B-LOC"), (0, None)]
        assert (log.get_setting("labels"), log.get_setting("seed", 7)) == (["LOC", "PER"], 7)
    assert answers.kinds.tolist() == ["asked", "volunteered", "skipped"]
    assert (answers.kinds == Kind.ASKED).sum() == 1
    assert answers.heuristic_tags.tolist() == [0, -1, -1]
    np.testing.assert_equal(answers.taste_probabilities, [0.25, np.nan, np.nan])
    assert answers.entries.tolist() == [first, second, second]


def test_empty_log(log):
    assert len(log.answers(CORPUS, TAGSET)) == 0
    assert log.undo() is None


def test_answers_survive_more_text_reordering_and_new_labels(log):
    log.add(CORPUS, [Answer(7, "B-PER"), Answer(4, "B-LOC"), Answer(1, "O")])
    grown = Corpus.from_sentences([["Nora"], NORA, [], NORA, ELLIS, NORA])
    tagset = TagSet(("DATE", "PER", "LOC"))
    assert standing(log, grown, tagset) == [(5, "B-PER"), (8, "B-LOC"), (2, "O")]
    assert sql(log.path, "SELECT text FROM texts") == [("🚲 Nora rode",), ("to Port Ellis",)]


def test_misfits_are_counted_and_kept(log):
    log.add(CORPUS, [Answer(i, tag) for i, tag in [(1, "B-PER"), (3, "O"), (4, "O"), (8, "O")]])
    other = Corpus.from_sentences([NORA, ["to", "Port Ellis"]])
    assert standing(log, other, TagSet(("LOC",))) == [(3, "O")]
    assert log.answers(other, TagSet(("LOC",))).misfits == 3
    assert len(log.answers(CORPUS, TAGSET)) == 4


def test_revise_and_undo_only_append(log):
    first = log.add(CORPUS, [Answer(4, "B-PER"), Answer(5, "I-PER")])
    second = log.add(CORPUS, [Answer(0, "O")])
    log.revise(first, CORPUS, [Answer(4, "O")])
    log.revise(np.int64(first), CORPUS, [Answer(4, "B-LOC")])
    assert standing(log) == [(4, "B-LOC"), (0, "O")]
    assert [log.undo(), log.undo()] == [first, first]
    assert standing(log) == [(4, "B-PER"), (5, "I-PER"), (0, "O")]
    assert log.undo(first) == first
    assert standing(log) == [(0, "O")]
    with pytest.raises(LeaqiError, match=f"no entry {first}"):
        log.revise(first, CORPUS, [])
    assert log.undo() == second
    assert sql(log.path, "SELECT count(*) FROM annotations") == [(5,)]


def test_a_corrected_query_stays_counted_and_a_skip_erases_nothing(log):
    log.add(CORPUS, [Answer(0, None), Answer(1, "O", heuristic_tag="B-LOC")])
    log.add(CORPUS, [Answer(1, "B-PER", Kind.VOLUNTEERED), Answer(0, "O", Kind.CHECK)])
    log.add(CORPUS, [Answer(1, "O", Kind.SKIPPED)])
    answers = log.answers(CORPUS, TAGSET)
    assert standing(log) == [(1, "B-PER"), (0, "O")]
    assert answers.kinds.tolist() == ["asked", "check"]
    assert answers.heuristic_tags.tolist() == [1, -1]


def test_a_failed_write_leaves_nothing(log):
    with pytest.raises(IndexError):
        log.add(CORPUS, [Answer(0, "O"), Answer(-1, "O")])
    assert log.undo() is None


def test_threads_share_a_log(log):
    with ThreadPoolExecutor(4) as pool:
        entries = list(pool.map(lambda i: log.add(CORPUS, [Answer(i, "O")]), range(9)))
    assert len(set(entries)) == 9
    assert sorted(standing(log)) == [(i, "O") for i in range(9)]


WRITER = """
import sys
from leaqi_torch.corpus import Corpus
from leaqi_torch.experts import Answer, AnswerLog

corpus, log = Corpus.from_sentences([["w"] * 100_000]), AnswerLog(sys.argv[1])
for i in range(0, len(corpus), 2):
    log.add(corpus, [Answer(i, "O"), Answer(i + 1, "O")])
    print(i + 2, flush=True)
"""


def test_a_second_process_is_refused_and_a_kill_loses_nothing(path):
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
        try:
            lines = [writer.stdout.readline() for _ in range(5)]
            with pytest.raises(LeaqiError, match=r"answers\.sqlite is in use"):
                AnswerLog(path)
        finally:
            writer.kill()
        acknowledged = max(map(int, lines + writer.stdout.read().split()))
    with AnswerLog(path) as log:
        answers = log.answers(Corpus.from_sentences([["w"] * 100_000]), TAGSET)
    assert len(answers) in (acknowledged, acknowledged + 2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:1],
        lambda data: data[:-10],
        lambda data: data[:8192],
        lambda data: data[:8192] + b"\xff" * 4096 + data[12288:],
        lambda data: b"word\tlabel\n" * 100,
    ],
)
def test_damaged_file_is_named_and_left_alone(log, damage):
    log.add(CORPUS, [Answer(0, "O")])
    log.close()
    damaged = damage(log.path.read_bytes())
    log.path.write_bytes(damaged)
    for _ in range(2):  # a failed opening does not keep the lock
        with pytest.raises(LeaqiError, match=r"answers\.sqlite is damaged"):
            AnswerLog(log.path)
    assert log.path.read_bytes() == damaged


def test_newer_or_foreign_files_are_refused(log, tmp_path):
    log.close()
    sql(log.path, "PRAGMA user_version = 99")
    with pytest.raises(LeaqiError, match=r"answers\.sqlite is an answer log of version 99"):
        AnswerLog(log.path)
    sql(tmp_path / "other.db", "CREATE TABLE t (x)")
    with pytest.raises(LeaqiError, match="not an answer log"):
        AnswerLog(tmp_path / "other.db")
    with pytest.raises(LeaqiError, match="Cannot use the answer log"):
        AnswerLog(log.path.parent)

"""One project under both commands."""

import itertools
import threading
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from leaqi_torch import Gazetteer, Learner, Tagger, project_labels, read_corpus, train
from leaqi_torch.corpus import NO_TAG
from leaqi_torch.experts import AnswerLog, CallableExpert, Kind
from leaqi_torch.storage.run_directory import RunDirectory

LABELS = ["LOC", "ORG", "PER"]
KILL_POINTS = ["archive_results", "update_state", "write_metrics"]


class Killed(BaseException):
    pass


def kill(*arguments, **options):
    raise Killed


def test_train_resumes_from_the_pages_state(
    open_project, small_corpus, complete_gazetteer, tmp_path
):
    text, directory = small_corpus.unlabelled(), tmp_path / "run"
    options = {"heuristics": [complete_gazetteer], "trust": 0.5, "answers": "span"}
    with open_project(text, labels=[*LABELS, "DATE"], **options) as tab:
        tab.answer_from_gold(small_corpus, 30)
        tab.mode = "check"
        tab.answer_from_gold(small_corpus, 2)
        page, reserved = tab.finish(), text.get_positions(tab.index.check_sentences)
    same = train(small_corpus, out=directory, resume=True, budget=30)
    assert same.metrics.audit == page.metrics.audit != []
    assert same.tagger(text.texts) == page.tagger(text.texts)
    assert (same.tagger.tagset, same.check) == (page.tagger.tagset, page.check)

    more = train(small_corpus, out=directory, resume=True, budget=10_000, strategy="dagger")
    sources = np.array([s for row in read_dataset(more.label_files[0]) for s in row["sources"]])
    with AnswerLog(directory / "answers.sqlite") as log:
        answers = log.answers(text, more.tagger.tagset)
    assert not np.isin(answers.positions[answers.kinds == Kind.ASKED], reserved).any()
    assert set(np.flatnonzero(sources == "model")) <= set(reserved)
    assert set(answers.who) == {"the page", "gold labels"}


def read_dataset(path):
    import datasets

    return datasets.load_from_disk(path)


def test_the_difference_classifiers_inputs_outlive_a_restart(open_project, small_corpus, gazetteer):
    text = small_corpus.unlabelled()
    with open_project(text, labels=LABELS, heuristics=[gazetteer]) as tab:
        asked = tab.answer_from_gold(small_corpus, 12)
        logged = [tab.index.labels.answers[position].confidence for position in asked]
    with open_project(text) as tab:
        assert tab.expert.offer.learner.labels.confidence[asked].tolist() == logged
    assert all(logged)


def test_finish_keeps_the_users_files_and_refreshes_its_own(open_project, ferries, tmp_path):
    directory, (path, options) = tmp_path / "run", ferries
    with open_project(path, **options) as tab:
        (directory / "labels.conll").write_text("mine")
        assert [file.name for file in tab.finish("columns").label_files] == [
            "labels",
            "labels-1.conll",
        ]
    (directory / "labels" / "notes.txt").write_text("mine")
    with open_project(path) as tab:
        tab.answer(tab.get_question(), (0, 8, "PER"))
        files = tab.finish("jsonl").label_files
    assert [file.name for file in files] == ["labels-1", "labels.jsonl", "labels-1.conll"]
    assert read_corpus(files[2]).tags == read_corpus(files[1]).tags
    assert (directory / "labels.conll").read_text() == (
        directory / "labels" / "notes.txt"
    ).read_text()

    before = files[1].read_bytes()
    with open_project(files[1]) as tab:
        assert tab.finish("jsonl").label_files[1].name == "labels-1.jsonl"
    assert files[1].read_bytes() == before


def test_a_stop_just_before_the_wake_event_is_cleared_is_not_lost(open_project, ferries):
    with open_project(ferries[0], **ferries[1]) as tab:
        expert, has_raced = tab.expert, threading.Event()

        def clear(original=expert._wake.clear):
            expert._is_cancelled = True
            original()
            has_raced.set()

        expert._wake.clear = clear
        expert.notify(1)
        assert has_raced.wait(120)
        tab.wait_until(lambda: not any(thread.is_alive() for thread in expert._threads))


def test_no_sequence_of_steps_loses_an_answer(open_project, encoder, tmp_path, monkeypatch):
    """Each line is a record, so a word is identified by its line and its index in it."""
    directories, taught = (tmp_path / f"project-{n}" for n in itertools.count()), set()
    original_names = ["A", "B", "C"]

    def build_lines(week):
        return [f"Ferry {week}x{n} left Oban" for n in range(20)]

    def tell(learner, positions, tags, original=Learner.tell, **options):
        original(learner, positions, tags, **options)
        corpus, labelled = learner.task.corpus, np.flatnonzero(learner.labels.tags != NO_TAG)
        taught.update(corpus.texts[record] for record in corpus.find_records(labelled))

    monkeypatch.setattr(Learner, "tell", tell)

    class ProjectMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            taught.clear()
            self.directory, self.text, self.week_count = next(directories), tmp_path / "text.txt", 1
            self.text.write_text("\n".join(build_lines(0)))
            self.labels, self.answers, self.history, self.tab = [*original_names], {}, [], None
            self.port_label, self.name_count = "A", 0
            index = self.open_tab().index
            self.reserved = {index.corpus.texts[s] for s in index.check_sentences}
            assert self.reserved

        def open_tab(self):
            """Always with the first command's label list and gazetteer."""
            if self.tab is None:
                options = {"labels": original_names, "heuristics": [Gazetteer({"Oban": "A"})]}
                self.page = open_project(self.text, out=self.directory, resume=True, **options)
                self.tab = self.page.__enter__()
            self.tab.wait_until_idle()
            return self.tab

        def teardown(self):
            if self.tab:
                self.page.__exit__(None, None, None)
            self.tab = None

        def post_label(self, card, label_index):
            index, label = card["asked"], self.labels[label_index % len(self.labels)]
            if card["kind"] == "asked":
                reply = self.tab.answer(card, (index, index + 1, label))
            else:
                reply = self.tab.revise(card["position"], (index, index + 1, label))
            word = card["text"], index
            self.history.append((reply["status"]["undo"], word, self.answers.get(word)))
            self.answers[word] = label

        def expect_renames(self, renames):
            self.labels = list(dict.fromkeys(renames.get(name, name) for name in self.labels))
            self.answers = {word: renames.get(name, name) for word, name in self.answers.items()}
            self.history = [(*step[:2], renames.get(step[2], step[2])) for step in self.history]
            self.port_label = renames.get(self.port_label, self.port_label)

        def create_name(self):
            self.name_count += 1
            return f"N{self.name_count}"

        @rule(label_index=st.integers(0, 2))
        def answer(self, label_index):
            self.post_label(self.open_tab().get_question(), label_index)

        @precondition(lambda self: self.history)
        @rule(label_index=st.integers(0, 2))
        def revise(self, label_index):
            (text, index), corpus = self.history[0][1], self.open_tab().index.corpus
            position = int(corpus.record_word_offsets[corpus.texts.index(text)]) + index
            self.post_label(self.tab.get_revision(position), label_index)

        @precondition(lambda self: self.history)
        @rule()
        def undo(self):
            entry, word, previous = self.history.pop()
            self.open_tab().post("undo", entry=entry)
            answers = self.answers | {word: previous}
            self.answers = {word: label for word, label in answers.items() if label is not None}

        @rule(merge=st.booleans(), reuse_name=st.booleans())
        def rename_on_the_page(self, merge, reuse_name):
            old, new = self.labels[0], self.labels[-1] if merge else self.create_name()
            self.open_tab().post("edit-label", old=old, name=new, description="")
            self.expect_renames({old: new})
            if reuse_name and old != new:
                self.tab.post("add-label", name=old, description="")
                self.labels.append(old)

        @precondition(lambda self: len(self.labels) > 1)
        @rule(is_swap=st.booleans(), kill_point=st.sampled_from([None, *KILL_POINTS]))
        def swap_or_chain(self, is_swap, kill_point):
            self.teardown()
            first, second = self.labels[:2]
            renames = {first: second, second: first if is_swap else self.create_name()}
            if kill_point:
                with pytest.MonkeyPatch.context() as patch, suppress(Killed):
                    patch.setattr(RunDirectory, kill_point, kill)
                    project_labels(self.directory, rename=renames)
                    return self.expect_renames(renames)
            project_labels(self.directory, rename=renames)
            return self.expect_renames(renames)

        @rule(only_new=st.booleans())
        def add_text(self, only_new):
            self.teardown()
            weeks = range(self.week_count * only_new, self.week_count + 1)
            self.week_count += 1
            self.text.write_text("\n".join(line for w in weeks[::-1] for line in build_lines(w)))

        @rule()
        def restart(self):
            self.teardown()
            assert self.open_tab().wait_until_idle()["answerCount"] == len(self.answers)

        @rule(extra_budget=st.integers(-2, 4))
        def train(self, extra_budget):
            def expert(question):
                for index in question.asked:
                    assert (question.text, index) not in self.answers
                    self.answers[question.text, index] = ""
                return ["O"] * len(question.asked)

            self.teardown()
            paid = len(self.answers)
            options = {"expert": CallableExpert(expert), "budget": max(0, paid + extra_budget)}
            run = train(self.text, out=self.directory, resume=True, encoder=encoder, **options)
            assert run.metrics.expert_queries == len(self.answers) == paid + max(0, extra_budget)

        @invariant()
        def check_answers_labels_and_reserved_sentences(self):
            index, found = self.open_tab().index, {}
            corpus = index.corpus
            for position, answer in index.labels.answers.items():
                (record,) = corpus.find_records(np.array([position]))
                if answer.kind is Kind.ASKED:
                    word = corpus.texts[record], position - corpus.record_word_offsets[record]
                    found[word] = answer.tag[2:]
            assert found == self.answers
            assert list(index.schema.descriptions) == self.labels
            assert self.tab.expert.session.data.heuristics[0].labels == (self.port_label,)
            if (self.directory / "tagger.json").exists():
                assert Tagger.load(self.directory).heuristics[0].labels == (self.port_label,)
            assert {corpus.texts[s] for s in index.check_sentences} == self.reserved
            assert taught >= {text for text, _ in self.answers}
            assert not taught & self.reserved

    quick = {"max_examples": 2, "stateful_step_count": 16, "deadline": None, "database": None}
    run_state_machine_as_test(
        ProjectMachine,
        settings=settings(derandomize=True, suppress_health_check=list(HealthCheck), **quick),
    )

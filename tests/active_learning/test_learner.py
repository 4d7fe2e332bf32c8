import numpy as np
import pytest
import torch
from synthetic import answer_questions

from leaqi_torch import Corpus, Features, LeaqiError, Problem, Settings, Tagger, TagSet
from leaqi_torch.active_learning.variance_reduction import select_informative
from leaqi_torch.corpus import NO_TAG
from leaqi_torch.heuristics import FunctionHeuristic, RandomHeuristic
from leaqi_torch.training.label_buffer import Origin, ReplayBuffer

SCHEDULES = pytest.mark.parametrize("schedule", ["pool", "stream"])


@pytest.fixture(scope="module")
def problem(small_corpus, encoder, gazetteer):
    features = Features(corpus=small_corpus, encoder=encoder)
    return Problem(features, TagSet.of(small_corpus), [gazetteer])


@pytest.fixture
def run_learner(problem, small_corpus):
    def run(budget, problem=problem, **choices):
        learner = problem.learner(Settings(**choices))
        return answer_questions(learner, problem.tagset.ids(small_corpus.tags), budget)

    return run


def get_questions(learner):
    return learner.labels.answered.positions.tolist()


@SCHEDULES
@pytest.mark.parametrize("strategy", ["leaqi", "active", "dagger"])
def test_the_budget_is_met_exactly(run_learner, schedule, strategy):
    for budget in 0, 1, 23:
        assert run_learner(budget, schedule=schedule, strategy=strategy).queries == budget


@SCHEDULES
def test_questions_depend_on_the_seed_and_not_on_how_they_are_taken(
    problem, run_learner, small_corpus, schedule
):
    gold = problem.tagset.ids(small_corpus.tags)
    learner = problem.learner(Settings(schedule=schedule))
    while learner.queries < 30:
        question = learner.ask(1)
        learner.tell(question, gold[question])
        if learner.queries == 11:
            learner.policy()
    assert get_questions(learner) == get_questions(run_learner(50, schedule=schedule))[:30]
    assert torch.equal(
        learner.policy().hidden_weight, run_learner(30, schedule=schedule).policy().hidden_weight
    )
    assert get_questions(learner) != get_questions(run_learner(30, schedule=schedule, seed=1))


@SCHEDULES
def test_dagger_asks_about_every_word_and_heuristic_about_none(
    problem, run_learner, small_corpus, schedule
):
    assert run_learner(None, schedule=schedule, strategy="dagger").queries == len(small_corpus)
    learner = run_learner(None, schedule=schedule, strategy="heuristic")
    assert learner.queries == 0
    assert (learner.labels.tags == problem.heuristic_ids).all()


def test_the_stream_saves_queries_by_trusting_and_is_mostly_right(
    problem, run_learner, small_corpus
):
    leaqi, active = (run_learner(None, schedule="stream", strategy=s) for s in ("leaqi", "active"))
    trusted = leaqi.labels.find_positions(Origin.HEURISTIC)
    assert leaqi.queries < 0.7 * active.queries < 0.7 * len(small_corpus)
    assert (leaqi.labels.tags == problem.tagset.ids(small_corpus.tags))[trusted].mean() > 0.9
    assert sum(row.trusted for row in leaqi.audit()) == len(trusted)


def test_the_stream_rolls_in_with_its_own_tags(problem, run_learner, small_corpus):
    learner = run_learner(None, schedule="stream", strategy="dagger")
    later = np.setdiff1d(np.arange(len(small_corpus)), small_corpus.sentence_offsets)
    gold_before = problem.tagset.ids(small_corpus.tags)[later - 1]
    assert 0.6 < (learner.labels.previous_tags[later] == gold_before).mean() < 1


@SCHEDULES
def test_the_saved_policy_has_learnt_what_follows_what(encoder, tmp_path, schedule):
    """Every word but the first has the same vector, so only the tag before tells its tag."""
    corpus, tagset = Corpus.from_sentences([["w"] * 7] * 40), TagSet(("A", "B"), spans=False)
    gold = (np.arange(len(corpus)) % 7 + np.arange(len(corpus)) // 7) % 2
    kinds = np.where(np.arange(len(corpus)) % 7 == 0, gold, 2)
    features = Features(corpus=corpus, encoder=encoder)
    vectors = features.get_vectors(features.corpus)
    vectors.copy_(torch.eye(vectors.shape[1])[kinds])
    problem = Problem(features, tagset)
    learner = problem.learner(Settings(strategy="dagger", schedule=schedule))
    answer_questions(learner, gold)
    problem.tagger(learner.policy(), learner.settings).save(tmp_path)
    tagged = Tagger.load(tmp_path, device="cpu").tag(corpus, vectors)
    assert tagged.corpus.tags == tagset.names(gold)


@SCHEDULES
def test_nothing_is_trusted_at_first_or_where_the_heuristic_abstains(
    problem, run_learner, schedule
):
    assert not run_learner(1, schedule=schedule).audit()
    knows_the = FunctionHeuristic(lambda words: ["O" if w.islower() else None for w in words])
    partial = Problem(problem.features, problem.tagset, [knows_the])
    learner = run_learner(150, partial, schedule=schedule, trust=0.6, heuristic_feature="none")
    trusted = learner.labels.find_positions(Origin.HEURISTIC)
    assert len(trusted)
    assert (partial.heuristic_ids[trusted] != NO_TAG).all()


def test_a_heuristic_that_never_fires_earns_no_bulk_trust(problem, run_learner):
    silent = FunctionHeuristic(lambda words: ["O"] * len(words))
    mute = Problem(problem.features, problem.tagset, [silent])
    learner = run_learner(120, mute, heuristic_feature="none")
    assert len(learner.labels.find_positions(Origin.HEURISTIC)) <= 30


def test_with_a_random_heuristic_the_pool_asks_what_active_does(problem, run_learner):
    noisy = Problem(problem.features, problem.tagset, [RandomHeuristic()])
    assert get_questions(run_learner(150, noisy)) == get_questions(
        run_learner(150, strategy="active")
    )


def test_active_ignores_the_heuristic_unless_asked(problem, run_learner):
    bare = Problem(problem.features, problem.tagset)
    without = get_questions(run_learner(20, bare, strategy="active"))
    assert get_questions(run_learner(20, strategy="active")) == without
    assert (
        get_questions(run_learner(20, strategy="active", heuristic_feature="portable")) != without
    )


def test_pool_tasting_has_a_bounded_share(run_learner):
    learner = run_learner(200, trust=0.5)
    tastes = np.isfinite(learner.labels.taste_probabilities[get_questions(learner)]).sum()
    assert 0 < tastes <= 0.15 * learner.queries


def test_sentence_asks_whole_sentences_and_grouping_reads_fewer(run_learner, small_corpus):
    def shown(learner):
        return np.unique(small_corpus.find_sentences(np.array(get_questions(learner))))

    whole = run_learner(60, strategy="sentence")
    assert set(small_corpus.get_positions(shown(whole))) - set(get_questions(whole)) <= set(
        small_corpus.get_positions(small_corpus.find_sentences(np.array(get_questions(whole)[-1:])))
    )
    assert len(shown(run_learner(60, questions_per_sentence=4))) < 0.6 * len(shown(run_learner(60)))


def test_questions_spread_over_sentences_and_words(run_learner, small_corpus):
    asked = np.array(get_questions(run_learner(60)))
    assert len({small_corpus.words[i] for i in asked}) > 45
    assert len(set(small_corpus.find_sentences(asked))) > 35


def test_skipped_and_given_words_cost_nothing_and_are_not_asked(problem):
    learner = problem.learner(Settings())
    first = learner.ask()
    learner.tell(first[:2], np.array([NO_TAG, NO_TAG]))
    learner.tell(first[2:], np.zeros(len(first) - 2, dtype=np.int64), asked=False)
    assert learner.queries == 0
    assert not np.isin(learner.ask(), first).any()


def test_answers_may_come_as_lists(problem):
    learner = problem.learner(Settings())
    asked = learner.ask(4).tolist()
    learner.tell(asked, [0, 1, 3, None])
    assert learner.labels.tags[asked].tolist() == [0, 1, 3, NO_TAG]
    assert learner.queries == 3


@pytest.mark.parametrize(
    ("positions", "tags"),
    [
        ([0], [99]),
        ([0], [-2]),
        ([0], ["O"]),
        ([0], [1.5]),
        ([0], [True]),
        ([-1], [0]),
        ([None], [0]),
        ([0, 1], [0]),
    ],
)
def test_bad_answers_are_refused_and_change_nothing(problem, positions, tags):
    learner = problem.learner(Settings())
    with pytest.raises(LeaqiError):
        learner.tell(positions, tags)
    assert (learner.labels.tags == NO_TAG).all()


def test_replay_is_bounded_and_favours_new_labels():
    buffer, random = ReplayBuffer(1000), np.random.default_rng(0)
    buffer.add(np.arange(900))
    buffer.sample(50, random)
    buffer.add(np.array([950, 3, 951, 950]))
    replayed = buffer.sample(50, random).tolist()
    assert len(set(replayed)) == len(replayed) == 50
    assert {950, 951} <= set(replayed)


def test_greedy_picks_equal_recomputing_the_covariance():
    random = np.random.default_rng(0)
    points, uncertainty = random.normal(size=(40, 12)), random.random(40)
    covariance, own = points @ points.T / 12, np.arange(40)
    picks = select_informative(
        torch.tensor(covariance).float(), uncertainty, own, own, count=8, group_size=1, noise=0.3
    ).tolist()
    for step, pick in enumerate(picks):
        variance = covariance.diagonal() + 0.3
        gain = uncertainty * (covariance**2 @ uncertainty) / variance
        gain[picks[:step]] = 0
        assert pick == gain.argmax()
        covariance = covariance - np.outer(covariance[pick], covariance[pick]) / variance[pick]


def test_picks_stay_distinct_when_every_word_is_the_same():
    same = np.zeros(400, dtype=np.int64)
    picks = select_informative(
        torch.eye(400), np.ones(400), same, same, count=400, group_size=1, noise=0.3
    )
    assert sorted(picks) == list(range(400))


def test_a_budget_beyond_the_corpus_ends_with_it(small_corpus, encoder):
    corpus = small_corpus.select(range(3))
    problem = Problem(Features(corpus=corpus, encoder=encoder), TagSet.of(corpus))
    learner = problem.learner(Settings(strategy="active"))
    assert answer_questions(learner, problem.tagset.ids(corpus.tags), 1000).queries == len(corpus)

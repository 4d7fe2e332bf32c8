import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from leaqi_torch.modeling.threads import map_parallel, prefetch


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_results_keep_their_order_and_the_threads_are_given_back():
    results = list(map_parallel(lambda i: (i, torch.get_num_threads()), range(20)))
    assert results == [(i, 1) for i in range(20)]
    with ThreadPoolExecutor(1) as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this PyTorch has no MKL")
def test_mkl_is_limited_too():
    def mkl_threads(_):
        return re.search(r"mkl_get_max_threads\(\) : (\d+)", torch.__config__.parallel_info())[1]

    before = mkl_threads(0)
    assert set(map_parallel(mkl_threads, range(20))) == {"1"}
    assert mkl_threads(0) == before


def test_a_thread_that_starts_meanwhile_keeps_the_usual_count():
    for _ in map_parallel(abs, range(20)):
        with ThreadPoolExecutor(1) as newcomer:
            assert newcomer.submit(torch.get_num_threads).result() == 2


def test_a_failure_stops_the_work():
    started, before = [], threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(map_parallel(lambda i: started.append(i) or 1 / i, range(1000)))
    assert len(started) < 10
    assert threading.active_count() <= before


def test_the_next_item_is_made_meanwhile_and_its_failure_waits_its_turn():
    reached = threading.Event()

    def items():
        yield 0
        reached.set()
        raise KeyError

    ahead = prefetch(items())
    assert next(ahead) == 0
    assert reached.wait(60)
    with pytest.raises(KeyError):
        next(ahead)


def test_texts_in_many_batches_get_the_tags_of_one(trained, small_corpus, monkeypatch):
    tagger, texts = trained[0].tagger, [None, *small_corpus.texts[:30], "to Oban " * 200, ""]
    whole = tagger(texts)
    monkeypatch.setattr("leaqi_torch.tagger._CPU_BATCH_WORDS", 50)
    assert [record[:3] for record in tagger(texts)] == [record[:3] for record in whole]


def test_features_equal_those_of_one_thread(encoder, example_corpus):
    together = encoder.encode(example_corpus)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    torch.testing.assert_close(together, encoder.encode(example_corpus))

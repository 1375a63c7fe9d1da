import threading
import weakref

import pytest

from teletensor_server.frontends.call_threads import CallThreads
from tests.support.workers import eventually


def test_each_call_gets_a_thread_at_once_and_idle_threads_end():
    pool, together = CallThreads("test", idle_seconds=0.01), threading.Barrier(50)

    def call():
        together.wait(20)
        return threading.current_thread()

    threads = {each.result() for each in [pool.submit(call) for _ in range(50)]}
    assert len(threads) == 50
    eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_no_call_is_lost_to_a_thread_that_is_ending():
    pool = CallThreads("test", idle_seconds=1e-5)
    for number in range(2000):
        assert pool.submit(abs, -number).result(20) == number


def test_a_call_gives_its_error():
    with pytest.raises(ValueError, match="invalid literal"):
        CallThreads("test").submit(int, "x").result(20)


def test_an_idle_thread_keeps_nothing_of_its_call():
    argument = threading.Event()
    reference = weakref.ref(argument)
    CallThreads("test", idle_seconds=60).submit(id, argument).result(20)
    del argument
    eventually(lambda: reference() is None)

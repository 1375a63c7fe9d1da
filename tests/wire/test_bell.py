import threading

from teletensor._wire.bell import Bell


def test_a_ring_is_kept_for_one_wait():
    bell = Bell()
    bell.ring()
    bell.ring()
    assert [bell.wait(0), bell.wait(0)] == [True, False]


def test_a_ring_from_another_thread_ends_a_wait():
    bell, done = Bell(), []
    threading.Timer(0.01, lambda: (done.append(True), bell.ring())).start()
    assert bell.wait()
    assert done


def test_a_wait_with_no_time_left_returns():
    bell = Bell()
    for seconds in [1e-7, 1e-6, 0, -1] * 200:
        bell.ring()
        assert [bell.wait(seconds), bell.wait(seconds)] == [True, False]

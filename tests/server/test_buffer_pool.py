import time
import weakref

from teletensor_server.state.memory.buffer_pool import Spares

SIZE = 2 << 20


def owner(spares, size=SIZE, limit=0):
    """A weak reference to the memory of a tensor that is freed at once."""
    return weakref.ref(spares.take(size, limit).base)


def test_only_a_size_that_comes_again_is_kept_and_not_for_long():
    spares = Spares()
    first, second, third = (owner(spares) for _ in range(3))
    assert first() is None and second() is third() is not None
    spares.expire(time.monotonic())
    assert second() is not None
    spares.expire(time.monotonic() + 60)
    assert second() is None


def test_a_view_keeps_its_memory_from_being_reused():
    spares = Spares()
    owner(spares)
    view = spares.take(SIZE, 0)[5:9].data
    assert spares.take(SIZE, 0).base is not view.obj.base


def test_it_keeps_a_small_part_of_the_limit():
    spares = Spares()
    kept = [owner(spares, size, limit=20 * SIZE) for size in [SIZE, SIZE + 1, SIZE + 2] * 2]
    assert [each() is not None for each in kept] == [False] * 4 + [True] * 2

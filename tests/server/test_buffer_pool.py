import time
import weakref

from teletensor_server.state.memory.buffer_pool import BufferPool

SIZE = 2 << 20


def owner(buffer_pool, size=SIZE, limit=0):
    """A weak reference to the memory of a tensor that is freed at once."""
    return weakref.ref(buffer_pool.take(size, limit).base)


def test_only_a_size_that_comes_again_is_kept_and_not_for_long():
    buffer_pool = BufferPool()
    first, second, third = (owner(buffer_pool) for _ in range(3))
    assert first() is None and second() is third() is not None
    buffer_pool.expire(time.monotonic())
    assert second() is not None
    buffer_pool.expire(time.monotonic() + 60)
    assert second() is None


def test_a_view_keeps_its_memory_from_being_reused():
    buffer_pool = BufferPool()
    owner(buffer_pool)
    view = buffer_pool.take(SIZE, 0)[5:9].data
    assert buffer_pool.take(SIZE, 0).base is not view.obj.base


def test_it_keeps_a_small_part_of_the_limit():
    buffer_pool = BufferPool()
    kept = [owner(buffer_pool, size, limit=20 * SIZE) for size in [SIZE, SIZE + 1, SIZE + 2] * 2]
    assert [each() is not None for each in kept] == [False] * 4 + [True] * 2

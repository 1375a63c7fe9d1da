"""One sequence of ids for handles, ops, executors and requests. A lower id was queued earlier."""

import itertools

_ids = itertools.count(1)
new_id = _ids.__next__


def new_ids(count: int) -> list[int]:
    """Consecutive ids. No Python code runs in between, so no other thread can take one."""
    return list(itertools.islice(_ids, count))

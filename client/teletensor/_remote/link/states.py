"""The states of a link, and the one table of how it moves between them.

A link starts CONNECTED, since its worker has just opened a context. When a stream breaks, the link
is RECONNECTING until another one works, and nothing is lost. If the worker says that the context is
gone, the link is LOST. It stays so until the program has work for that worker, and is then
REOPENING a context. ENDED is final.

The state is for those who wait: it tells them whether to go on, and what to raise if not.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from teletensor._wire.errors import Error


class State(Enum):
    CONNECTED = auto()  # A stream is working.
    RECONNECTING = auto()  # The context should still be there, but no stream has shown that.
    REFUSED = auto()  # The worker answers, and does not accept our token.
    STALLED = auto()  # Streams break at the same batch, which is held back until someone waits.
    LOST = auto()  # The context is gone, and there is no work for a new one.
    REOPENING = auto()  # The context is gone, and we are asking for a new one.
    REOPEN_REFUSED = auto()  # The worker answers, and will not open one.
    ENDED = auto()  # Closed, removed, or broken for good.


class Event(Enum):
    WORKS = auto()  # A stream has shown that it works.
    BREAK = auto()  # A stream, or a call to open a context, has failed.
    REFUSAL = auto()  # The worker has turned one of those down.
    STALL = auto()  # Too many streams in a row have got nothing through.
    WAIT = auto()  # The program is waiting for this worker.
    LOSS = auto()  # The worker says that it has no such context. That first BREAKs the stream.
    WORK = auto()  # There is something for a new context to do.
    OPENED = auto()  # The worker has made a new context.
    END = auto()


_OPEN_ENDS = {
    Event.OPENED: State.RECONNECTING,
    Event.BREAK: State.REOPENING,
    Event.REFUSAL: State.REOPEN_REFUSED,
}

# Besides these, END leads from every state to ENDED.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.CONNECTED: {Event.BREAK: State.RECONNECTING, Event.REFUSAL: State.REFUSED},
    State.RECONNECTING: {
        Event.WORKS: State.CONNECTED,
        Event.BREAK: State.RECONNECTING,
        Event.REFUSAL: State.REFUSED,
        Event.STALL: State.STALLED,
        Event.LOSS: State.LOST,
    },
    State.REFUSED: {
        Event.WORKS: State.CONNECTED,
        Event.BREAK: State.RECONNECTING,
        Event.REFUSAL: State.REFUSED,
    },
    State.STALLED: {
        Event.WORKS: State.CONNECTED,
        Event.WAIT: State.RECONNECTING,
        Event.BREAK: State.STALLED,
        Event.STALL: State.STALLED,
        Event.REFUSAL: State.REFUSED,
        Event.LOSS: State.LOST,
    },
    State.LOST: {Event.WORK: State.REOPENING},
    State.REOPENING: _OPEN_ENDS,
    State.REOPEN_REFUSED: _OPEN_ENDS,
    State.ENDED: {},
}

# The program's threads send these, and so may be a moment late. Where the table has no entry for
# one, it changes nothing.
_HINTS = (Event.WAIT, Event.WORK)

WITHOUT_CONTEXT = frozenset({State.LOST, State.REOPENING, State.REOPEN_REFUSED})


class Fault(NamedTuple):
    """Why a link is not connected."""

    reason: str
    refusal: type[Error] | None = None  # What to raise, if the worker itself said no.
    silent_seconds: float = 0  # How long the worker had been silent when this was noticed.
    is_about_size: bool = False  # The refusal is a proxy's, and only of one batch.


class Status(NamedTuple):
    """A state and its cause. It is replaced whole, so that readers need no lock."""

    state: State
    fault: Fault | None = None  # Set unless it is CONNECTED or ENDED.
    error: Callable[[], Error] | None = None  # Once it has ENDED: makes the error for any use.

    def after(
        self, event: Event, fault: Fault | None = None, error: Callable[[], Error] | None = None
    ) -> "Status":
        """The status that `event` leads to. It keeps its fault unless it is given another."""
        if event is Event.END:
            return Status(State.ENDED, error=error)
        state = TRANSITIONS[self.state].get(event)
        if state is None:
            if self.state is State.ENDED or event in _HINTS:
                return self
            raise AssertionError(f"a link that is {self.state.name} cannot take {event.name}")
        return Status(state, None if state is State.CONNECTED else fault or self.fault)

"""Keeps an engine running. It has one thread and never starts gRPC, so it is safe to fork."""

import itertools
import logging
import math
import os
import secrets
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from teletensor._wire.errors import Error, FailedPreconditionError, InvalidArgumentError
from teletensor_server.daemon.channel import Channel
from teletensor_server.daemon.engine_process import EngineSetup, run_engine
from teletensor_server.daemon.logs import divert_stderr, start_logging
from teletensor_server.daemon.ports import remove_stale_socket, reserve
from teletensor_server.daemon.scratch import scratch_folder
from teletensor_server.durable.folder import claimed
from teletensor_server.policy.access import Access, read_tokens
from teletensor_server.policy.descriptors import raise_limit
from teletensor_server.policy.limits import FINAL_SNAPSHOT_SECONDS
from teletensor_server.policy.settings import Settings
from teletensor_server.policy.sources import early_log_format, read_settings
from teletensor_server.state.journal import Death, Journal, Life

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30
_EXIT_SECONDS = 5  # Beyond the grace period. Then the engine is killed.
_MAX_DEATHS = 64
_MOST_FIRST_ENGINES = 10
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGCHLD)


def serve(arguments: Sequence[str], check_installed: Callable[[], None]) -> None:
    """Runs `teletensor serve` until a signal comes, or the parent ends.

    `check_installed` raises if a package that the worker needs is missing.
    """
    log_format = early_log_format(arguments, os.environ)
    try:
        settings, parent, warnings = read_settings(arguments, os.environ)
        start_logging(log_format := settings.log_format)
        check_installed()
        for warning in warnings:
            _log.warning("%s", warning)
        _serve(settings, parent)
    except Error as error:
        if log_format != "json":
            raise
        start_logging(log_format)
        _log.error("%s", error)
        sys.exit(1)


def _serve(settings: Settings, parent: int | None) -> None:
    raise_limit()
    access = Access(settings)
    if access.tokens == {}:
        raise InvalidArgumentError(f"the token file {settings.token_file} has no tokens")
    with ExitStack() as stack:
        if settings.state_dir is not None:
            stack.enter_context(claimed(settings.state_dir))
        address = reserve(settings.listen, stack)
        http = settings.http and reserve(settings.http, stack)
        if http is not None:
            _log.info("status page on %s://%s/", "https" if access.tls else "http", http)
        stock = settings.tf_listen and reserve(settings.tf_listen, stack)
        if stock and (settings.has_tokens or settings.tls_cert or not stock.is_loopback):
            _log.warning("anyone who reaches %s is let in, with no token and no TLS", stock)
        if warning := exposure(settings):
            _log.warning("%s", warning)
        data = settings.data_address and reserve(settings.data_address, stack, " for --data-listen")
        if data is not None:
            _log.info("data port on %s", data)
        elif settings.data_listen:
            _log.warning("--data-listen is ignored, as --no-data-port is set")
        scratch = stack.enter_context(scratch_folder())
        setup = EngineSetup(settings, access, address, data, http, stock, scratch)
        _Supervisor(setup, parent).run()


def exposure(settings: Settings) -> str | None:
    """Returns a warning about who can reach or overhear the worker, if one is due."""
    exposed = [each for each in (settings.listen, settings.http) if each and not each.is_loopback]
    if not exposed:
        return None
    if not (settings.has_tokens or settings.tls_client_ca):
        return f"anyone who reaches {exposed[0]} is let in"
    if settings.tls_cert is None:
        return "without TLS, tokens and tensors cross the network in the clear: use --tls-cert"
    return None


class _Child:
    """One run of the engine. Making it forks the process."""

    def __init__(self, setup: EngineSetup, life: Life) -> None:
        self.life = life
        self.ready = False
        self.failure: str | None = None  # Why it could not start.
        self.status: int | None = None
        ours, theirs = socket.socketpair()
        self.output, printed = os.pipe()
        self._unread = b""
        sys.stdout.flush()
        # Until the child has its own handlers, a signal for it would be taken for one of ours.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        self.pid = os.fork()
        if self.pid == 0:
            ours.close()
            os.close(self.output)
            divert_stderr(printed)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            run_engine(setup, life, Channel(theirs))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        theirs.close()
        os.close(printed)
        os.set_blocking(self.output, False)
        self.channel = Channel(ours)

    def poll(self) -> None:
        """Takes in the engine's output and messages, and sets `status` if it has ended."""
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        self._log_output(last=bool(pid))
        for message in self.channel.receive():
            self.ready |= "ready" in message
            self.failure = message.get("failed")
        if pid:
            self.status = os.waitstatus_to_exitcode(status)
            self.channel.socket.close()
            os.close(self.output)

    def _log_output(self, *, last: bool) -> None:
        """Logs what the engine has printed, line by line. If it is the `last`, a part line too.

        What C code prints, as when a kernel aborts, is in no format and may quote a client.
        """
        with suppress(BlockingIOError):
            self._unread += os.read(self.output, 1 << 20)
        if last:
            self._unread += b"\n"
        *lines, self._unread = self._unread.split(b"\n")
        for line in filter(None, lines):
            _log.warning("engine: %s", line.decode(errors="replace"))

    def kill(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    @property
    def cause(self) -> str:
        """How the engine ended, as words to follow "the engine"."""
        if self.status is None or self.status >= 0:
            return f"exited with status {self.status}"
        hint = " (perhaps for want of memory)" if self.status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-self.status).name}{hint}"


class _Supervisor:
    """Starts one engine after another, and answers signals, until the worker is to stop."""

    def __init__(self, setup: EngineSetup, parent: int | None) -> None:
        self._setup = setup
        self._parent = parent
        self._deaths: dict[int, Death] = {}
        self._restarts = 0
        self._announced = False  # An engine has been ready, and the address has been printed.
        self._deadline = math.inf  # For the engine to have stopped by. 0 kills it at once.
        self._child: _Child | None = None
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        for number in _SIGNALS:
            signal.signal(number, lambda *_: None)

    def run(self) -> None:
        """Keeps an engine running. It raises if the first one cannot start."""
        pause = 0.0
        for number in itertools.count(1):
            life = Life(secrets.randbits(64), Journal(), self._restarts, dict(self._deaths))
            remove_stale_socket(self._setup.address)
            child = self._child = _Child(self._setup, life)
            try:
                self._watch(child)
            finally:
                child.kill()
                self._child = None
            if self._deadline < math.inf or child.status == 0:
                return
            # It may have been one context that killed it, which a later engine will leave out.
            may_recover = self._setup.settings.state_dir and (child.status or 0) < 0
            if not (self._announced or (may_recover and number < _MOST_FIRST_ENGINES)):
                raise FailedPreconditionError(child.failure or f"the engine {child.cause}")
            self._record_death(child)
            pause = 0 if child.ready else min(2 * pause + 1, _LONGEST_PAUSE_SECONDS)
            resume = time.monotonic() + pause
            while time.monotonic() < resume:
                self._wait([])
                if self._deadline < math.inf:
                    return

    def _watch(self, child: _Child) -> None:
        """Waits until the engine ends or its deadline passes, and announces when it is ready."""
        while child.status is None and time.monotonic() < self._deadline:
            self._wait([] if child.channel.closed else [child.channel.socket, child.output])
            was_ready = child.ready
            child.poll()
            if child.ready and not self._announced:
                self._announced = True
                if self._setup.stock is not None:
                    print(f"tensorflow protocol on {self._setup.stock}")
                print(f"listening on {self._setup.address}", flush=True)
            elif child.ready and not was_ready:
                _log.info("a new engine is serving")

    def _record_death(self, child: _Child) -> None:
        """Logs how an engine ended, and keeps that for the next one to tell its clients."""
        if not child.ready:
            _log.error("a new engine could not start: %s", child.failure or f"it {child.cause}")
            return
        death = self._deaths[child.life.incarnation] = Death(
            child.cause, child.life.journal.running()
        )
        if len(self._deaths) > _MAX_DEATHS:
            del self._deaths[next(iter(self._deaths))]
        self._restarts += 1
        loss = "" if self._setup.settings.state_dir else ", and its tensors are lost"
        _log.error("the engine %s%s; starting another", death.cause, loss)
        for each in death.running[:16]:
            _log.error("it was running %s, for %s", each, each.owner)

    def _wait(self, others: list[socket.socket | int]) -> None:
        """Waits one tick at most for a signal or for `others`, and handles any signals."""
        readable, _, _ = select.select([self._signals, *others], [], [], _TICK_SECONDS)
        if self._signals in readable:
            for number in self._signals.recv(256):
                self._handle_signal(signal.Signals(number))
        # PR_SET_PDEATHSIG would fire when the parent's *thread* ends.
        if self._parent is not None and os.getppid() != self._parent:
            self._deadline = 0

    def _handle_signal(self, received: signal.Signals) -> None:
        child = self._child
        if received == signal.SIGHUP:
            self._reload_tokens()
        elif received == signal.SIGCHLD:
            pass  # It only ends the wait.
        elif received == signal.SIGQUIT or child is None or not child.ready:
            self._deadline = 0
        elif self._deadline == math.inf:
            settings = self._setup.settings
            saving = FINAL_SNAPSHOT_SECONDS if settings.state_dir else 0
            self._deadline = time.monotonic() + settings.grace + saving + _EXIT_SECONDS
            child.channel.send(stop=received.name)
        elif received == signal.SIGINT:  # A second Ctrl-C.
            self._deadline = 0

    def _reload_tokens(self) -> None:
        if self._setup.settings.token_file is None:
            _log.info("SIGHUP: there is no --token-file to read again")
            return
        try:
            tokens = self._setup.access.tokens = read_tokens(self._setup.settings)
        except Error as error:
            _log.error("SIGHUP: the tokens stay as they were: %s", error)
            return
        if self._child is not None:
            self._child.channel.send(tokens=tokens)
        _log.info("SIGHUP: reloaded the tokens, of %d names", len(set((tokens or {}).values())))

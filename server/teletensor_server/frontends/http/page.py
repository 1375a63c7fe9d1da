"""The status page. Every text goes through `_tag`, which escapes it."""

import base64
import hashlib
import html
import os
import time
from collections.abc import Iterable, Sequence
from importlib import resources

from teletensor._wire import worker_pb2 as pb
from teletensor._wire.protocol import RELEASE
from teletensor._wire.summary import format_bytes, printable
from teletensor_server.policy.access import Caller
from teletensor_server.state.activity import HISTORY_SECONDS
from teletensor_server.state.context import Context
from teletensor_server.state.worker import Worker

_STYLE, _SCRIPT = (
    resources.files(__package__).joinpath(name).read_text() for name in ("page.css", "page.js")
)
_MAX_ROWS = 100
_MAX_ERRORS = 20


def _source(text: str) -> str:
    """Returns the hash by which the content security policy allows an inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_source(_STYLE)}; script-src {_source(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


class _Markup(str):
    """Text that is HTML already."""


def _tag(name: str, *children: object, **attributes: object) -> _Markup:
    """Makes an HTML element. Its attributes are escaped, and so is any child that is not markup."""
    given = "".join(
        f' {key.rstrip("_")}="{html.escape(str(value))}"' for key, value in attributes.items()
    )
    inner = "".join(
        each if isinstance(each, _Markup) else html.escape(printable(str(each), 600))
        for each in children
    )
    return _Markup(f"<{name}{given}>{inner}</{name}>")


def render(worker: Worker, caller: Caller, title: str) -> str:
    """Returns the page's HTML, with only the contexts and errors that `caller` may see."""
    contexts = worker.contexts()
    restarts = f" · {worker.life.restarts} restarts" if worker.life.restarts else ""
    main = _tag(
        "main",
        _tag("h1", f"Teletensor worker {title}"),
        _tag(
            "p",
            _tag("b", "stopping", class_="bad")
            if worker.stopping
            else _tag("b", "serving", class_="good"),
            f" · up {_span(worker.uptime)}{restarts} · pid {os.getpid()} · version {RELEASE}",
            f" · TensorFlow {worker.engine.version} · ",
            _tag("a", "metrics", href="metrics"),
            class_="faint",
        ),
        _tag("div", *_cards(worker, contexts), class_="cards"),
        _contexts(contexts, caller),
        _errors(worker, caller),
    )
    stale = _tag("p", "The worker is not answering. This is its last state.", id="stale", hidden="")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><link rel="icon" href="data:,">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{_tag('title', f'Teletensor {title}')}<style>{_STYLE}</style>"
        f"<body>{stale}{main}<script>{_SCRIPT}</script></body></html>"
    )


def _section(title: str, *content: object) -> _Markup:
    return _tag("section", _tag("h2", title), *content)


def _cards(worker: Worker, contexts: list[Context]) -> list[_Markup]:
    handles = f"{sum(each.handles.count for each in contexts):,} handles"
    host = _memory("Memory", worker.memory.used, worker.max_memory, handles, id="memory")
    gpus = (_memory(x.device, x.used_bytes, x.limit, x.model) for x in worker.gpu_statuses())
    state = worker.state_status()
    return [_ops(worker), host, *gpus, *([_state(state)] if state else []), _devices(worker)]


def _state(state: pb.StateStatus) -> _Markup:
    limit = f" of {format_bytes(state.max_disk)}" if state.max_disk else ""
    snapshot = "no snapshot yet"
    if state.HasField("snapshot_age_seconds"):
        snapshot = f"last snapshot {_span(state.snapshot_age_seconds)} ago"
    problem = f"{_span(state.problem_age_seconds)} ago, {state.problem}"
    return _section(
        "Spilled",
        _tag("p", format_bytes(state.spilled_bytes), class_="figure", id="spilled"),
        _tag("p", f"{format_bytes(state.disk_bytes)}{limit} on disk · {snapshot}", class_="faint"),
        _tag("p", "recovering from a restart", class_="bad") if state.recovering else "",
        _tag("p", problem, class_="bad") if state.problem else "",
    )


def _ops(worker: Worker) -> _Markup:
    ops = worker.activity.ops
    history = ops.history
    peak = max(history, default=0)
    points = " ".join(
        f"{x},{38 - 36 * rate / (peak or 1):.1f}"
        for x, rate in enumerate(history, HISTORY_SECONDS + 1 - len(history))
    )
    box = {"viewBox": f"0 0 {HISTORY_SECONDS} 40", "preserveAspectRatio": "none"}
    return _section(
        "Ops a second",
        _tag("p", f"{ops.per_second:,.0f}", class_="figure", id="rate"),
        _tag("svg", _tag("polyline", points=points), **box),
        _tag("p", f"peak {peak:,.0f} · {ops.total:,} in all", class_="faint"),
    )


def _memory(title: str, used: int, limit: int, remark: str, **figure: str) -> _Markup:
    share = f"of {format_bytes(limit)}" if limit else "with no limit"
    return _section(
        title,
        _tag("p", format_bytes(used), class_="figure", **figure),
        _tag("progress", value=used, max=limit) if limit else "",
        _tag("p", f"{share} · {remark}", class_="faint"),
    )


def _devices(worker: Worker) -> _Markup:
    names = worker.engine.device_names
    return _section(
        "Devices",
        _tag("p", len(names), class_="figure"),
        _tag("p", " ".join(names), class_="faint"),
        _tag("p", worker.gpu_problem, class_="bad") if worker.gpu_problem else "",
    )


def _contexts(contexts: list[Context], caller: Caller) -> _Markup:
    shown = [each for each in contexts if caller.may_see(each.identity.user)]
    shown = sorted(shown, key=lambda each: -each.meter.account.own.used)[:_MAX_ROWS]
    rows = [
        (
            each.identity.number,
            each.identity.user,
            each.identity.client,
            "connected" if each.connected else f"gone for {_span(each.lease.silence)}",
            format_bytes(each.meter.account.own.used),
            f"{each.handles.count:,}",
            f"{each.ops.per_second:,.0f}",
            f"{sum(len(executor.queue) for executor in list(each.executors.values())):,}",
        )
        for each in shown
    ]
    columns = {"context": "", "user": "", "client": "text", "state": ""}
    columns |= dict.fromkeys(("memory", "handles", "ops/s", "queued"), "number")
    hidden = len(contexts) - len(shown)
    note = _tag("p", f"{hidden} more are not shown to {caller.name}.", class_="faint")
    return _section(f"Contexts ({len(contexts)})", _table(columns, rows), note if hidden else "")


def _errors(worker: Worker, caller: Caller) -> _Markup:
    errors = [each for each in worker.activity.recent_errors() if caller.may_see(each.user)]
    rows = [
        (
            f"{_span(time.time() - each.time)} ago",
            f"{each.context} of {each.user}",
            _tag("span", each.kind, class_="bad"),
            f"{each.op}: {each.message}",
            each.site,
        )
        for each in errors[:_MAX_ERRORS]
    ]
    columns = {"when": "", "context": "", "error": "", "message": "text", "queued at": "text"}
    return _section("Recent errors", _table(columns, rows))


def _table(columns: dict[str, str], rows: Sequence[Iterable[object]]) -> _Markup:
    """Makes a table. `columns` maps each heading to the CSS class of its cells."""

    def row(name: str, cells: Iterable[object]) -> _Markup:
        pairs = zip(cells, columns.values(), strict=True)
        return _tag("tr", *(_tag(name, cell, class_=kind) for cell, kind in pairs))

    if not rows:
        return _tag("p", "None.", class_="faint")
    return _tag("table", row("th", columns), *(row("td", cells) for cells in rows))


def _span(seconds: float) -> str:
    """Formats a length of time in the largest unit of which it has at least two."""
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"

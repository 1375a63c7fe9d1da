"""Writes the worker's log to stderr, as text or as JSON."""

import datetime
import json
import logging
import os

from teletensor._wire.summary import printable

_FIELDS = ("context", "user")
_MAX_MESSAGE = 2000


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Formats a record as one line, whatever a client has put in it."""
        message = printable(record.message, _MAX_MESSAGE)
        return f"{self.formatTime(record)} {record.levelname} {message}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        entry = {
            "time": when.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage()[:_MAX_MESSAGE],
            "pid": record.process,
        }
        entry |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(format: str) -> None:
    """Sends this process's log and warnings to stderr. `format` is "text" or "json"."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if format == "json" else _TextFormatter())
    logging.getLogger().handlers[:] = [handler]
    for package in ("teletensor_server", "teletensor"):
        logging.getLogger(package).setLevel(logging.INFO)
    logging.captureWarnings(True)
    # gRPC's C core writes its own format, and a line for each stranger's failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


def divert_stderr(pipe: int) -> None:
    """Sends all else that this process prints to stderr down `pipe`. The log stays where it is."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler):
            handler.setStream(open(os.dup(2), "w", errors="backslashreplace"))  # noqa: SIM115
    os.dup2(pipe, 2)
    os.close(pipe)

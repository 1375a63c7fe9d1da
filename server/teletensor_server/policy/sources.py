"""Reads settings. A flag beats a variable, which beats the file."""

import argparse
import dataclasses
import difflib
import logging
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.text_files import read_text
from teletensor_server.policy.settings import Definition, Settings

_log = logging.getLogger(__name__)

PREFIX = "TELETENSOR_"
_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}
_CLIENT_VARIABLES = {"TELETENSOR_CLUSTER", "TELETENSOR_TLS_CA"}


def read_settings(
    arguments: Sequence[str], environment: Mapping[str, str]
) -> tuple[Settings, int | None]:
    """The settings, and the pid of a process to stop with."""
    flags = vars(_parse(arguments))
    config = flags.pop("config") or environment.get(f"{PREFIX}CONFIG", "").strip()
    parent = flags.pop("parent")
    found = _from_file(Path(config).expanduser()) if config else {}
    found |= _from_environment(environment)
    for name, given in flags.items():
        if given is not None:
            found[name] = _read(name, given, _flag(name))
    return Settings(**found), parent


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, list(known), 1, cutoff)
    return f"; did you mean {close[0]}?" if close else ""


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _definition(name: str) -> Definition:
    definition: Definition = _FIELDS[name].metadata["definition"]
    return definition


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "teletensor serve",
        usage="%(prog)s [OPTIONS]",
        description="Run a worker.",
        epilog=f"Each option is also a variable, such as {PREFIX}MAX_MEMORY, and a key of the "
        "config file, such as max-memory.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="Read settings from this TOML file.")
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    for name, field in _FIELDS.items():
        _, metavar, help = _definition(name)
        help = help.replace("%", "%%")
        if metavar is None:
            parser.add_argument(_flag(name), action="store_const", const="true", help=help)
        elif field.default == ():
            parser.add_argument(
                _flag(name), action="append", metavar=metavar, help=f"{help} Repeatable."
            )
        else:
            help += f" Default: {field.default}." if field.default else ""
            parser.add_argument(_flag(name), metavar=metavar, help=help)
    flags, rest = parser.parse_known_args(arguments)
    if rest:
        word = rest[0].partition("=")[0]
        parser.error(f"unknown option {word}{suggestion(word, map(_flag, [*_FIELDS, 'config']))}")
    return flags


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    known = {PREFIX + name.upper(): name for name in _FIELDS}
    found = {}
    for variable, text in environment.items():
        if variable in known:
            if text.strip():
                found[known[variable]] = _read(known[variable], text, variable)
        elif variable.startswith(PREFIX) and variable not in _CLIENT_VARIABLES:
            # No error, since Kubernetes and others make variables with this prefix too.
            names = (name.upper() for name in _FIELDS)
            if hint := suggestion(variable.removeprefix(PREFIX), names, cutoff=0.8):
                _log.warning(
                    "%s is no setting%s", variable, hint.replace("mean ", f"mean {PREFIX}")
                )
    return found


def _from_file(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(file, "the config file"))
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(
            f'{file} is not valid TOML: {error}. Text needs quotes, as in max-memory = "8GB", '
            "and a path with backslashes needs single ones"
        ) from None
    found: dict[str, Any] = {}
    for key, given in table.items():
        name = key.replace("-", "_")
        if isinstance(given, dict):
            raise InvalidArgumentError(f"{file}: settings go at the top, not under [{key}]")
        if name not in _FIELDS:
            known = (each.replace("_", "-") if "-" in key else each for each in _FIELDS)
            raise InvalidArgumentError(
                f"{file}: unknown setting {key!r}{suggestion(key.lower(), known)}"
            )
        if name in found:
            raise InvalidArgumentError(f"{file}: {key} is given twice")
        value = _read(name, given, f"{file}: {key}")
        found[name] = file.parent / value if isinstance(value, Path) else value
    return found


def _read(name: str, given: Any, where: str) -> Any:
    read = _definition(name).read
    try:
        if _FIELDS[name].default == ():
            parts = map(str, given if isinstance(given, list) else [given])
            words = " ".join(parts).replace(",", " ").split()
            if not words:  # An empty list of peers would otherwise mean "anything".
                return () if name != "peers" else (read("none"),)
            return tuple(map(read, words))
        if isinstance(given, list):
            raise ValueError("it takes one value, not a list")
        if not str(given).strip():
            raise ValueError("it is empty")
        return read(str(given).strip())
    except ValueError as error:
        raise InvalidArgumentError(f"{where}: {error}") from None

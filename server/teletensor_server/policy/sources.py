"""Reads settings. A flag beats a variable, which beats the file."""

import argparse
import dataclasses
import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from teletensor._wire.errors import InvalidArgumentError
from teletensor._wire.text_files import read_text
from teletensor_server.policy.mounts import Mount
from teletensor_server.policy.settings import Definition, Settings

PREFIX = "TELETENSOR_"
_FIELDS = {field.name.rstrip("_"): field for field in dataclasses.fields(Settings)}
_WITH_SPACES = ("admin", "mount", "op_library")  # Lists that only commas separate.


class Invocation(NamedTuple):
    """All that `teletensor serve` was started with."""

    settings: Settings
    parent: int | None  # The pid of a process to stop with.
    warnings: list[str]


def read_settings(arguments: Sequence[str], environment: Mapping[str, str]) -> Invocation:
    """Reads the settings from the command line, the environment and any config file."""
    flags = vars(_parse(arguments))
    config = flags.pop("config") or environment.get(f"{PREFIX}CONFIG", "").strip()
    parent = flags.pop("parent")
    found = _from_file(Path(config).expanduser()) if config else {}
    for name in _FIELDS:
        if text := environment.get(variable := PREFIX + name.upper(), "").strip():
            found[name] = _read(name, text, variable)
    for name, given in flags.items():
        if given is not None:
            found[name] = _read(name, given, _flag(name))
    settings = Settings(**{_FIELDS[name].name: value for name, value in found.items()})
    settings.check_out_of_reach(Path(config).expanduser() if config else None)
    return Invocation(settings, parent, _misspelt_variables(environment))


def early_log_format(arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the log format alone, so that an error in the other settings can be logged in it."""
    given = _parse(arguments).log_format or environment.get(f"{PREFIX}LOG_FORMAT", "")
    return str(given).strip().lower()


def suggestion(word: str, known: Iterable[str]) -> str:
    """Returns "; did you mean X?" for the closest of `known`, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), 1)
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
            if field.default:
                help += f" Default: {field.default}."
            parser.add_argument(_flag(name), metavar=metavar, help=help)
    flags, rest = parser.parse_known_args(arguments)
    if rest:
        word = rest[0].partition("=")[0]
        parser.error(f"unknown option {word}{suggestion(word, map(_flag, [*_FIELDS, 'config']))}")
    return flags


def _misspelt_variables(environment: Iterable[str]) -> list[str]:
    """Returns a warning for each variable that is nearly a setting's.

    They are no error, since Kubernetes and others make variables with our prefix too.
    """
    names = [name.upper() for name in (*_FIELDS, "config", "cluster", "tls_ca")]
    given = [each.removeprefix(PREFIX) for each in environment if each.startswith(PREFIX)]
    return [
        f"{PREFIX}{name} is no setting; did you mean {PREFIX}{close}?"
        for name in given
        if name not in names
        for close in difflib.get_close_matches(name, names, 1, 0.8)
    ]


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
        found[name] = _relative_to_file(file, value)
    return found


def _relative_to_file(file: Path, value: Any) -> Any:
    """Makes each relative path in `value` start at the config file's folder."""
    if isinstance(value, Mount):
        return value._replace(folder=_relative_to_file(file, value.folder))
    if type(value) is tuple:
        return tuple(_relative_to_file(file, each) for each in value)
    return file.parent / value if isinstance(value, Path) else value


def _read(name: str, given: Any, where: str) -> Any:
    """Parses what was given for the setting `name`. An error starts with `where`."""
    read = _definition(name).read
    try:
        if _FIELDS[name].default == ():
            parts = map(str, given if isinstance(given, list) else [given])
            separator = "," if name in _WITH_SPACES else r"[,\s]"
            pieces = (piece.strip() for part in parts for piece in re.split(separator, part))
            words = list(filter(None, pieces))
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

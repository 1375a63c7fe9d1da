"""Explains why TensorFlow could not read a checkpoint or a SavedModel.

Its Python code changes the classes of errors as it passes them on, so only their words tell a
damaged file from a sound one that it cannot use.
"""

import re
from pathlib import Path

import tensorflow as tf

from teletensor._formats.formats import damaged
from teletensor._wire.errors import DataLossError, Error, InvalidArgumentError, error_class
from teletensor_server.engine import private
from teletensor_server.engine.engine import explain

# A file ends early, or fails one of its format's own checks.
_DAMAGE = re.compile(
    r"Read (less|fewer) bytes( than requested)?|Parsed past limit|"
    r"(block |length )?checksum (mismatch|does not match)|"
    r"file is too short to be an sstable|not an sstable|"
    r"bad block \w+|bad entry in block|truncated block read|corrupted compressed block",
    re.IGNORECASE,
)
_ABSENT = re.compile(r"(.*); No such file|Failed to find any matching files for (.*)")


def of_checkpoint(error: Exception, prefix: Path, shown: str) -> Error:
    """Returns the error to report for the checkpoint at `prefix`, which the user calls `shown`."""
    why = _reason(error).replace(str(prefix), shown)
    if absent := re.search(r"(\.data-\d+-of-\d+); No such file", why):
        return incomplete(shown, shown + absent[1])
    if damage := _DAMAGE.search(why):
        return damaged(shown, damage[0])
    return _unusable(error, shown, why)


def of_model(error: Exception, folder: Path, shown: str) -> Error:
    """Returns the error to report for the SavedModel in `folder`, which the user calls `shown`."""
    why = _reason(error).replace(str(folder), shown)
    if absent := _ABSENT.search(why):
        return incomplete(shown, (absent[1] or absent[2]).strip())
    if damage := _DAMAGE.search(why):
        # An empty vocabulary gives the same words as weights that are cut short.
        empty = sorted(each.name for each in folder.glob("assets/*") if not each.stat().st_size)
        if not empty or "Restore" in str(error):
            return damaged(f"{shown}/variables/variables.data-*", damage[0])
        return DataLossError(f"cannot fill a table from {shown}/assets/{empty[0]}: it is empty")
    return _unusable(error, shown, why)


def incomplete(shown: str, missing: str) -> DataLossError:
    """Returns the error for a checkpoint or a model that lacks a file."""
    return DataLossError(f"{shown} is incomplete: {missing} is missing. Copy or save it again")


def _reason(error: Exception) -> str:
    """Returns an error's text, less TensorFlow's traceback and its advice, which does not apply."""
    text = explain(error).message if private.status_of(error) else str(error)
    text = text.partition("\n You may be trying")[0].strip()
    if "Graph execution error" in text:
        text = text.rpartition("\n\n")[2]
    return text or type(error).__name__


def _unusable(error: Exception, shown: str, why: str) -> Error:
    """Returns the error for files that are sound, but that TensorFlow cannot use."""
    code = explain(error).code
    vague = code in (tf.errors.INTERNAL, tf.errors.UNKNOWN)
    kind = InvalidArgumentError if vague else error_class(code)
    return kind(f"TensorFlow {tf.__version__} cannot load {shown}: {why}")

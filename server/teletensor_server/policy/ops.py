"""Decides which ops a client may run, and which files those may use.

`allowed_ops.txt` lists the ops that need no conditions on files. `engine/screening.py` applies the
conditions to graphs.
"""

import copy
import os
from collections.abc import Iterable
from importlib import resources
from pathlib import Path

from teletensor._wire.errors import InvalidArgumentError, PermissionDeniedError
from teletensor_server.policy.data_root import DataRoot, Use
from teletensor_server.policy.settings import Settings
from teletensor_server.policy.sources import suggestion

_SAVE, _RESTORE = Use.WRITE | Use.PREFIX, Use.PATTERN | Use.PREFIX
_CACHE = {"filename": _SAVE | Use.OPTIONAL}
_RECORDS = {"filenames": Use.READ}

# The ops that may use the data root, and which of their inputs are paths.
PATH_INPUTS: dict[str, dict[str, Use]] = {
    "ReadFile": {"filename": Use.READ},
    "WriteFile": {"filename": Use.WRITE},
    "MatchingFiles": {"pattern": Use.PATTERN},
    "MatchingFilesDataset": {"patterns": Use.PATTERN},
    "Save": {"filename": _SAVE},
    "SaveSlices": {"filename": _SAVE},
    "SaveV2": {"prefix": _SAVE},
    "MergeV2Checkpoints": {"checkpoint_prefixes": _SAVE, "destination_prefix": _SAVE},
    "Restore": {"file_pattern": _RESTORE},
    "RestoreSlice": {"file_pattern": _RESTORE},
    "RestoreV2": {"prefix": _RESTORE},
    "LoadAndRemapMatrix": {"ckpt_path": _RESTORE},
    "GenerateVocabRemapping": {"new_vocab_file": Use.READ, "old_vocab_file": Use.READ},
    "InitializeTableFromTextFileV2": {"filename": Use.READ},
    "CacheDataset": _CACHE,
    "CacheDatasetV2": _CACHE,
    "DatasetToTFRecord": {"filename": Use.WRITE},
    "CSVDataset": _RECORDS,
    "CSVDatasetV2": _RECORDS,
    "FixedLengthRecordDataset": _RECORDS,
    "FixedLengthRecordDatasetV2": _RECORDS,
    "TextLineDataset": _RECORDS,
    "TFRecordDataset": _RECORDS,
    "TFRecordDatasetV2": _RECORDS,
}
# Ops with an attr that may name a file to read.
PATH_ATTRS = {
    "DecodeProtoV2": "descriptor_source",
    "EncodeProto": "descriptor_source",
    "FixedUnigramCandidateSampler": "vocab_file",
}
# These make tensors of bytes that a client can write, so they could forge a resource handle.
DESERIALIZERS = {
    "DeserializeManySparse",
    "DeserializeSparse",
    "ParseTensor",
    "Restore",
    "RestoreSlice",
    "RestoreV2",
}


class OpPolicy:
    """The ops that this worker allows: those listed, those with paths, and `--allow-op`'s."""

    def __init__(self, settings: Settings) -> None:
        listed = resources.files(__package__).joinpath("allowed_ops.txt").read_text()
        self._listed = {op for line in listed.splitlines() for op in line.partition("#")[0].split()}
        self._added = set(settings.allow_op)
        self.root = DataRoot(settings.data_root, settings.read_only)
        self._own_files: str | None = None

    def allow(self, ops: Iterable[str]) -> None:
        """Adds ops to the list, as for those of an `--op-library`."""
        self._listed.update(ops)

    def with_files(self, folder: Path) -> "OpPolicy":
        """Returns a policy for a model, which may also read the folder that was made for it."""
        wider = copy.copy(self)
        wider._own_files = str(folder)
        return wider

    def resolve(self, given: bytes, use: Use) -> bytes:
        """Returns the real path for an op to use, or raises if it may not use that file."""
        if self._own_files is not None and Use.WRITE not in use:
            path = os.path.normpath(os.fsdecode(given))
            if path.startswith(self._own_files + os.sep) and "\0" not in path:
                return os.fsencode(path)
        return self.root.resolve(given, use)

    def check_names(self, known: Iterable[str]) -> None:
        """Raises if `--allow-op` names an op that is not among `known`."""
        if unknown := self._added - set(known):
            op = min(unknown)
            raise InvalidArgumentError(f"--allow-op: there is no op {op!r}{suggestion(op, known)}")

    def check(self, op: str) -> None:
        """Raises unless clients may run `op`."""
        if op in PATH_INPUTS:
            for use in self.path_inputs(op).values():
                if Use.OPTIONAL not in use and (self._own_files is None or Use.WRITE in use):
                    self.root.check_use(use)
        elif op not in self._listed and op not in self._added:
            raise PermissionDeniedError(
                f"this worker does not allow {op}. It runs only ops that are known to touch no "
                "file, network, output, Python code or other client's state; its operator can "
                f"add one with --allow-op {op}"
            )

    def confines(self, op: str) -> bool:
        """Returns whether the paths of `op` are checked.

        With no data root to keep it in, an op that the operator allowed may use any file.
        """
        return op not in self._added or self.root.folder is not None

    def path_inputs(self, op: str) -> dict[str, Use]:
        """Returns the use of each input of `op` that is a path to check, by the input's name."""
        return PATH_INPUTS.get(op, {}) if self.confines(op) else {}

    def may_deserialize_anything(self, op: str) -> bool:
        """Returns whether the operator has let `op` make resources and variants from bytes."""
        return op in self._added and op not in PATH_INPUTS

    @staticmethod
    def has_conditions(op: str) -> bool:
        """Returns whether `check` leaves something to be checked in the op's attrs or inputs."""
        return op in PATH_INPUTS or op in PATH_ATTRS or op in DESERIALIZERS

"""Times `tt.load` on a worker against each format's own library, and measures its memory.

    python -m benchmarks.files [MIB ...]

The library reads in this process, into NumPy arrays. Files are in the page cache. Each result is
checked against the library's.
"""

import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr

import teletensor as tt

ROUNDS = 5
COLUMNS = 8
Arrays = dict[str, Any]


class Case(NamedTuple):
    name: str
    file: str
    write: Callable[[Path, Any], object]
    read: Callable[[Path], Arrays]


def write_hdf5(path: Path, values: Any, **settings: Any) -> None:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **settings)


def read_hdf5(path: Path) -> Arrays:
    with h5py.File(path) as file:
        return {"x": file["x"][...]}


def write_zarr(path: Path, values: Any) -> None:
    zarr.open_group(path, mode="w").create_array("x", data=values)


def read_zarr(path: Path) -> Arrays:
    return {"x": zarr.open_array(path / "x", mode="r")[...]}


def table_of(values: Any) -> Any:
    return pa.table({f"c{number}": x for number, x in enumerate(values.reshape(COLUMNS, -1))})


def columns_of(table: Any) -> Arrays:
    return {name: table[name].to_numpy() for name in table.column_names}


CASES = [
    Case("Zarr", "x.zarr", write_zarr, read_zarr),
    Case("HDF5", "x.h5", write_hdf5, read_hdf5),
    Case("HDF5, gzip", "z.h5", partial(write_hdf5, compression=1, shuffle=True), read_hdf5),
    Case(
        "Parquet",
        "x.parquet",
        lambda path, values: pq.write_table(table_of(values), path),
        lambda path: columns_of(pq.read_table(path)),
    ),
    Case(
        "CSV",
        "x.csv",
        lambda path, values: pyarrow.csv.write_csv(table_of(values), path),
        lambda path: columns_of(pyarrow.csv.read_csv(path)),
    ),
]


def seconds(work: Callable[[], object]) -> float:
    """Times `work`, and then lets the worker free its result."""
    start = time.perf_counter()
    result = work()
    taken = time.perf_counter() - start
    del result
    tt.zeros(()).item()
    return taken


def memory_of(pid: int, field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024


def compare(case: Case, folder: Path, mebibytes: int) -> str:
    values = np.random.default_rng(0).normal(size=(mebibytes * 128, 1024)).round(3)
    case.write(small := folder / f"small-{case.file}", values[:64])
    case.write(path := folder / case.file, values)
    size = values.nbytes
    del values
    with tt.local(data_root=folder):  # A new worker has no freed memory that would hide its peak.
        tt.load(small, remote=True)
        pid = engine_pid()
        before = memory_of(pid, "VmRSS")
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again.
        loaded = tt.load(path, remote=True)
        peak = memory_of(pid, "VmHWM") - before
        for name, array in case.read(path).items():
            np.testing.assert_array_equal(loaded.pop(name).numpy(), array)
        runs = partial(case.read, path), partial(tt.load, path, remote=True)
        rounds = [[seconds(run) for run in runs] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    figures = f"{theirs * 1e3:.0f} ms | {ours / theirs:.2f}x | {peak / size:.2f}x"
    return f"| {case.name} | {mebibytes} MiB | {figures} |"


def engine_pid() -> int:
    """Finds the process that has the worker's tensors, which is the largest below this one."""
    return max(psutil.Process().children(recursive=True), key=lambda x: x.memory_info().rss).pid


def main() -> None:
    print("| format | result | the library | our time | our peak memory, over the result |")
    print("|---|---|---|---|---|")
    for mebibytes in map(int, sys.argv[1:] or (100, 1000)):
        for case in CASES:
            with tempfile.TemporaryDirectory() as folder:
                print(compare(case, Path(folder), mebibytes), flush=True)


if __name__ == "__main__":
    main()

"""Zarr, HDF5 and NetCDF-4, against zarr, h5py and xarray."""

import json
import os
import pickle
from pathlib import Path

import h5py
import ml_dtypes
import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

import teletensor as tt
from teletensor._formats import formats
from teletensor.errors import (
    DataLossError,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from tests.support.files import assert_same, nanoseconds, strings
from tests.support.usage import Usage
from tests.support.workers import Daemon

NUMBERS = {
    **{f"by/{np.dtype(x)}": np.arange(6).reshape(2, 3).astype(x) for x in "?bBhHiIlLefdFD"},
    "empty": np.zeros((0, 4)),
    "scalar": np.array(-0.0),
    "é z:0 %?": np.array([np.nan, np.inf], np.float32),
}
either = pytest.mark.parametrize("name", ["x.zarr", "x.h5"])


def library(path, mode="r"):
    return zarr.open_group(path, mode=mode) if path.suffix == ".zarr" else h5py.File(path, mode)


def write(path, arrays):
    root = library(path, "w")
    for name, array in arrays.items():
        (root.create_array if path.suffix == ".zarr" else root.create_dataset)(name, data=array)


@either
def test_we_read_theirs_and_they_read_ours(ctx, folder, remote, name):
    write(theirs := folder / name, NUMBERS)
    assert_same(tt.load(theirs, remote=remote), NUMBERS)
    ours = folder / "new" / name
    for nest in {"old": 1}, NUMBERS:
        tt.save(ours, {key: tt.asarray(x) for key, x in nest.items()}, remote=remote)
    assert os.listdir(ours.parent) == [name]
    root = library(ours)
    assert "old" not in root
    assert_same({key: root[key][...] for key in NUMBERS}, NUMBERS)


@either
def test_they_hold_what_a_checkpoint_does(ctx, folder, remote, name):
    odd = ["a", "a/b", "A", "..", "x/../../y", "/root", "b//c", ".zarray", "zarr.json", "q" * 300]
    nest = {key: np.array([number]) for number, key in enumerate([*odd, "tensor_0", "c/0"])}
    nest |= {
        "half": np.array([1.5, -np.inf], ml_dtypes.bfloat16),
        "eighth": np.array([[0.5]], ml_dtypes.float8_e4m3fn),
        "text": strings("", "é", "two words").reshape(3, 1),
        "bytes": strings(b"\xff", b"a\0b", b"\0"),
        "one text": np.array(b"alone", object),
        "one with a NUL": np.array(b"\0\xff", object),
        "no text": strings(),
    }
    tensors = {
        key: tt.asarray(x, tt.string if x.dtype == object else None) for key, x in nest.items()
    }
    tt.save(folder / name, tensors, remote=remote)
    assert os.listdir(folder) == [name]
    loaded = tt.load(folder / name, remote=remote)
    assert {key: x.dtype for key, x in loaded.items()} == {k: x.dtype for k, x in tensors.items()}
    assert {key: x.numpy().tolist() if x.ndim else x.item() for key, x in loaded.items()} == {
        key: x.tolist() for key, x in nest.items()
    }
    assert tt.load(folder / name, remote=remote, names=["A"])["A"].tolist() == [2]


@either
def test_a_training_run_is_restored(ctx, folder, remote, name):
    def run_with(value):
        weights = {"w": tt.Variable(tt.full(3, value, tt.bfloat16))}
        return {"weights": weights, "adam": tt.optim.Adam(), "rng": tt.random.default_rng(value)}

    first, second = run_with(1), run_with(2)
    first["adam"].apply({"w": tt.ones(3, tt.bfloat16)}, first["weights"])
    tt.save(folder / name, first, remote=remote)
    tt.load(folder / name, remote=remote, into=second)
    for each in first, second:
        each["adam"].apply({"w": each["rng"].normal(size=3).astype(tt.bfloat16)}, each["weights"])
    assert first["weights"]["w"].tolist() == second["weights"]["w"].tolist()


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
@pytest.mark.parametrize("name", ["netcdf4.nc", "h5netcdf.nc", "2.zarr", "3.zarr"])
def test_conventions_are_applied_as_xarray_does(ctx, folder, remote, name):
    values = np.array([[271.15, np.nan], [300.02, 280.0], [np.nan, 250.5]])
    times = np.array(["1999-12-31T18:00", "NaT", "2024-02-29T06:30"], "datetime64[ns]")
    grid = ("row", "column")
    data = xr.Dataset(
        {
            **dict.fromkeys(("packed", "single", "marked", "plain", "counts"), (grid, values)),
            "flags": (grid, values > 275),
            "when": ("row", times),
            "lead": ("column", np.array([5, 6], "m8[h]").astype("m8[ns]")),
            "label": ("column", ["north", "süd"]),
        }
    )
    packing = {"dtype": "int16", "_FillValue": -32767}
    encoding = {
        "packed": packing | {"scale_factor": 0.01, "add_offset": 273.15},
        "single": packing | {"scale_factor": np.float32(0.01), "add_offset": np.float32(273.15)},
        "marked": {"dtype": "float32", "_FillValue": 1e20},
        "counts": {"dtype": "int32", "_FillValue": -1},
        "when": {"units": "hours since 1900-01-01", "dtype": "float64"},
    }
    path = folder / name
    if path.suffix == ".nc":
        data.to_netcdf(path, engine=path.stem, encoding=encoding)
    else:
        data.to_zarr(path, zarr_format=int(path.stem), encoding=encoding)
    theirs = xr.load_dataset(path, engine="zarr" if path.suffix == ".zarr" else path.stem)
    expected = {key: x.values for key, x in theirs.items()}
    expected |= {"when": times.view(np.int64), "label": strings("north", "süd")}
    expected["lead"] = expected["lead"].view(np.int64)
    assert_same(tt.load(path, remote=remote), expected)
    part = tt.open_array(path, "packed", remote)[1:, 0]
    np.testing.assert_array_equal(part.numpy(), expected["packed"][1:, 0], strict=True)


@pytest.mark.parametrize(
    ("units", "count", "time"),
    [
        ("days since 1970-1-1", 1.5, "1970-01-02T12"),
        ("hours since 1-1-1 00:00:0.0", 17067072, "1948-01-01"),  # As NCEP's reanalysis has it.
        ("seconds since 2000-01-01T00:00:00+02:00", 1, "1999-12-31T22:00:01"),
    ],
)
def test_times(ctx, folder, units, count, time):
    with h5py.File(folder / "x.nc", "w") as file:
        file.create_dataset("t", data=[count]).attrs["units"] = units
    assert_same(tt.load(folder / "x.nc"), {"t": nanoseconds(time)})


@pytest.mark.parametrize("compressed", [False, True])
def test_what_netcdf_leaves_unwritten_is_missing(ctx, folder, compressed):
    with netCDF4.Dataset(path := folder / "x.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("two", 2)
        time = file.createVariable("t", "f8", "t")
        time.setncatts({"units": "days since 1970-01-01", "bounds": "edges"})
        time[:] = range(3)
        file.createVariable("edges", "i4", ("t", "two"))[:] = [[0, 1], [1, 2], [2, 3]]
        file.createVariable("short", "i2", "t", fill_value=-9, zlib=compressed)[:1] = 1
        file.createVariable("never", "f4", "two", zlib=compressed).setncattr("long_name", "é")
    day, nan = 86_400 * 10**9, np.nan
    expected = {"t": np.arange(3) * day, "edges": np.array([[0, 1], [1, 2], [2, 3]]) * day}
    expected |= {"short": np.array([1, nan, nan], "f"), "never": np.array([nan, nan], "f")}
    with h5py.File(path):  # As in a notebook.
        assert_same(tt.load(path), expected)


def test_odd_attributes_spoil_nothing(ctx, folder):
    with h5py.File(folder / "x.h5", "w") as file:
        attributes = {"NAME": "Température", "units": "days since start", "bounds": 3}
        file.create_dataset("x", data=[1]).attrs.update(attributes)
    assert tt.load(folder / "x.h5")["x"].tolist() == [1]


def test_an_array_that_is_rewritten_in_its_group_is_not_misread(ctx, folder, remote):
    write(path := folder / "x.zarr", {"a": np.ones(4)})
    array = tt.open_array(path, "a", remote)
    zarr.create_array(path / "a", data=np.arange(4), overwrite=True)
    with pytest.raises(tt.errors.AbortedError):
        array[:2]


def test_times_that_are_not_dates_or_do_not_fit(ctx, folder, remote):
    with h5py.File(path := folder / "x.nc", "w") as file:
        attributes = {"units": "days since 2000-01-01", "calendar": "360_day"}
        file.create_dataset("model", data=[359]).attrs.update(attributes)
        file.create_dataset("far", data=[1e6]).attrs["units"] = attributes["units"]
    with pytest.warns(UserWarning, match="360_day calendar"):
        assert tt.load(path, remote=remote, names="model")["model"].tolist() == [359]
    with pytest.raises(InvalidArgumentError, match="'far' has a time that int64 nanoseconds"):
        tt.load(path, remote=remote, names="far")


COMPRESSORS = [
    *(numcodecs.Blosc(), numcodecs.BZ2(), numcodecs.GZip(), numcodecs.LZ4()),
    *(numcodecs.LZMA(), numcodecs.Zlib(), numcodecs.Zstd()),
]


@pytest.mark.filterwarnings("ignore::UserWarning:zarr")
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("codec", [None, *COMPRESSORS], ids=lambda x: x and x.codec_id)
def test_zarr_compressors(ctx, folder, version, codec):
    if codec and version == 3:
        settings = {key: x for key, x in codec.get_config().items() if key != "id"}
        codec = {"name": f"numcodecs.{codec.codec_id}", "configuration": settings}
    root = zarr.open_group(folder / "x.zarr", mode="w", zarr_format=version)
    numbers = root.create_array(
        "n", shape=(9,), chunks=(4,), dtype=">i4", compressors=codec, fill_value=7
    )
    numbers[:4] = range(4)
    texts = ["é" * 100_000, "", "b"]
    root.create_array("s", shape=(3,), dtype=str, compressors=codec)[:] = texts
    expected = {"n": np.array([0, 1, 2, 3, 7, 7, 7, 7, 7], np.int32), "s": strings(*texts)}
    assert_same(tt.load(folder / "x.zarr"), expected)


@pytest.mark.parametrize("element", ["?", ">i2", "f2", ">f8", "c8", "S3"])
@pytest.mark.parametrize("more", [{}, {"shuffle": True}, {"fletcher32": True}])
def test_hdf5_chunks_that_are_partial_or_were_never_written(ctx, folder, element, more):
    values = np.random.default_rng(0).integers(0, 200, (7, 9)).astype(element)
    with h5py.File(path := folder / "x.h5", "w") as file:
        dataset = file.create_dataset("x", (20, 9), element, chunks=(4, 5), compression=4, **more)
        dataset[:7] = values
        expected = dataset[...].astype(object if element == "S3" else element.lstrip(">"))
    assert_same(tt.load(path), {"x": expected})


def test_threads_share_the_chunks_of_a_large_dataset(ctx, folder):
    values = np.arange(3_000_000).reshape(-1, 1000)
    with h5py.File(path := folder / "x.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(10, 50), compression=1, shuffle=True)
    assert_same(tt.load(path), {"x": values})


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("place", ["compressor", "filters", "codecs", "renamed", "shard"])
def test_no_codec_runs_code(ctx, folder, remote, place):
    version = 2 if place in ("compressor", "filters") else 3
    path, more = folder / "x.zarr", {"shards": (2,)} if place == "shard" else {}
    zarr.create_array(path, data=np.ones(2), chunks=(2,), zarr_format=version, **more)
    file = path / (".zarray" if version == 2 else "zarr.json")
    about, codec = json.loads(file.read_text()), {"name": "numcodecs.pickle", "configuration": {}}
    if version == 2:
        about[place] = {"id": "pickle"} if place == "compressor" else [{"id": "pickle"}]
    elif place == "renamed":
        about["codecs"][1] = {"name": "numcodecs.zlib", "configuration": {"id": "pickle"}}
    else:
        (about["codecs"][0]["configuration"] if more else about)["codecs"][1] = codec
    file.write_text(json.dumps(about))
    (path / ("0" if version == 2 else "c/0")).write_bytes(pickle.dumps(Touching(folder / "ran")))
    with pytest.raises(tt.errors.Error, match="pickle"):
        tt.load(path, remote=remote)
    assert not (folder / "ran").exists()


def test_hdf5_reads_no_other_file(ctx, folder, tmp_path, remote):
    write(outside := tmp_path / "secret.h5", {"x": np.arange(4)})
    np.arange(4).tofile(tmp_path / "raw")
    layout = h5py.VirtualLayout((4,), np.int64)
    layout[:] = h5py.VirtualSource(outside, "x", (4,))
    with h5py.File(path := folder / "x.h5", "w") as file:
        file["link"], file["group"] = (h5py.ExternalLink(outside, x) for x in ("x", "/"))
        file["soft"], file["through"] = h5py.SoftLink("/link"), h5py.SoftLink("/group/x")
        file.create_dataset("raw", (4,), np.int64, external=[(tmp_path / "raw", 0, 32)])
        file.create_virtual_dataset("virtual", layout)
        file["own"], file["alias"], file["circle"] = [1], h5py.SoftLink("own"), file["/"]
    with pytest.warns(UserWarning, match="left out"):
        assert tt.load(path, remote=remote).keys() == {"own", "alias"}
    reasons = {"link": "external link", "soft": "external link", "through": "is a link"}
    for name, why in (reasons | {"raw": "external storage", "virtual": "virtual dataset"}).items():
        with pytest.raises(InvalidArgumentError, match=why):
            tt.open_array(path, name, remote)
    with pytest.raises(KeyError):
        tt.open_array(path, "group/x", remote)


def test_a_link_in_a_store_cannot_leave_the_data_root(ctx, folder, tmp_path):
    for each in folder, tmp_path:
        write(each / "x.zarr", {"x": np.ones(3)})
    (chunk := folder / "x.zarr/x/c/0").unlink()
    chunk.symlink_to(tmp_path / "x.zarr/x/c/0")
    with pytest.raises(PermissionDeniedError, match="outside"):
        tt.load(folder / "x.zarr", remote=True)


@pytest.mark.long
def test_what_a_part_expands_to_is_charged_first(tmp_path):
    size, packed = 1 << 28, {}
    zeros = np.zeros(size, np.uint8)
    with h5py.File(tmp_path / "chunk.h5", "w") as file:
        file.create_dataset("x", data=zeros, chunks=(size,), compression=1)
    with h5py.File(tmp_path / "lie.h5", "w") as file:
        dataset = file.create_dataset("x", (1 << 17,), np.uint8, chunks=(1 << 16,), compression=1)
        dataset.id.write_direct_chunk((0,), numcodecs.Zlib().encode(zeros))
    zarr.create_array(tmp_path / "chunk.zarr", shape=(size,), chunks=(size,), dtype="u1")[0] = 1
    for codec in numcodecs.Blosc(), numcodecs.GZip(), numcodecs.LZ4(), numcodecs.Zstd():
        path = packed[codec.codec_id] = tmp_path / f"{codec.codec_id}.zarr"
        zarr.create_array(path, shape=(8,), dtype="u1", compressors=codec, zarr_format=2)
        (path / "0").write_bytes(codec.encode(zeros))
    flags = "--data-root", tmp_path, "--max-memory", "32MiB"
    with Daemon(*flags) as worker, tt.connect(worker.address):

        def read_each():
            for path in "chunk.h5", "lie.h5", "chunk.zarr", *packed.values():
                with pytest.raises((ResourceExhaustedError, DataLossError)):
                    tt.open_array(path, remote=True)[:1]

        for path in "chunk.h5", "chunk.zarr":  # The libraries take memory too.
            tt.open_array(path, remote=True)
        assert Usage(worker.address).peak_growth(read_each) < size / 4


@either
def test_a_damaged_file_says_so(ctx, folder, remote, name):
    write(path := folder / name, {"x": np.random.default_rng(0).random(5000)})
    file = path / "x/c/0" if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:-3000])
    with pytest.raises(DataLossError, match="truncated or corrupt"):
        tt.load(path, remote=remote)


@either
def test_a_failed_save_leaves_the_old_file(ctx, folder, remote, name):
    tt.save(path := folder / name, {"x": 1}, remote=remote)
    with pytest.raises(tt.errors.Error):
        tt.save(path, {"x": 2, "y": tt.ones(2)[tt.asarray([5])]}, remote=remote)
    assert_same(tt.load(path), {"x": np.array(1)})
    assert os.listdir(folder) == [name]


def test_a_save_that_dies_between_its_renames_loses_nothing(ctx, folder, remote, monkeypatch):
    tt.save(path := folder / "x.zarr", {"x": 1})
    rename = Path.rename

    def dying(self, target):
        if target == path:
            raise KeyboardInterrupt
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", dying)
        tt.save(path, {"x": 2})
    assert int(tt.load(path, remote=remote)["x"]) == 1
    tt.save(path, {"x": 3}, remote=remote)
    assert os.listdir(folder) == ["x.zarr"]


def test_a_folder_that_is_no_store_is_not_replaced(ctx, folder, remote):
    (folder / "x.zarr").mkdir()
    (folder / "x.zarr/thesis.tex").touch()
    with pytest.raises(InvalidArgumentError, match="not a Zarr store"):
        tt.save(folder / "x.zarr", 1, remote=remote)


@pytest.mark.parametrize("name", ["x.zarr", "x.parquet"])
def test_a_checkpoint_under_such_a_name_loads_until_it_is_replaced(ctx, folder, remote, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(formats.NEWER_SUFFIXES, Path(name).suffix)
        tt.save(folder / name, {"x": np.array([1])})
    assert (folder / f"{name}.index").exists()
    assert tt.load(folder / name, remote=remote)["x"].tolist() == [1]
    tt.save(folder / name, {"x": np.array([2])}, remote=remote)
    assert os.listdir(folder) == [name]
    assert tt.load(folder / name, remote=remote)["x"].tolist() == [2]

"""`open_array`, against indexing the same array in NumPy."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zarr
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import teletensor as tt
from teletensor._formats import tiles
from teletensor.errors import AbortedError, InvalidArgumentError, ResourceExhaustedError
from tests.support.files import traffic
from tests.support.workers import Daemon

VALUES = np.arange(7 * 9 * 5, dtype=np.float32).reshape(7, 9, 5)


def write_hdf5(path, values, **settings):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, **settings)


def write_parquet(path, values):
    table = pa.table({"x": pa.array(values.tolist(), pa.list_(pa.list_(pa.float32())))})
    pq.write_table(table, path, row_group_size=3)


WRITERS = {
    "c.npy": np.save,
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x.astype(">f4"))),
    "a.npz": lambda path, x: np.savez_compressed(path, x=x),
    "a.safetensors": lambda path, x: safetensors.numpy.save_file({"x": x}, path),
    "plain.h5": write_hdf5,
    "chunked.h5": lambda path, x: write_hdf5(
        path, x, chunks=(2, 4, 3), compression="gzip", shuffle=True
    ),
    "lzf.h5": lambda path, x: write_hdf5(path, x, chunks=(2, 4, 3), compression="lzf"),
    "2.zarr": lambda path, x: zarr.create_array(
        path, data=x, chunks=(4, 5, 3), zarr_format=2, order="F"
    ),
    "plain.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(4, 5, 3)),
    "3.zarr": lambda path, x: zarr.create_array(path, data=x, chunks=(4, 5, 5), shards=(8, 5, 5)),
    "a.parquet": write_parquet,
    "ckpt": lambda path, x: tt.save(path, {"x": x}),
}
MASK = VALUES % 7 == 0
KEYS = [
    *(np.s_[...], np.s_[()], np.s_[2], np.s_[-1, 3, 4], np.s_[1:5], np.s_[:, 2:7, 1], np.s_[4:2]),
    *(np.s_[::-1, 8:0:-3], np.s_[None, ..., ::2, None], np.s_[100:], np.s_[np.int8(3), :100]),
    *(np.s_[[5, 0, 5, -1]], np.s_[:, [1, 8]], np.s_[[]], np.s_[np.array([[1, 2], [6, 1]]), ::2]),
    *(np.s_[[1, 2], [3, 4]], np.s_[1, :, [0, 4]], np.s_[[3, 1], None, 2], np.s_[True, 3]),
    *(np.s_[MASK], np.s_[MASK[:, 0, 0], 2:], np.s_[..., MASK[0]], np.s_[np.array([6], np.uint8)]),
]


@pytest.mark.parametrize("name", WRITERS)
def test_indexing_gives_what_numpy_gives(ctx, folder, remote, name):
    WRITERS[name](folder / name, VALUES)
    array = tt.open_array(folder / name, remote=remote)
    assert (array.shape, array.dtype, array.ndim, len(array)) == ((7, 9, 5), tt.float32, 3, 7)
    for key in KEYS:
        np.testing.assert_array_equal(array[key].numpy(), VALUES[key], str(key), strict=True)
    np.testing.assert_array_equal(array[tt.asarray([3, 1])].numpy(), VALUES[[3, 1]])
    np.testing.assert_array_equal(np.asarray(array), VALUES)


@pytest.mark.parametrize("name", ["c.npy", "fortran.npy", "chunked.h5", "a.parquet"])
def test_random_keys_over_many_tiles(ctx, folder, monkeypatch, name):
    monkeypatch.setattr(tiles, "TILE_BYTES", 64)
    monkeypatch.setattr(tiles, "SHORT_RUN_BYTES", 16)
    WRITERS[name](folder / name, VALUES)
    array = tt.open_array(folder / name)
    rows = st.lists(st.integers(-7, 6), max_size=5)
    mixed = st.tuples(rows, st.slices(9), st.integers(-5, 4) | st.slices(5))

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(hnp.basic_indices(VALUES.shape, allow_newaxis=True) | mixed)
    def check(key):
        np.testing.assert_array_equal(array[key].numpy(), VALUES[key], strict=True)

    check()


@pytest.mark.parametrize(
    "key", [7, np.s_[0, -10], [0, 7], np.s_[0, 0, 0, 0], np.s_[..., ...], 1.5, "x", MASK[0]]
)
def test_a_bad_key_is_an_index_error(ctx, folder, key):
    np.save(folder / "x.npy", VALUES)
    with pytest.raises(IndexError):
        tt.open_array(folder / "x.npy")[key]


def test_names(ctx, folder, remote):
    tt.save(path := folder / "two.h5", {"north": VALUES, "south": 2})
    with pytest.raises(InvalidArgumentError, match="2 arrays, so give a name: 'north', 'south'"):
        tt.open_array(path, remote=remote)
    with pytest.raises(KeyError, match="did you mean south"):
        tt.open_array(path, "soth", remote)
    scalar = tt.open_array(path, "south", remote)
    assert repr(scalar) == f"<FileArray 'south' in {path}: int64 ()>"
    assert int(scalar[()]) == 2


@pytest.mark.parametrize("name", ["x.npy", "x.zarr", "x.h5", "x.parquet"])
def test_a_replaced_file_is_not_mixed_with_the_old(ctx, folder, remote, name):
    tt.save(folder / name, VALUES)
    array = tt.open_array(folder / name, remote=remote)
    tt.save(folder / name, VALUES[:5] + 1)
    with pytest.raises(AbortedError, match="replaced"):
        array[:2]


@pytest.mark.parametrize("mount", ["disk", "ram"])
@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".zarr", ".h5", ".parquet"])
def test_on_mounts(ctx, tmp_path, mount, suffix):
    tt.save(path := f"{mount}/{tmp_path.name}/x{suffix}", VALUES, remote=True)
    part = tt.open_array(path, remote=True)[2:, ::4]
    np.testing.assert_array_equal(part.numpy(), VALUES[2:, ::4])


@pytest.mark.long
def test_each_worker_reads_its_share_of_a_file_that_none_could_hold(tmp_path):
    values = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1 << 16, 512))
    values[:] = np.arange(len(values))[:, None]
    zarr.create_array(tmp_path / "x.zarr", data=np.asarray(values), chunks=(512, 512))
    write_hdf5(tmp_path / "x.h5", values, chunks=(512, 512))
    flags = "--data-root", tmp_path, "--max-memory", "48MiB"
    with Daemon(*flags) as a, Daemon(*flags) as b, tt.connect([a.address, b.address]) as ctx:
        for name in ("x.npy", "x.zarr", "x.h5"):
            array = tt.open_array(name, remote=True)
            assert array[60_000:60_010, 0].tolist() == list(range(60_000, 60_010))
            with pytest.raises(ResourceExhaustedError):
                array[::2]
            half = tt.open_array(name, remote=True, device=tt.Mesh(ctx.devices))[::2]
            assert [each.shape for each in half.shards] == [(1 << 14, 512)] * 2
            assert float(half.max()) == len(values) - 2
            del half
        assert traffic(ctx) < 1e5

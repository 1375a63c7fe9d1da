"""A seasonal anomaly, with xarray, of a Zarr store that is twice as large as the worker's memory.

    python examples/analysis.py [--plot anomaly.png]

It makes up twelve years of daily temperatures, with a warm last summer. The worker reads them a
season at a time, and only the map that is plotted comes back. It needs the [server] and [examples]
extras.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
import zarr
from matplotlib.figure import Figure

import teletensor as tt

DAYS = np.arange("2013-01-01", "2025-01-01", dtype="datetime64[D]")
LATITUDES, LONGITUDES = np.linspace(-89, 89, 90), np.arange(0, 360, 2)
WORKER_MIB = 128
CHUNK_DAYS = 30


def write_store(path: Path) -> None:
    """Writes the temperatures with zarr alone, as if they had come from somewhere else."""
    rng, north = np.random.default_rng(0), LATITUDES[:, None]
    heat_wave = 3 * np.exp(-(((north - 48) / 15) ** 2) - ((LONGITUDES - 100) / 30) ** 2)
    store = zarr.open_group(path, mode="w")
    store.create_array("time", data=DAYS.astype("datetime64[ns]"))
    shape = len(DAYS), len(LATITUDES), len(LONGITUDES)
    array = store.create_array(
        "temperature", shape=shape, dtype="f4", chunks=(CHUNK_DAYS, *shape[1:])
    )
    for start in range(0, len(DAYS), CHUNK_DAYS):
        days = DAYS[start : start + CHUNK_DAYS, None, None]
        season = -np.cos(2 * np.pi * days.astype(int) / 365.25) * north / 6
        is_hot = (days >= np.datetime64("2024-06-01")) & (days < np.datetime64("2024-09-01"))
        weather = rng.standard_normal((len(days), *shape[1:]), np.float32)
        array[start : start + CHUNK_DAYS] = (
            27 - abs(north) / 2 + season + is_hot * heat_wave + weather
        )


def summers(temperature: tt.FileArray, days: xr.DataArray) -> Iterator[xr.DataArray]:
    """Yields each year's mean from June to August. Only those days are read, and on the worker."""
    for year in np.unique(days.dt.year):
        (wanted,) = np.nonzero(((days.dt.year == year) & (days.dt.season == "JJA")).values)
        coordinates = {"time": days.values[wanted], "latitude": LATITUDES, "longitude": LONGITUDES}
        daily = xr.DataArray(temperature[wanted[0] : wanted[-1] + 1], coordinates)
        yield daily.mean("time").assign_coords(year=year)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--plot", default="anomaly.png", help="where the map goes")
    plot = parser.parse_args().plot
    os.environ["TELETENSOR_MAX_MEMORY"] = f"{WORKER_MIB}MiB"  # The worker inherits it.
    with tempfile.TemporaryDirectory() as folder, tt.local(data_root=folder, numpy="remote") as ctx:
        write_store(Path(folder, "climate.zarr"))
        temperature = tt.open_array("climate.zarr", "temperature", remote=True)
        times = tt.open_array("climate.zarr", "time", remote=True)[:].numpy()
        days = xr.DataArray(times.view("datetime64[ns]"), dims="time")

        means = xr.concat(summers(temperature, days), "year")
        anomaly = means.isel(year=-1) - means.isel(year=slice(-1)).mean("year")
        overall = anomaly.weighted(np.cos(np.deg2rad(anomaly.latitude))).mean()
        figure = Figure(figsize=(9, 4))
        anomaly.rename("summer anomaly, K").plot(ax=figure.subplots())
        figure.savefig(plot)

        size, stats = temperature.size * temperature.dtype.itemsize, ctx.stats()
        print(f"The store has {size >> 20} MiB, and the worker may hold {WORKER_MIB} MiB.")
        print(
            f"The last summer was {float(overall):.2f} K above the others, "
            f"and at most {float(anomaly.max()):.1f} K."
        )
        print(
            f"{stats.bytes_sent + stats.bytes_received:,} bytes went through the client. "
            f"The map is in {plot}."
        )


if __name__ == "__main__":
    main()

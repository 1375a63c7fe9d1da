"""xarray on tensors, against xarray on NumPy's arrays."""

import io

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import teletensor as tt

VALUES = np.random.default_rng(0).normal(size=(60, 3, 4))
VALUES[::7, 1] = np.nan
COORDINATES = {
    "time": pd.date_range("2020-01-01", periods=60, freq="10D"),
    "lat": [-30.0, 0, 60],
    "lon": range(4),
}
OPERATIONS = """
a.mean()
a.sum("time")
a.std("time", ddof=1) + a.var("time")
a.max(["lat", "lon"]) - a.min(["lat", "lon"])
a.median("time")
a.prod("lon")
a.count("time")
a.sum("time", min_count=55)
a.cumsum("time") + a.cumprod("lon")
a.argmax("time")
(a > 0).any("time") & (a > -9).all("time")
a.quantile([0.1, 0.5], "time")
a.quantile(0.3, skipna=False)
a.groupby("time.month").mean()
a.groupby("time.season").max()
a.groupby("time.month") - a.groupby("time.month").mean()
a.resample(time="3MS").mean()
a.rolling(time=5).mean()
a.rolling(time=5, center=True, min_periods=1).max()
a.rolling(time=4).std()
a.coarsen(time=6).mean()
a.where(a > 0)
a.where(a > 0, -1)
xr.where(a > 0, a, 0)
a.fillna(0)
a.isnull()
a.shift(time=2)
a.roll(lon=1)
a.diff("time")
a.differentiate("lat")
a.integrate("lat")
a.weighted(np.cos(np.deg2rad(a.lat))).mean("lat")
a.weighted(np.cos(np.deg2rad(a.lat))).std(["lat", "time"])
a.sel(lat=0, time=slice("2020-02", "2020-05"))
a.isel(time=[3, 1], lon=slice(None, None, -1))
a.reindex(lon=[1, 9])
a.sortby("lat", ascending=False).transpose()
a.stack(point=["lat", "lon"]).unstack()
xr.concat([a, a * 2], "run")
a.expand_dims(run=2).pad(lon=1)
np.exp(a).clip(0, 2).round(1).astype("f4")
a.dot(a, dim="lon")
xr.corr(a, a**3, "time")
a.to_dataset(name="x").assign(y=a + 1).mean("time").to_dataarray()
""".strip().splitlines()


def labelled(values):
    return xr.DataArray(values, COORDINATES, name="heat")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("mode", ["fetch", "strict"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_as_on_numpy(cluster, operation, mode):
    with tt.connect(cluster, numpy=mode):
        found, expected = (
            eval(operation, {"a": labelled(x), "np": np, "xr": xr})
            for x in (tt.asarray(VALUES), VALUES)
        )
        if mode == "strict":
            assert isinstance(found.data, tt.Tensor) and found.dtype == expected.dtype
        xr.testing.assert_allclose(found.copy(data=tt.fetch(found.data)), expected)


@pytest.mark.filterwarnings("ignore:.* fetched ")
def test_plots_files_and_text(cluster, tmp_path):
    with tt.connect(cluster, numpy="remote") as ctx:
        a = labelled(tt.asarray(VALUES))
        for part in a, a[0], a[:, 0, 0]:
            part.plot(ax=(figure := matplotlib.figure.Figure()).subplots())
            figure.savefig(io.BytesIO())
        np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), VALUES[:, 0, 0])
        a.to_netcdf(tmp_path / "a.nc")
        xr.testing.assert_identical(xr.load_dataarray(tmp_path / "a.nc"), labelled(VALUES))
        assert (
            "heat" in repr(a)
            and "heat" in a.to_dataset()._repr_html_()
            and "heat" in repr(a.to_dataset())
        )
        assert a.to_dataframe().equals(labelled(VALUES).to_dataframe())
        before = ctx.stats().round_trips
        counts, *_ = matplotlib.figure.Figure().subplots().hist(tt.arange(5000.0))
        assert counts.tolist() == [500] * 10 and ctx.stats().round_trips - before < 10

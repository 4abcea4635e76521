import numpy as np
import pytest
import xarray as xr

import unidev as ud
from tests.support.arrays import make, read
from unidev._array import indexing

VALUES = np.random.default_rng(0).standard_normal((6, 4)).astype("float32")
VALUES[1, 2] = np.nan
POINTS = xr.DataArray([3, 0, 2], dims="point")

COMPUTATIONS = {
    "arithmetic": lambda a: (a * 2 - a.T) / 3 + 1,
    "broadcasting": lambda a: a.isel(time=0) * a.isel(place=0),
    "sin": np.sin,
    "mean": lambda a: a.mean("time"),
    "mean with NaN": lambda a: a.mean("time", skipna=False),
    "std": lambda a: a.std("time", ddof=1),
    "std with NaN": lambda a: a.std("time", ddof=1, skipna=False),
    "std of all": lambda a: a.std(),
    "sum": lambda a: a.sum("place"),
    "max": lambda a: a.max("time"),
    "argmax": lambda a: a.argmax("time"),
    "count": lambda a: a.count("time"),
    "cumsum": lambda a: a.cumsum("time"),
    "where": lambda a: a.where(a > 0),
    "where of three": lambda a: xr.where(a > 0, a, -1),
    "fillna": lambda a: a.fillna(0),
    "clip": lambda a: a.clip(0, 1),
    "round": lambda a: a.round(1),
    "groupby mean": lambda a: a.groupby("season").mean(),
    "groupby anomaly": lambda a: a.groupby("season") - a.groupby("season").mean(),
    "concat": lambda a: xr.concat([a, a + 1], "time"),
    "concat on a new axis": lambda a: xr.concat([a, a + 1], "run"),
    "matmul": lambda a: a.fillna(0) @ a.fillna(0).rename(place="other"),
    "dot of some axes": lambda a: xr.dot(a.fillna(0), a.fillna(0), dim="time"),
    "weighted mean": lambda a: a.weighted(abs(a.isel(place=0))).mean("time"),
    "sel": lambda a: a.sel(time=[4, 0]),
    "diff": lambda a: a.diff("time"),
    "stack": lambda a: a.stack(both=("place", "time")),
    "astype": lambda a: a.fillna(0).astype("int32"),
    "deep copy": lambda a: a.copy(deep=True),
    "shift": lambda a: a.shift(time=2),
    "shift of integers": lambda a: a.fillna(0).astype("int32").shift(place=-1, fill_value=7),
    "pad with the mean": lambda a: a.pad(time=1, mode="mean"),
    "roll": lambda a: a.roll(time=1),
    "pad": lambda a: a.pad(place=(1, 2), mode="edge"),
    "rolling mean": lambda a: a.rolling(time=3, center=True, min_periods=1).mean(),
    "rolling max of two axes": lambda a: a.rolling(time=2, place=2).max(),
    "rolling median": lambda a: a.rolling(time=3).median(),
    "rolling windows": lambda a: a.rolling(time=2).construct("window", stride=2),
    "coarsen": lambda a: a.drop_vars("season").coarsen(time=4, boundary="pad").mean(),
    "median": lambda a: a.median("time"),
    "median with NaN": lambda a: a.median("time", skipna=False),
    "quantile": lambda a: a.quantile([0.1, 0.5], "time"),
    "quantile with NaN": lambda a: a.quantile(0.3, "time", skipna=False, method="lower"),
    "cumsum of integers": lambda a: (a > 0).astype("int32").cumsum("time"),
    "groupby median": lambda a: a.groupby("season").median(),
    "groupby map": lambda a: a.groupby("season").map(lambda group: group - group.max("time")),
    "groupby_bins": lambda a: a.groupby_bins("time", [-1, 2, 5]).sum(),
    "resample": lambda a: dated(a).resample(time="2D").mean(),
    "resample upwards": lambda a: dated(a).resample(time="12h").ffill(),
    "reindex": lambda a: a.reindex(time=[1, 9, 0]),
    "sortby": lambda a: a.sortby("time", ascending=False),
    "unstack": lambda a: a.drop_vars("season").stack(both=("time", "place")).unstack(),
    "differentiate": lambda a: a.differentiate("time"),
    "integrate": lambda a: a.integrate("time"),
    "cumulative_integrate": lambda a: a.cumulative_integrate("time"),
    "isin": lambda a: a.round().isin([0, 1]),
    "corr": lambda a: xr.corr(a, a * a, "time"),
    "cross": lambda a: xr.cross(a[:, :3], a[:, 1:], dim="place"),
    "combine_first": lambda a: a[:4].combine_first(a[2:] + 1),
    "points": lambda a: a.isel(time=POINTS, place=POINTS),
    "points of one axis": lambda a: a.T.isel(time=POINTS.expand_dims(run=2)),
    "points from argmax": lambda a: a.drop_vars(["time", "season"]).isel(time=a.argmax("time")),
    "rows and columns": lambda a: a.isel(time=[4, 0], place=[1, 3, 1]),
    "assigned points": lambda a: assigned(a, time=POINTS, place=POINTS),
    "assigned rows and columns": lambda a: assigned(a, time=[0, 2], place=[1, 3]),
    "assigned slices": lambda a: assigned(a, time=slice(1, 3)),
    "assigned element": lambda a: assigned(a, time=1, place=0),
    "np.any": lambda a: np.any(a > 0, axis=0),
    "np.all": lambda a: np.all(a > 0),
    "np.mean of booleans": lambda a: np.mean(a > 0, axis=1),
    "np.std of integers": lambda a: np.std(a.fillna(0).astype("int32"), ddof=1),
    "np.var of integers": lambda a: np.var(a.fillna(0).astype("int32"), 0, "float32"),
    "chunked mean": lambda a: a.chunk(time=3).mean("time").compute(),
}


def labelled(data):
    return xr.DataArray(data, dims=("time", "place"), coords={"time": range(6), "season": ("time", list("abaabb"))})


def assigned(a, **key):
    a = a.copy()
    a[key] = 7
    return a


def dated(a):
    return a.assign_coords(time=xr.date_range("2020-01-01", periods=6))


@pytest.mark.parametrize("name", COMPUTATIONS)
def test_a_computation_keeps_the_backend_and_gives_numpys_values(device, name):
    expected = COMPUTATIONS[name](labelled(VALUES))
    result = COMPUTATIONS[name](labelled(ud.asarray(make(VALUES, device))))
    assert (type(result.data), result.data.device) == (ud.UniArray, device)
    assert (result.dims, result.shape, result.dtype.kind) == (expected.dims, expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(read(result.data.native), expected.data, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in COMPUTATIONS if name.startswith(("assigned", "points"))])
def test_indexing_needs_nothing_that_a_gpu_would_refuse(name, monkeypatch):
    """torch's CPU stands in for a GPU."""

    def require_together(arrays):
        assert len({x.device for x in arrays}) == 1

    monkeypatch.setattr(indexing, "require_together", require_together)
    monkeypatch.setattr(ud.UniArray, "__array__", lambda *args, **options: pytest.fail("it went through NumPy"))
    COMPUTATIONS[name](labelled(ud.asarray(make(VALUES, "torch:cpu"))))


def test_coordinates_take_only_indices_on_the_host(device):
    a = labelled(ud.asarray(make(VALUES, device)))
    if "cuda" in device:
        with pytest.raises(TypeError, match="never downloaded"):
            a.isel(time=a.argmax("time"))
    else:
        assert a.isel(time=a.argmax("time")).time.values.tolist() == np.nanargmax(VALUES, 0).tolist()


def test_a_labelled_array_prints_and_takes_an_operator_from_the_left(device):
    x = ud.asarray(make(VALUES, device))
    assert "time: 6" in repr(labelled(x))
    assert (x + labelled(x)).data.device == device


def test_a_refused_assignment_names_its_cause():
    with pytest.raises(ValueError, match="read-only"):
        labelled(ud.asarray(np.broadcast_to(VALUES, VALUES.shape)))[POINTS, POINTS] = 1


def test_other_arrays_are_indexed_as_before():
    def adapter(x):
        return type(xr.core.indexing.as_indexable(x))

    x = make(VALUES, "jax:cpu")
    assert adapter(x) is xr.core.indexing.ArrayApiIndexingAdapter is not adapter(ud.asarray(x))


def test_gpu_values_are_not_downloaded_unasked(gpu_device):
    with pytest.raises(TypeError, match="never downloaded"):
        _ = labelled(ud.asarray(make(VALUES, gpu_device))).values

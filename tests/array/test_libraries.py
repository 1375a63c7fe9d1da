"""Other people's code, unchanged, on remote tensors."""

import einops.array_api
import numpy as np
import pytest
import scipy.fft
import scipy.special
import scipy.stats
import sklearn
from sklearn import datasets, metrics, preprocessing
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture

import teletensor as tt
from teletensor._core.nest import leaves

pytestmark = pytest.mark.long

DIGITS = datasets.load_digits(return_X_y=True)
DIABETES = datasets.load_diabetes(return_X_y=True)


@pytest.fixture
def ctx(cluster):
    with (
        tt.connect(cluster, default_float=tt.float64) as context,
        sklearn.config_context(array_api_dispatch=True),
    ):
        yield context


@pytest.mark.parametrize(
    ("estimator", "data", "attribute", "method"),
    [
        (PCA(10, svd_solver="full"), DIGITS, "components_", "transform"),
        (PCA(10, svd_solver="covariance_eigh"), DIGITS, "components_", "transform"),
        (Ridge(solver="svd"), DIABETES, "coef_", "predict"),
        (LinearDiscriminantAnalysis(), DIGITS, "coef_", "predict_proba"),
        (
            GaussianMixture(3, reg_covar=1, init_params="random", random_state=0, max_iter=200),
            DIGITS,
            "precisions_",
            "score_samples",
        ),
        (preprocessing.StandardScaler(), DIGITS, "scale_", "transform"),
        (preprocessing.MinMaxScaler(), DIABETES, "scale_", "transform"),
        (preprocessing.MaxAbsScaler(), DIABETES, "scale_", "transform"),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_estimators_match_numpy_and_the_data_stays(ctx, estimator, data, attribute, method):
    x, y = map(tt.asarray, data)
    before = ctx.stats().bytes_received
    remote = sklearn.clone(estimator).fit(x, y)
    results = [getattr(remote, attribute), getattr(remote, method)(x)]
    assert ctx.stats().bytes_received - before < x.nbytes / 10
    assert [each.device for each in results] == [x.device] * 2
    local = estimator.fit(*data)
    expected = [getattr(local, attribute), getattr(local, method)(data[0])]
    for ours, theirs in zip(tt.fetch(results), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: metrics.accuracy_score(y, y // 2 * 2),
        lambda x, y: metrics.roc_curve(y == 3, x[:, 20]),
        lambda x, y: metrics.r2_score(x[:, 20], x[:, 21]),
        lambda x, y: metrics.mean_squared_error(x[:, 20], x[:, 21]),
        lambda x, y: metrics.pairwise.rbf_kernel(x, x[:5]),
        lambda x, y: scipy.special.logsumexp(x, axis=1),
        lambda x, y: scipy.special.erf(x / 9) + scipy.special.gammaln(x + 1),
        lambda x, y: scipy.stats.zscore(x[:, 20:23]),
        lambda x, y: scipy.stats.skew(x[:, 20:23]),
        lambda x, y: tuple(scipy.stats.ttest_ind(x[:, 20], x[:, 21])),
        lambda x, y: tuple(scipy.stats.pearsonr(x[:, 20], x[:, 21])),
        lambda x, y: scipy.stats.entropy(x, axis=1),
        lambda x, y: scipy.fft.irfft(scipy.fft.rfft(x) * 2),
        lambda x, y: einops.array_api.reduce(x, "b (h 2 w) -> h w", "mean", w=8),
        lambda x, y: einops.array_api.rearrange([x, x], "k b (h w) -> b w (k h)", w=8),
        lambda x, y: einops.array_api.repeat(y, "b -> b c", c=2),
    ],
)
def test_functions_match_numpy_and_the_data_stays(ctx, call):
    x, y = map(tt.asarray, DIGITS)
    before = ctx.stats().bytes_received
    actual = call(x, y)
    assert ctx.stats().bytes_received - before < y.nbytes / 4
    for ours, theirs in zip(leaves(tt.fetch(actual)), leaves(call(*DIGITS)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=1e-9)

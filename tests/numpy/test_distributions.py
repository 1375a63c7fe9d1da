"""Generators' distributions, against samples from NumPy's."""

import numpy as np
import pytest
import scipy.stats

import teletensor as tt

pytestmark = pytest.mark.usefixtures("strict")
COUNT = 20_000
CALLS = [
    "exponential(2.5)",
    "standard_exponential()",
    "gamma(0.3,2)",
    "standard_gamma(7)",
    "beta(0.5,3)",
    "chisquare(3)",
    "f(4,9)",
    "standard_t(3)",
    "standard_cauchy()",
    "lognormal(1,0.5)",
    "laplace(1,2)",
    "logistic(1,2)",
    "gumbel(1,2)",
    "rayleigh(2)",
    "weibull(1.5)",
    "pareto(3)",
    "power(2)",
    "triangular(0,1,4)",
    "poisson(3)",
    "poisson(900)",
    "binomial(10,0.3)",
    "binomial(5000,0.9)",
    "negative_binomial(3,0.4)",
    "geometric(0.2)",
    "dirichlet([0.2,1,5])",
    "multinomial(9,[0.2,0.5,0.3])",
    "multivariate_normal([1,2],[[2,-1],[-1,1]])",
    "choice(5)",
    "choice([3.0,7,9],p=[0.7,0,0.3])",
]


def assert_alike(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    pairs = zip(ours.reshape(len(ours), -1).T, theirs.reshape(len(ours), -1).T, strict=True)
    for first, second in [
        *pairs,
        (ours.reshape(len(ours), -1).prod(1), theirs.reshape(len(ours), -1).prod(1)),
    ]:
        assert scipy.stats.ks_2samp(first, second, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("call", CALLS)
def test_the_distribution_is_numpys(call):
    sized = f"rng.{call[:-1]}{',' * (call[-2] != '(')}size={COUNT})"
    ours, again, theirs = (eval(sized, {"rng": x.random.default_rng(0)}) for x in (tt, tt, np))
    assert_alike(ours.numpy(), theirs)
    assert tt.array_equal(ours, again)
    one, other = (eval(f"rng.{call}", {"rng": x.random.default_rng(0)}) for x in (tt, np))
    assert one.numpy().shape == np.shape(other)


@pytest.mark.parametrize("name", ["gamma", "poisson", "chisquare", "exponential"])
def test_each_element_has_its_own_parameter(name):
    ours, theirs = (
        getattr(x.random.default_rng(0), name)([1, 50], size=(COUNT, 2)) for x in (tt, np)
    )
    assert_alike(ours.numpy(), theirs)


def test_edges():
    rng = tt.random.default_rng(0)
    assert rng.binomial([0, 5, 5], [0.5, 0, 1]).tolist() == [0, 0, 5]
    assert (rng.poisson(0).item(), rng.gamma(0).item(), rng.geometric(1).item()) == (0, 0, 1)
    assert tt.isfinite(rng.beta(1e-3, 1e-3, 1000)).all()
    assert rng.poisson(2, (0, 3)).numpy().shape == (0, 3)


@pytest.mark.parametrize(
    "call",
    [
        "gamma(-1)",
        "poisson([1,-1])",
        "binomial(3,1.5)",
        "beta(0,1)",
        "triangular(2,1,3)",
        "choice(0)",
        "choice(3,4,False)",
        "choice(2,p=[1,1])",
        "choice(3,2,False,[1,0,0])",
        "multinomial(3,[0.9,0.9,0])",
        "multivariate_normal([0,0],[[1,2],[2,1]])",
    ],
)
def test_bad_parameters(call):
    with pytest.raises(ValueError, match=call.split("(")[0]):
        eval(f"rng.{call}", {"rng": tt.random.default_rng(0)}).numpy()


def test_choice_without_replacement():
    rng, chances = tt.random.default_rng(0), [0.6, 0.3, 0.1, 0]
    assert sorted(rng.choice(tt.arange(9) * 2, (3, 3), replace=False).ravel().tolist()) == [
        *range(0, 18, 2)
    ]
    ours = tt.stack([rng.choice(4, 2, False, chances) for _ in range(500)]).numpy()
    assert_alike(
        ours, np.array([np.random.default_rng(n).choice(4, 2, False, chances) for n in range(500)])
    )
    assert rng.choice(tt.ones((2, 5)), 3, axis=1).shape == (2, 3)


def test_shuffles():
    rng, rows, items = tt.random.default_rng(0), np.arange(60).reshape(20, 3), [*range(20)]
    x = tt.asarray(rows)
    rng.shuffle(x)
    rng.shuffle(items)
    assert x.tolist() != rows.tolist() == sorted(x.tolist())
    assert items != sorted(items) == [*range(20)]
    mixed = rng.permuted(rows, axis=0).numpy()
    assert (np.sort(mixed, 0) == rows).all() and (np.diff(mixed) != 1).any()

"""A user's model gives a chunk of rows the densities that they have among all the rows."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import ppmix
from ppmix._reading.spelling import OwnModel
from ppmix._util.isolation import scoped

N = 60
RNG = np.random.default_rng(0)
Y = RNG.normal(1, 2, N)
T = RNG.uniform(1, 5, N)
GROUPS = np.arange(N) % 4
COUNTS = RNG.integers(0, 9, N).astype(float)
W = np.array([0.2, 0.5, 0.3])
A = np.array([-1.0, 0.5, 2.0])
VALUES = {"w": W, "a": A, "shift": np.array([0.1, -2.0, 0.7, 1.5])}


def prior(k):
    w = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
    return w, numpyro.sample("a", dist.Normal(0, 3).expand([k]))


def assigned(x, k, component):
    w, a = prior(k)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        numpyro.sample("y", component(a, z), obs=x)


def mixed(x, w, components):
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Mixture(dist.Categorical(w), components), obs=x)


def normal(y, mean, sd=1.0, w=W):
    return np.log(w) + stats.norm.logpdf(y[:, None], mean, sd)


def standard(t, like=T):
    return (t - like.mean()) / like.std()


def sites(model, x, k=3, values=VALUES, **extras):
    return handlers.trace(handlers.substitute(model, values)).get_trace(x, k, **extras)


def densities(model, x, extras, k=3, values=VALUES):
    """As the data pass takes them: under a trace, from rows with two axes."""

    def joint(x, extras, values):
        site = list(sites(model, x, k, values, **extras).values())[-1]
        return site["fn"].component_log_probs(site["value"])

    with scoped():
        return np.asarray(jax.jit(joint)(x.reshape(len(x), -1), extras, values))


def centred(x, k, covariates):
    w, a = prior(k)
    mixed(x, w, dist.Normal(x.mean() + a * standard(covariates, covariates)[:, None], np.std(x)))


def design_matrix(x, k, covariates):
    design = np.column_stack([np.ones(len(x)), standard(np.log(covariates), np.log(covariates))])
    assigned(x, k, lambda a, z: dist.Normal((design * a[z, None]).sum(1), 1))


def gated(x, k, covariates, errors):
    _, a = prior(k)
    w = jax.nn.softmax(covariates[:, None] * a)
    mixed(x, w, dist.Normal(a, jnp.hypot(jax.nn.softplus(a), errors[:, None])))


def by_group(x, k, groups):
    shift = numpyro.sample("shift", dist.Normal(0, 1).expand([groups.max() + 1]))
    assigned(x, k, lambda a, z: dist.Normal(a[z] + shift[groups], 1))


def constants(x, k, covariates):
    assigned(x, k, lambda a, z: dist.Normal(a[z] * covariates, np.array([1.0, 2.0, 3.0])[z]))


def censored(x, k):
    assigned(x, k, lambda a, z: dist.RightCensoredDistribution(dist.Normal(a[z], 1), x > 2))


def transformed(x, k):
    w, a = prior(k)
    mixture = dist.MixtureSameFamily(dist.Categorical(w), dist.Normal(a, 1))
    stretch = dist.transforms.AffineTransform(1.0, 2.0)
    numpyro.sample("y", dist.TransformedDistribution(mixture, stretch), obs=x)


def censored_densities(y):
    return np.where(y[:, None] > 2, np.log(W) + stats.norm.logsf(y[:, None], A), normal(y, A))


def bounded(x, k):
    assigned(x, k, lambda a, z: dist.Uniform(a[z] - 3, a[z] + 3))


def unlike(x, k):
    w, a = prior(k)
    mixed(x, w, [dist.Normal(a[0], 1), dist.Laplace(a[1], 2), dist.Cauchy(a[2], 1)])


def unlike_densities(y, **_):
    each = stats.norm(A[0], 1), stats.laplace(A[1], 2), stats.cauchy(A[2], 1)
    return np.log(W) + np.column_stack([one.logpdf(y) for one in each])


OPEN = {
    centred: lambda y, covariates: normal(y, Y.mean() + A * standard(covariates)[:, None], Y.std()),
    design_matrix: lambda y, covariates: normal(
        y, A * (1 + standard(np.log(covariates), np.log(T)))[:, None]
    ),
    gated: lambda y, covariates, errors: normal(
        y,
        A,
        np.hypot(np.logaddexp(0, A), errors[:, None]),
        special.softmax(covariates[:, None] * A, 1),
    ),
    by_group: lambda y, groups: normal(y, A + VALUES["shift"][groups, None]),
    constants: lambda y, covariates: normal(y, A * covariates[:, None], [1, 2, 3]),
    censored: censored_densities,
    transformed: lambda y: normal(y, 1 + 2 * A, 2),
    bounded: lambda y: np.log(W) + stats.uniform.logpdf(y[:, None], A - 3, 6),
    unlike: unlike_densities,
}
FITTED = {"covariates": T, "errors": T / 5, "groups": GROUPS}
NEW = {"covariates": np.array([9.0, 0.5, 7.0]), "errors": np.ones(3), "groups": np.array([1, 0, 1])}


@pytest.mark.parametrize("function", OPEN, ids=lambda function: function.__name__)
def test_new_rows_get_the_densities_of_the_model_as_it_was_fitted(function):
    names = [name for name in FITTED if name in function.__code__.co_varnames]
    model = OwnModel(function, Y, {name: FITTED[name] for name in names}, 3)
    y = np.array([0.3, 2.5, -1.0])
    new = {name: NEW[name] for name in names}
    found = densities(model, y, model.extras_for(y, new))
    np.testing.assert_allclose(found, OPEN[function](y, **new), rtol=1e-9)


def test_a_chunk_keeps_the_prior_of_all_the_rows():
    def function(x, k, covariates):
        w = numpyro.sample("w", dist.Dirichlet(np.ones(k)))
        a = numpyro.sample("a", dist.Normal(np.median(x), len(x) / covariates.std()).expand([k]))
        mixed(x, w, dist.Normal(a * covariates[:, None], 1))

    model = OwnModel(function, Y, {"covariates": T}, 2)
    with scoped():
        found = sites(model, Y[:5], covariates=T[:5])["a"]["fn"].base_dist
    assert (found.loc, found.scale) == (np.median(Y), N / T.std())


def closed_over(x, k, t=None):
    assigned(x, k, lambda a, z: dist.Normal(a[z] * (T if t is None else t), 1))


def trend(x, k):
    assigned(x, k, lambda a, z: dist.Normal(a[z] * jnp.arange(len(x)), 1))


@pytest.mark.parametrize(
    ("function", "t"),
    [(closed_over, T), (partial(closed_over, t=2 * T), 2 * T), (trend, np.arange(N))],
    ids=["global", "partial", "trend"],
)
def test_a_closed_over_array_goes_with_the_fitted_rows_alone(function, t):
    model = OwnModel(function, Y, {}, 2)
    chunk = {name: values[7:10] for name, values in model.extras_for(Y, {}).items()}
    np.testing.assert_allclose(densities(model, Y[7:10], chunk), normal(Y, A * t[:, None])[7:10])
    for other in (Y[:9], Y[::-1]):
        with pytest.raises(ValueError, match="covariates="):
            model.extras_for(other, {})


def two_sites(x, k):
    w, a = prior(k)
    with numpyro.plate("rows", len(x)):
        z = numpyro.sample("z", dist.Categorical(w))
        grade = dist.Categorical(logits=a[z, None] * np.arange(9))
        numpyro.sample("grade", grade, obs=x[:, 1].astype(int))
        numpyro.sample("size", dist.Normal(a[z] * x[:, 1], 0.01), obs=x[:, 0])


def test_sites_that_share_an_assignment_observe_their_columns():
    x = np.column_stack([Y, COUNTS])
    model = pickle.loads(pickle.dumps(OwnModel(two_sites, x, {}, 2)))
    rows = np.array([[1.0, 2.0], [np.nan, 3.0], [1.0, 2.5]])
    chances = special.softmax(A * np.arange(9)[:, None], 0)
    counts = np.vstack([np.log(chances[2:4]), np.full(3, -np.inf)])
    sizes = np.nan_to_num(stats.norm.logpdf(rows[:, :1], A * rows[:, 1:], 0.01))
    np.testing.assert_allclose(densities(model, rows, {}), np.log(W) + counts + sizes)
    with scoped():
        mixture = sites(model, x)["x"]["fn"]
        drawn = np.asarray(jax.jit(lambda key: mixture.sample(key, (4000,)))(jax.random.key(0)))
    assert drawn[:, 1].mean() == pytest.approx(np.arange(9) @ chances @ W, abs=0.2)
    assert np.abs(drawn[:, :1] - A * drawn[:, 1:]).min(1).max() < 0.06


def test_a_bernoulli_assignment_chooses_between_two_components():
    def function(x):
        share = numpyro.sample("share", dist.Beta(1, 1))
        with numpyro.plate("rows", len(x)):
            wild = numpyro.sample("wild", dist.Bernoulli(share))
            numpyro.sample("y", dist.Laplace(0, jnp.where(wild, 5.0, 1.0)), obs=x)

    model = OwnModel(function, Y, {}, 4)
    expected = np.log([0.9, 0.1]) + stats.laplace.logpdf(Y[:, None], 0, [1, 5])
    assert model.written_k == 2
    np.testing.assert_allclose(densities(model, Y, {}, 2, {"share": 0.1}), expected)


def test_a_function_with_a_kink_keeps_its_own_derivatives():
    def function(x, k, covariates):
        assigned(x, k, lambda a, z: dist.Normal(jax.nn.softplus(a[z] * covariates), 1))

    model = OwnModel(function, Y, {"covariates": T}, 3)

    def first(a):
        site = sites(model, Y[:1], values=VALUES | {"a": a * np.ones(3)}, covariates=T[:1])["y"]
        return site["fn"].component_log_probs(Y[:1])[0, 0]

    with scoped():
        slope, bend = jax.jit(jax.value_and_grad(jax.grad(first)))(0.0)
    residual = Y[0] - np.log(2)
    assert (slope, bend) == pytest.approx((residual * T[0] / 2, (residual - 1) * T[0] ** 2 / 4))


def test_as_many_groups_or_components_as_rows_are_no_latents_of_the_rows():
    model = OwnModel(by_group, Y[:4], {"groups": GROUPS[:4]}, 3)
    found = densities(model, Y[:2], {"groups": GROUPS[2:4]})
    np.testing.assert_allclose(found, OPEN[by_group](Y[:2], GROUPS[2:4]))
    with pytest.raises(ValueError, match="group of row 1 was not fitted"):
        model.extras_for(Y[:2], {"groups": np.array([0, -1])})
    with pytest.raises(ValueError, match="pass groups="):
        model.extras_for(Y[:2], {})


def chain_by_scan(x, k):
    w, a = prior(k)

    def step(before, y):
        state = numpyro.sample("state", dist.Categorical((w + jnp.eye(k)[before]) / 2))
        numpyro.sample("y", dist.Normal(a[state], 1), obs=y)
        return state, None

    scan(step, 0, x)


def chain_by_loop(x, k):
    w, a = prior(k)
    state = 0
    for i, y in enumerate(x):
        state = numpyro.sample(f"state_{i}", dist.Categorical((w + jnp.eye(k)[state]) / 2))
        numpyro.sample(f"y_{i}", dist.Normal(a[state], 1), obs=y)


def with_site(prior):
    def component(a, z):
        return dist.Normal(a[z] + numpyro.sample("extra", prior), 1)

    return lambda x, k: assigned(x, k, component)


def sticky(x, k):
    def component(a, z):
        numpyro.factor("sticky", jnp.sum(z[1:] == z[:-1]))
        return dist.Normal(a[z], 1)

    assigned(x, k, component)


def by_logsumexp(x, k):
    w, a = prior(k)
    joint = jnp.log(w) + dist.Normal(a, 1).log_prob(x[:, None])
    numpyro.factor("likelihood", jax.nn.logsumexp(joint, 1).sum())


def one_assignment(x, k):
    w, a = prior(k)
    numpyro.sample("y", dist.Normal(a[numpyro.sample("z", dist.Categorical(w))], 1), obs=x)


def lagged(roll):
    return lambda x, k: assigned(x, k, lambda a, z: dist.Normal(a[z] * roll(x, 1), 1))


BAD = {
    "'state' is drawn in a scan.*Markov": chain_by_scan,
    "'state_1' is a second discrete site, after 'state_0'": chain_by_loop,
    "'y' .*not independent.*Markov": lambda x, k: assigned(
        x, k, lambda a, z: dist.Normal(a[z] + a[jnp.roll(z, 1)], 1)
    ),
    "'y' .*other rows.*Markov": lambda x, k: assigned(
        x, k, lambda a, z: dist.Normal(jnp.cumsum(a[z]), 1)
    ),
    "'y' uses other rows of x": lagged(jnp.roll),
    "'y' uses other rows of x, so": lagged(np.roll),
    "'sticky' depends on the assignments 'z'": sticky,
    "'extra' is a second discrete site": with_site(dist.Bernoulli(0.1)),
    "'extra' is a continuous latent for each row": with_site(dist.Normal(0, 1)),
    "factor 'likelihood' .*logsumexp": by_logsumexp,
    r"'z' is discrete and has shape \(\)": one_assignment,
    "'y' observes something other than x": lambda x, k: closed_over(x - 1, k),
    "'y' is a Normal, which is no mixture": lambda x: numpyro.sample(
        "y", dist.Normal(T * numpyro.sample("a", dist.Normal(0, 1)), 1), obs=x
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_what_is_no_mixture_of_independent_rows_is_refused_by_name(message):
    with pytest.raises(ValueError, match=f"(?s){message}.*ppmix fits mixtures whose rows"):
        ppmix.fit(Y, BAD[message])


def test_probabilities_that_do_not_sum_to_one_are_refused():
    def levels(x, k):
        assigned(x, k, lambda a, z: dist.Categorical(jnp.exp(a[z, None] * np.arange(9))))

    with pytest.raises(ValueError, match="probs at site 'y' must be probabilities"):
        ppmix.fit(COUNTS, levels)


def test_streamed_rows_cannot_bring_a_closed_over_array():
    with pytest.raises(ValueError, match=r"streamed.*covariates="):
        ppmix.fit(lambda: iter([Y[:, None]]), lambda x, k: closed_over(x[:, 0], k))


@pytest.mark.parametrize(
    ("function", "given", "message"),
    [
        (bounded, {"errors": T}, "errors= was given, but the model has no argument 'errors'"),
        (gated, {"covariates": T}, "needs 'errors': pass errors="),
        (lambda x, k, age: None, {}, "needs the argument 'age'.*partial"),
        (lambda covariates, x: None, {"covariates": T}, "first argument must be the rows"),
    ],
)
def test_arguments_that_do_not_match_the_model_are_refused(function, given, message):
    with pytest.raises(TypeError, match=message):
        ppmix.fit(Y, function, **given)

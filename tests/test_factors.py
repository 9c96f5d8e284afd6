"""The protocol of a factor, and the learning of the Normal-Wishart prior."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy.special import multigammaln
from scipy.stats import multivariate_t

import ppmix
from ppmix._reading.reading import Reading
from ppmix.distributions import Mixture, MultivariateNormal, Wishart
from ppmix.guides import Components, Factor, NormalWishart, Statistics, wishart
from ppmix.guides.factor import Learned
from ppmix.guides.normal_wishart import narrowing

RNG = np.random.default_rng(0)
X = RNG.standard_normal((40, 2))


def test_the_manual_lists_the_members_of_a_factor():
    manual = (Path(__file__).parents[1] / "docs" / "own-models.md").read_text("utf-8")

    def listed(heading):
        table = manual.split(f"| {heading} |")[1].split("\n\n")[0]
        return set(re.findall(r"`(\w+)", " ".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))))

    members = {name for name in dir(Factor) if not name.startswith("_")} - {"q", "sites"}
    assert listed("Required") == Factor.__abstractmethods__ | {"roles"}
    assert listed("Optional") == members - Factor.__abstractmethods__


def test_the_evidence_of_a_narrowing_is_the_product_of_the_predictives():
    x, dof, scatter, beta = 0.1 * X[:12] + 1, 4.0, np.array([[2.0, 0.3], [0.3, 1.0]]), 0.5

    def by_rows(s):
        mean, rows, nu, matrix, total = np.zeros(2), s * beta, dof, s * scatter, 0
        for row in x:
            total += multivariate_t(mean, matrix * (rows + 1) / (rows * (nu - 1)), nu - 1).logpdf(
                row
            )
            matrix = matrix + rows / (rows + 1) * np.outer(row - mean, row - mean)
            mean, rows, nu = (rows * mean + row) / (rows + 1), rows + 1, nu + 1
        return total

    prior = NormalWishart(
        mean=np.zeros((1, 2)),
        mean_precision=np.array([beta]),
        dof=dof,
        scatter=scatter[None, None],
        normalised=True,
        inverted=False,
    )
    at, n = Components.gaussian(np.ones(1), prior.mean, np.eye(2)[None, None]), np.array([12.0])
    stats = Statistics(at, n, n, n, n, x.sum(0)[None], (x.T @ x)[None, None], 0.0, 12.0)
    narrow, plain = (narrowing.log_evidence(prior, stats, np.array([s]))[0] for s in (0.02, 1.0))
    assert narrow - plain == pytest.approx(by_rows(0.02) - by_rows(1.0))

    fitted = prior.posterior(stats)
    fitted = replace(fitted, q=fitted.q._replace(narrowing=np.array([0.5])))
    best = narrowing.learn(fitted, 0.0)
    less, least, more = (
        replace(fitted, q=fitted.q._replace(narrowing=best * by)).penalty()
        for by in (0.99, 1, 1.01)
    )
    assert least < min(less, more)


@pytest.mark.parametrize("shape", [(3,), (3, 3)])
def test_a_leap_raises_the_evidence_of_the_wishart(shape):
    rng = np.random.default_rng(1)
    groups = [rng.standard_normal((n, 3)) * [1, 2, 3] for n in (4, 6, 9, 5)]
    rows, sums = np.array([len(g) for g in groups]), np.array([g.T @ g for g in groups])

    def evidence(dof, scatter):
        after = (
            multigammaln((dof + rows) / 2, 3)
            - (dof + rows) / 2 * np.linalg.slogdet(scatter + sums)[1]
        )
        return (after - multigammaln(dof / 2, 3) + dof / 2 * np.linalg.slogdet(scatter)[1]).sum()

    learned = {
        "dof": Learned("dof", (), 1.0, np.zeros(()), 3.0, 100.0),
        "scatter": Learned("scatter", shape, 1.0, np.zeros((1, 1, 3, 3)), 0.0, np.inf),
    }
    dof, scatter = 4.0, np.eye(3)[None, None]
    for _ in range(3):
        before = evidence(dof, scatter[0, 0])
        dof, scatter = wishart.leap(dof, scatter, learned, np.linalg.inv(scatter[0] + sums), rows)
        assert evidence(dof, scatter[0, 0]) > before


def observe(x, k, means, precisions):
    numpyro.sample("x", Mixture(np.full(k, 1 / k), means, precisions), obs=x)


@pytest.mark.parametrize(("off_diagonal", "route"), [(0.0, "closed"), (0.9, "general")])
def test_a_diagonal_is_learned_in_closed_form_only_above_a_diagonal_floor(off_diagonal, route):
    def model(x, k):
        extra = numpyro.param("extra", np.ones(2), constraint=constraints.positive)
        scatter = np.array([[1, off_diagonal], [off_diagonal, 1]]) + np.eye(2) * extra
        with numpyro.plate("components", k):
            precisions = numpyro.sample("precisions", Wishart(4.0, rate_matrix=scatter))
            prior = MultivariateNormal(np.zeros(2), precision_matrix=precisions)
            observed = numpyro.sample("means", prior), precisions
        observe(x, k, *observed)

    assert Reading(model, X).any_guide.factor("components").route.startswith(route)


@pytest.mark.parametrize(("shape", "route"), [([2.0, 2.0], "closed"), ([2.0, 5.0], "general")])
def test_a_narrowing_is_learned_in_closed_form_only_under_one_dof(shape, route):
    def model(x, k):
        s = numpyro.param("s", np.ones(k), constraint=constraints.positive)[:, None]
        precisions = numpyro.sample("precisions", dist.Gamma(np.array(shape), s).to_event(2))
        means = numpyro.sample("means", dist.Normal(0.0, (s * precisions) ** -0.5).to_event(2))
        observe(x, k, means, precisions)

    assert Reading(model, X).any_guide.factor("components").route.startswith(route)


def test_one_normal_over_all_the_means_takes_the_general_route():
    def model(x, k):
        precisions = numpyro.sample("precisions", dist.Gamma(np.full(k, 2.0), 1.0).to_event(1))
        means = numpyro.sample("means", dist.MultivariateNormal(np.zeros(k), np.eye(k) + 1))
        observe(x, k, means[:, None], precisions[:, None])

    assert Reading(model, X[:, :1]).any_guide.factor("components").route.startswith("general")


def test_mml_takes_at_most_half_of_a_class_s_labelled_rows():
    sizes = np.array([20, 40])
    z = np.repeat([0, 1], sizes)
    x = 30 * np.eye(2, 10)[z] + np.random.default_rng(2).standard_normal((60, 10))
    labels = np.where(np.isin(np.arange(60), [0, 1, 2, 3, 20, 21, 22, 23]), z, -1)
    fit = ppmix.fit(x, ppmix.models.dnw(1.0), "mml", labels=labels, unlabelled=-1, n_components=2)
    np.testing.assert_allclose(fit.weights, (sizes - 2) / (sizes - 2).sum(), atol=1e-6)


@pytest.mark.parametrize("first", [30, 40, 70])
def test_mml_keeps_the_weight_of_a_cluster_that_starts_too_large(first):
    z = np.repeat([0, 1], [14, 106])
    x = 30 * np.eye(2, 10)[z] + np.random.default_rng(3).standard_normal((120, 10))
    fit = ppmix.fit(x, objective="mml", n_components=2, init=(np.arange(120) >= first).astype(int))
    np.testing.assert_allclose(np.sort(fit.counts), [14, 106], atol=1e-3)
    assert fit.converged
    assert fit.weights.min() > 7 / 120 / 2


def test_a_dof_within_rounding_of_its_bound_is_solved_for():
    for high in range(20, 220):
        learned = {"dof": Learned("dof", (), 1.0, np.zeros(()), 0.0, high)}
        dof = wishart._solve(lambda g, high=high: g - high + 1e-15, learned, 14)
        assert dof == pytest.approx(high)

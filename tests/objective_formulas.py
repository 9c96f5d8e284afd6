"""Each objective as a formula in JAX, written from its definition and not from ppmix's updates.

A formula takes the free parameters `at` and the constants `given`, so that `jax.grad` can ask
whether a fit is stationary. Options are numbers, not branches: one program serves many cells.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import digamma, gammaln, logsumexp, multigammaln

LOG_2PI = np.log(2 * np.pi)


def log_det(matrices):
    return jnp.linalg.slogdet(matrices)[1]


def multi_digamma(dof, d):
    return digamma((dof[..., None] - jnp.arange(d)) / 2).sum(-1)


def distances(x, means, precisions):
    offsets = x[:, None] - means
    return jnp.einsum("nki,kij,nkj->nk", offsets, precisions, offsets)


def log_gaussians(x, means, precisions):
    return (log_det(precisions) - x.shape[1] * LOG_2PI - distances(x, means, precisions)) / 2


def dirichlet_means(concentration):
    """E ln weight."""
    return digamma(concentration) - digamma(concentration.sum())


def log_dirichlet(log_weights, concentration, normalised=1):
    normaliser = gammaln(concentration).sum() - gammaln(concentration.sum())
    return (concentration - 1) @ log_weights - normalised * normaliser


def log_wishart(precisions, log_dets, dof, scatter, normalised=1):
    """Summed over the blocks. It is linear in T and ln|T|, so it takes their expectations too."""
    b = precisions.shape[-1]
    kernel = ((dof - b - 1) * log_dets - (scatter * precisions).sum((-2, -1))) / 2
    dof = jnp.where(normalised, dof, b)
    normaliser = dof / 2 * (b * np.log(2) - log_det(scatter)) + multigammaln(dof / 2, b)
    return (kernel - normalised * normaliser).sum()


def standard(at, given, x):
    """MAP, MML, BYY and VB, under every built-in prior, structure and family."""
    (n, d), k = x.shape, len(at["means"])
    counts = jnp.exp(at["log_counts"])
    log_weights = jnp.where(
        given["q_weights"], dirichlet_means(counts), jnp.log(counts / counts.sum())
    )
    free = at["roots"] @ at["roots"].mT  # (K or 1, blocks or 1, b, b)
    b = free.shape[-1]
    dense = free[:, 0] if b > 1 else free[:, :, :, 0] * jnp.eye(d)
    precisions = jnp.broadcast_to(dense, (k, d, d))
    dof, certainty = jnp.exp(at["log_dof"]), jnp.exp(at["log_certainty"])
    free_log_dets = log_det(free) + given["q_precisions"] * (
        multi_digamma(dof, b) - b * jnp.log(dof / 2)
    )
    log_dets = jnp.broadcast_to(free_log_dets, (k, d // b)).sum(1)
    blur = given["q_means"] * d / certainty

    squares = distances(x, at["means"], precisions) + blur
    squares += precisions.trace(axis1=1, axis2=2) * given["resolution"] ** 2 / 12
    if "log_df" in at:
        df = jnp.exp(at["log_df"])
        logits = gammaln((df + d) / 2) - gammaln(df / 2) - d / 2 * jnp.log(df * np.pi)
        logits = logits + log_dets / 2 - (df + d) / 2 * jnp.log1p(squares / df)
    else:
        logits = (log_dets - d * LOG_2PI - squares) / 2
    if len(counts) > k:
        logits = jnp.column_stack([logits, given["log_background"]])
    logits = logits + log_weights
    harmony = (jax.nn.softmax(logits) * logits).sum()
    value = jnp.where(given["harmony"], harmony, logsumexp(logits, 1).sum())

    beta, prior_dof = jnp.exp(at["log_mean_precision"]), at["dof"]
    value += log_dirichlet(log_weights, given["concentration"], given["proper_weights"])
    value += log_wishart(free, free_log_dets, prior_dof, at["scatter"], given["proper_precisions"])
    value += given["means_follow_precisions"] * log_dets.sum() / 2
    from_prior = distances(at["mean"], at["means"], precisions) + blur
    value += given["proper_means"] * (d * (jnp.log(beta) - LOG_2PI) - beta * from_prior).sum() / 2
    if "log_df" in at:
        value += given["learned_df"] * (jnp.log(given["df_rate"]) - given["df_rate"] * df).sum()

    value -= given["q_weights"] * log_dirichlet(log_weights, counts)
    q_scatter = dof[..., None, None] * jnp.linalg.inv(free)
    value -= given["q_precisions"] * log_wishart(free, free_log_dets, dof, q_scatter)
    value += given["q_means"] * (d * (1 + LOG_2PI - jnp.log(certainty)) - log_dets).sum() / 2

    # ln|Fisher information|. Each number is informed by the rows of the components that share it.
    log_rows = np.log(n) + log_weights[:k]
    block_rows = log_rows[:, None] if len(free) == k else np.log(n)
    of_components = (d * log_rows + log_dets).sum() + given["learned_df"] * log_rows.sum()
    of_components += (b * (b + 1) / 2 * block_rows - (b + 1) * free_log_dets).sum()
    of_weights = k * np.log(n) - log_weights.sum()
    fisher = given["coded_weights"] * of_weights + given["coded_components"] * of_components
    # A prior on sticks, as a density of the weights.
    left = 1 - jnp.cumsum(jnp.exp(log_weights[: k - 2]))
    return value - fisher / 2 - given["sticks"] * given["coded_weights"] * jnp.log(left).sum()


def eq23(at, given, x):
    """As a function of the assignments, which is what its E-step maximises."""
    d, full = x.shape[1], given["full"]
    shift = (full * (d + d * (d + 1) / 2) - 1) / 2
    log_r = jax.nn.log_softmax(at["assignments"])
    log_weights, precisions, n = (
        jnp.log(given["weights"]),
        given["precisions"],
        jnp.exp(log_r).sum(0),
    )
    logits = log_weights + log_gaussians(x, given["means"], precisions)
    value = (jnp.exp(log_r) * (logits - log_r)).sum() + (shift + 1) * log_weights.sum()
    value -= jnp.log(n + shift).sum() / 2
    value -= full * (d * jnp.log(n) + d * (d + 1) / 2 * jnp.log(n - d)).sum() / 2
    return value - (given["floor"] * precisions).sum() / 2


def _ying_yang_weights(at, n):
    """ln lambda, E ln weight, and the expected log prior of the weights."""
    log_yang, strength = jax.nn.log_softmax(at["yang"]), jnp.exp(at["log_strength"])
    log_weights = dirichlet_means((strength + n) * jax.nn.softmax(at["ying"]))
    return log_yang, log_weights, log_dirichlet(log_weights, strength * jnp.exp(log_yang))


def eq30(at, given, x):
    log_yang, log_weights, log_prior = _ying_yang_weights(at, len(x))
    precisions = at["roots"] @ at["roots"].mT
    densities = log_gaussians(x, at["means"], precisions)
    harmony = (jax.nn.softmax(log_yang + densities) * (log_weights + densities)).sum()
    return harmony + log_prior - (given["floor"] * precisions).sum() / 2


def eq37(at, given, x):
    """The expected log joint density under the Yang machine, without the terms in beta."""
    (n, d), means, dof, scatter = x.shape, at["means"], at["dof"], at["scatter"]
    log_yang, log_weights, log_prior = _ying_yang_weights(at, n)
    shape = jnp.broadcast_to(jnp.linalg.inv(scatter), (len(means), d, d))
    p = jax.nn.softmax(log_yang - (dof + 1) / 2 * jnp.log1p(distances(x, means, shape)))
    dofs, inverse_scatters = dof + p.sum(0), at["roots"] @ at["roots"].mT
    log_dets = multi_digamma(dofs, d) + d * np.log(2) + log_det(inverse_scatters)
    # Given that a row belongs to a component, it counts wholly in that component's dof.
    squares = (dofs + 1 - p) * distances(x, means, inverse_scatters)
    rows = (p * (log_weights + (log_dets - d * LOG_2PI - squares) / 2)).sum()
    of_means = (log_dets - d * (1 + LOG_2PI)).sum() / 2
    precisions = dofs[:, None, None] * inverse_scatters
    return rows + log_prior + of_means + log_wishart(precisions, log_dets, dof, scatter)


# Each program runs a few times on few rows, so compiling it quickly is all that counts.
@partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def _differentiated(formula, at, given, x):
    return jax.value_and_grad(formula)(at, given, x)


def value_and_gradient(formula, at, given, x):
    with jax.enable_x64(True):
        arguments = jax.tree.map(lambda leaf: np.asarray(leaf, dtype=float), (at, given, x))
        return jax.tree.map(np.asarray, _differentiated(formula, *arguments))

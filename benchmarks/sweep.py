"""The time of one sweep and of prediction, beside the peers' from the same run.

    python benchmarks/sweep.py [--only gaussian ...] [--torch-python PATH]

A sweep's time is the difference between a long and a short fit, each the best of three. ppmix's
is also given with its set-up: a whole warm `ppmix.fit(x, n_components=K, tol=0, max_iter=...)` over
its sweeps. gmmx and pomegranate compute in float32.
"""

import argparse
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from functools import partial

import numpy as np
from timing import CLOCKS, clusters, seconds

N = 250_000


def scikit_learn(x, z, k):
    from sklearn.mixture import BayesianGaussianMixture

    options = {"tol": 0, "init_params": "random_from_data", "random_state": 0}
    return lambda n: BayesianGaussianMixture(n_components=k, max_iter=n, **options).fit(x)


def gmmx(x, z, k):
    import jax
    from gmmx import EMFitter, GaussianMixtureModelJax

    rows, start = jax.numpy.asarray(x), GaussianMixtureModelJax.from_squeezed(*truth(x, z, k))

    def run(n):
        result = jax.block_until_ready(EMFitter(max_iter=n, tol=-1.0).fit(x=rows, gmm=start))
        assert result.n_iter == n

    return run


def pomegranate(x, z, k):
    import torch
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    rows, (means, covariances, _) = torch.tensor(x, dtype=torch.float32), truth(x, z, k)

    def run(n):
        parts = [Normal(mean, covariance) for mean, covariance in zip(means, covariances)]
        model = GeneralMixtureModel(parts)
        for _ in range(n):
            model.summarize(rows)
            model.from_summaries()

    return run


def studenttmixture(x, z, k):
    from studenttmixture import EMStudentMixture

    options = {"tol": 1e-300, "fixed_df": False, "init_type": "k++"}

    def run(n):
        with redirect_stdout(None):  # it prints that it has not converged
            EMStudentMixture(n_components=k, max_iter=n, **options).fit(x)

    return run


def truth(x, z, k):
    parts = [x[z == j] for j in range(k)]
    start = [p.mean(0) for p in parts], [np.atleast_2d(np.cov(p.T)) for p in parts], np.ones(k) / k
    return [np.array(values, dtype=np.float32) for values in start]


def peer_sweep(peer, n, d, k, args):
    """Nanoseconds a row, or None if the peer is not installed."""
    if peer is pomegranate and args.torch_python:
        command = [args.torch_python, __file__, "--clock", args.clock, "--pomegranate", n, d, k]
        return float(subprocess.check_output([*map(str, command)]))
    try:
        run = peer(*clusters(n, d, k), k)
    except ImportError as error:
        print(f"  {peer.__name__} is skipped: {error}", file=sys.stderr)
        return None
    more = 1 if d > 8 else 4
    for sweeps in (1, 1 + more) if peer is gmmx else (1,):
        run(sweeps)  # compiles, or warms the caches
    short, long = (seconds(partial(run, sweeps), args.clock, 3) for sweeps in (1, 1 + more))
    return (long - short) / more / n * 1e9


def our_sweep(n, d, k, args, model=None, missing=0.0, sweeps=100):
    import ppmix

    x = clusters(n, d, k, missing=missing)[0]
    fit = partial(ppmix.fit, x, model, n_components=k, tol=0)
    cold = seconds(partial(fit, max_iter=1), args.clock)
    short, whole = (seconds(partial(fit, max_iter=m), args.clock, 3) for m in (1, sweeps))
    each, with_set_up = (whole - short) / (sweeps - 1) / n * 1e9, whole / sweeps / n * 1e9
    print(
        f"{n:,} x {d}, K = {k}{f', {missing:.0%} missing' if missing else ''}: "
        f"{each:,.0f} ns a row, or {with_set_up:,.0f} with the set-up over {sweeps} sweeps "
        f"(max_iter=1: {cold:.2f} s at first, then {short:.3f} s)",
        flush=True,
    )
    return np.array([each, with_set_up])


def against(peers, ours, n, d, k, args):
    for peer in peers:
        if theirs := peer_sweep(peer, n, d, k, args):
            times = "{:5.1f} times, or {:.1f} with the set-up".format(*theirs / ours)
            print(f"  {peer.__name__:16}{theirs:9,.0f} ns a row, {times}", flush=True)


def gaussian(args):
    for d, k in (2, 10), (8, 10), (32, 20):
        ours = our_sweep(N, d, k, args, sweeps=100 if d <= 8 else 20)
        against((scikit_learn, gmmx, pomegranate), ours, N, d, k, args)


def student(args):
    import ppmix

    shape = 100_000, 8, 10
    against([studenttmixture], our_sweep(*shape, args, ppmix.models.student_t()), *shape, args)


def missing(args):
    complete = our_sweep(N, 8, 10, args)[0]
    print(f"  {our_sweep(N, 8, 10, args, missing=0.2)[0] / complete:.1f} times a complete sweep")
    for n in 40_000, 160_000:
        our_sweep(n, 30, 10, args, missing=0.2, sweeps=10)


def shapes(args):
    for n, d, k, sweeps in (N, 1, 10, 100), (20_000, 200, 5, 10), (50_000, 8, 100, 50):
        against([scikit_learn], our_sweep(n, d, k, args, sweeps=sweeps), n, d, k, args)


def predict(args):
    import ppmix

    for d in 2, 8:
        x, z = clusters(1_000_000, d, 10)
        fits = [ppmix.fit(x[:5000], n_components=10, init=z[:5000])]
        try:
            fits.append(scikit_learn(x[:5000], z, 10)(20))
        except ImportError as error:
            print(f"  scikit_learn is skipped: {error}", file=sys.stderr)
        for method in "predict_proba", "score_samples":
            ours, *theirs = (seconds(partial(getattr(f, method), x), args.clock, 3) for f in fits)
            peer = "".join(f"; scikit_learn {t:.2f} s, {t / ours:.1f} times" for t in theirs)
            print(f"{method}, 1,000,000 x {d}, K = 10: {ours:.3f} s{peer}", flush=True)


def main():
    parts = {part.__name__: part for part in (gaussian, student, missing, predict, shapes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="cpu suits a busy machine")
    parser.add_argument("--torch-python", help="the Python of an environment with pomegranate")
    parser.add_argument("--pomegranate", nargs=3, type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers warn that they have not converged
    if args.pomegranate:
        print(peer_sweep(pomegranate, *args.pomegranate, args))
        return
    for name in args.only:
        print(f"\n{name}")
        parts[name](args)


if __name__ == "__main__":
    main()

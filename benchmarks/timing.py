"""What the timing benchmarks share."""

import threading
import time

import numpy as np

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def clusters(n, d, k, seed=0, missing=0.0):
    """Rows from k clusters with covariances of their own, and each row's cluster."""
    form, rng = np.random.default_rng([d, k]), np.random.default_rng(seed)
    means = 6 * k ** (1 / d) / np.sqrt(min(d, 4)) * form.standard_normal((k, d))
    roots = np.eye(d) + form.standard_normal((k, d, d)) / (3 * np.sqrt(d))
    z, x = rng.integers(k, size=n), rng.standard_normal((n, d))
    for j in range(k):
        x[z == j] = x[z == j] @ roots[j] + means[j]
    if missing:
        x[rng.random(x.shape) < missing] = np.nan
    return x, z


def seconds(work, clock="wall", repeats=1):
    """The shortest of `repeats` runs."""
    times = []
    for _ in range(repeats):
        start = CLOCKS[clock]()
        work()
        times.append(CLOCKS[clock]() - start)
    return min(times)


def own_megabytes():
    """The process's resident memory, less the pages of mapped files. Linux only."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


class PeakMemory:
    """The most that `own_megabytes` reached inside the block, looking every 5 ms."""

    def __enter__(self):
        self.before = self.peak = own_megabytes()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def _watch(self):
        while not self._done.wait(0.005):
            self.peak = max(self.peak, own_megabytes())

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()
        self.peak = max(self.peak, own_megabytes())

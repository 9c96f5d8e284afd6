"""One process of tests/test_devices.py: `device_worker.py N_DEVICES [PORT PROCESS]`.

It checks its fits against those of one device in one process, and prints their ELBOs.
"""

import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import MANY, blobs, with_holes

import ppmix
from ppmix._sweep import programs, slabs, whole

X, Z = blobs(MANY)
HOLES = with_holes(X, 0.05)
WEIGHT = np.random.default_rng(2).integers(3, size=len(X))
LABELS = [("a", "b", "c")[z] if row < 20 else None for row, z in enumerate(Z)]
START = {"n_components": 3, "init": X[:3], "tol": 0, "max_iter": 5}
STUDENT = ppmix.models.student_t(covariance="diag", noise=True)


def assert_same(fit, expected):
    for name in ("weights", "means", "covariances", "history"):
        np.testing.assert_allclose(getattr(fit, name), getattr(expected, name), 1e-12, 1e-8)
    assert (fit.classes, fit.n_rows) == (expected.classes, expected.n_rows)
    print(repr(float(fit.history[-1])))


def over_rows():
    return NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))


def several_devices():
    # Small slabs, so that every device has rows and the last slab leaves some without.
    slabs.CPU = slabs.CPU._replace(slab_cells=2**15)
    with jax.default_device(jax.devices()[1]):
        assert programs.compiled_layout().devices == (jax.devices()[1],)
        expected = ppmix.fit(X, **START)
    assert len(programs.compiled_layout().devices) == 3
    with jax.enable_x64(True):
        sharded = jax.device_put(X, over_rows())
    fit = ppmix.fit(sharded, **START)
    assert_same(fit, expected)
    np.testing.assert_allclose(fit.score_samples(X)[-9000:], fit.score_samples(X[-9000:]))

    # A GPU's layout, on a number of rows that the devices cannot share equally.
    whole.FEWEST_ROWS = 0
    programs._whole_cells = lambda device: 2**30
    assert_same(ppmix.fit(sharded, **START), expected)
    uneven = ppmix.fit(X[1:], **START)
    assert whole.program._cache_size() == 2
    whole.FEWEST_ROWS = len(X)
    with jax.default_device(jax.devices()[1]):
        assert_same(uneven, ppmix.fit(X[1:], **START))


def two_processes(process):
    own = slice(0, 3001) if process == 0 else slice(3001, None)
    assert_same(ppmix.fit(X[own], distributed=True, **START), ppmix.fit(X, **START))
    with jax.enable_x64(True):
        whole = jax.make_array_from_process_local_data(over_rows(), np.split(X, 2)[process])
    assert_same(ppmix.fit(whole, **START), ppmix.fit(X, **START))

    options = {"model": STUDENT, "objective": "byy", **START}
    fit = ppmix.fit(
        lambda: iter(np.array_split(HOLES[own], 3)),
        labels=LABELS[own],
        sample_weight=WEIGHT[own],
        distributed=True,
        **options,
    )
    assert_same(fit, ppmix.fit(HOLES, labels=LABELS, sample_weight=WEIGHT, **options))

    # Each process has a level that the other lacks.
    colour = np.where(np.arange(len(X)) % 2, "red", np.where(np.arange(len(X)) < 3001, "z", "a"))
    named = ppmix.fit({"x": X[own, 0], "colour": colour[own]}, n_components=1, distributed=True)
    alone = ppmix.fit({"x": X[:, 0], "colour": colour}, n_components=1)
    assert list(named.level_probabilities["colour"]) == ["a", "red", "z"]
    np.testing.assert_allclose(named.elbo, alone.elbo)

    found = ppmix.fit(X[own], distributed=True, seed=None)
    assert found.n_components == 3
    print(repr(found.elbo))

    with pytest.raises(ValueError, match="columns of process 1"):
        ppmix.fit(X[own, : 2 - process], distributed=True)
    with pytest.raises(ValueError, match="infinite in row 3001"):
        ppmix.fit(X[own] + (0, np.inf)[process], distributed=True)
    with pytest.raises(ValueError, match="same arguments"):
        ppmix.fit(X[own], distributed=True, **START | {"init": X[:3] + process})


if __name__ == "__main__":
    n_devices, *group = map(int, sys.argv[1:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", n_devices)
    if group:
        address = f"127.0.0.1:{group[0]}"
        jax.distributed.initialize(
            address,
            2,
            group[1],
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
        two_processes(group[1])
    else:
        several_devices()

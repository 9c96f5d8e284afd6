"""Several devices and several processes. JAX fixes both at start-up, so each gets a subprocess."""

import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import blobs

import ppmix
from ppmix._sweep import programs, slabs


def run_together(*arguments):
    """The lines of figures that each worker printed."""
    worker = Path(__file__).with_name("device_worker.py")
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, worker, *map(str, each)],
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        for each in arguments
    ]
    try:
        outputs = [each.communicate(timeout=400)[0] for each in workers]
    finally:
        for each in workers:
            each.kill()
    assert [each.returncode for each in workers] == [0] * len(workers)
    return [[line for line in text.splitlines() if line.startswith("-")] for text in outputs]


def test_three_devices_give_the_result_of_one():
    assert len(run_together([3])[0]) == 3


def test_two_processes_give_the_result_of_one():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    first, second = run_together([1, port, 0], [1, port, 1])
    assert len(first) == 4
    assert first == second


def test_distributed_needs_its_processes_joined():
    with pytest.raises(ValueError, match=r"jax\.distributed\.initialize"):
        ppmix.fit(blobs()[0], distributed=True)


def test_ctrl_c_does_not_wait_for_the_slabs():
    release, begun = threading.Event(), []

    def work(number):
        begun.append(number)
        if number == 0:
            # A signal that comes just before a wait is handled only after it.
            release.wait(0.5)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release.wait(60)

    layout = programs.compiled_layout()
    # A run in the background starts with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(programs.map_on(layout, work, range(10**6)))
    finally:
        release.set()
        signal.signal(signal.SIGINT, handler)
    assert list(programs.map_on(layout, np.negative, range(9))) == list(range(0, -9, -1))
    assert len(begun) <= slabs.N_CORES + 1

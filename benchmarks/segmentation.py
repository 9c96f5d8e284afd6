"""Segmentation: Table 8 of Shi, Tu and Xu (2011) beside scikit-learn and the default, and speed.

    python benchmarks/segmentation.py table FOLDER [--runs 5] [--pixels 154401]
    python benchmarks/segmentation.py speed

FOLDER holds Berkeley images as NAME.jpg, each with its human segmentations as NAME.mat.
"""

import argparse
import resource
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from scipy.io import loadmat
from skimage import data, io
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import BayesianGaussianMixture
from tqdm import tqdm

import ppmix
from ppmix.image import probabilistic_rand_index, window_features
from ppmix.models import dnw, jeffreys
from ppmix.objectives import LaplaceVB, PredictiveBYY

# Model, objective and the paper's score. Its VB and MML share one prior mean, and its BYY does not.
TABLE_8 = {
    "VB-Jef": (jeffreys(), LaplaceVB(), 0.772),
    "MML-Jef": (jeffreys(), "mml", 0.752),
    "BYY-Jef": (jeffreys(), "byy", 0.816),
    "VB-DNW": (dnw(mean="shared"), "vb", 0.803),
    "MML-DNW": (dnw(mean="shared"), "mml", 0.788),
    "BYY-DNW": (dnw(mean="free"), "byy", 0.851),
    "BYY-DNW-Eq37": (dnw(mean="free"), PredictiveBYY(), 0.851),  # slow, so only run by name
}
METHODS = [*TABLE_8, "scikit-learn", "default"]


def scikit_learn(image, seed, n_pixels=None):
    x = window_features(image).reshape(-1, 8).astype(float)
    sample = np.random.default_rng(seed).permutation(x)[:n_pixels]
    mixture = BayesianGaussianMixture(n_components=10, random_state=seed).fit(sample)
    return mixture.predict(x).reshape(image.shape[:2])


def segmenter(name, n_pixels):
    if name == "default":
        return ppmix.segment
    if name == "scikit-learn":
        return partial(scikit_learn, n_pixels=n_pixels)
    model, objective, _ = TABLE_8[name]
    return partial(
        ppmix.segment, model=model, objective=objective, protocol="paper", n_pixels=n_pixels
    )


def table(arguments):
    paths = sorted(arguments.folder.glob("*.jpg"))[: arguments.images]
    if not paths:
        sys.exit(f"{arguments.folder} holds no .jpg images.")
    print(f"{len(paths)} images, {arguments.runs} run(s); all but the default are fitted to")
    print(f"{arguments.pixels:,} pixels an image, and every pixel is scored.\n")
    print("| Method | Rand index | Standard error | Segments | The paper |\n|---|---|---|---|---|")
    for name in arguments.methods:
        segment, results = segmenter(name, arguments.pixels), []
        for path in tqdm(paths, name, leave=False, disable=None):
            truths = loadmat(path.with_suffix(".mat"))["groundTruth"][0]
            truths = [truth["Segmentation"][0, 0] for truth in truths]
            runs = [segment(io.imread(path), seed=seed) for seed in range(arguments.runs)]
            each = [(probabilistic_rand_index(run, truths), len(np.unique(run))) for run in runs]
            results.append(np.mean(each, 0))
        score, segments = np.mean(results, 0)
        error = np.std(results, 0, ddof=1)[0] / np.sqrt(len(paths))
        paper = TABLE_8[name][2] if name in TABLE_8 else ""
        print(f"| {name} | {score:.3f} | {error:.3f} | {segments:.1f} | {paper} |", flush=True)


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def speed(arguments):
    # First, since a child's peak memory starts from that of its parent.
    with TemporaryDirectory() as folder:
        path = Path(folder, "large.jpg")
        Image.fromarray(data.coffee()).resize((4000, 3000)).save(path)
        for protocol in ("regions", "paper"):
            command = [sys.executable, "-m", "ppmix", "segment", path, "--protocol", protocol]
            command += ["-o", Path(folder, "drawn.jpg")]
            taken = seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))
            unit = 1 if sys.platform == "darwin" else 1024
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit / 1e9
            print(f"4000 x 3000, the command, {protocol}: {taken:.1f} s, at most {peak:.2f} GB")

    image = data.coffee()[:321, :481]
    peer = seconds(partial(scikit_learn, image, seed=0))
    print(f"481 x 321, scikit-learn: {peer:.1f} s")
    for protocol in ("regions", "paper"):
        job = partial(ppmix.segment, image, protocol=protocol)
        cold, *warm = (seconds(partial(job, seed=seed)) for seed in range(4))
        taken = np.median(warm)
        print(
            f"481 x 321, {protocol}: {taken:.2f} s (first {cold:.2f} s), 1/{peer / taken:.0f} of it"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    commands.add_parser("speed").set_defaults(run=speed)
    scores = commands.add_parser("table")
    scores.set_defaults(run=table)
    scores.add_argument("folder", type=Path)
    scores.add_argument("--runs", type=int, default=1, help="the paper has 5")
    scores.add_argument("--pixels", type=int, default=4000, help="the paper fits all 154401")
    scores.add_argument("--images", type=int, help="only the first so many")
    quick = [name for name in METHODS if name != "BYY-DNW-Eq37"]
    scores.add_argument("--methods", nargs="+", choices=METHODS, default=quick)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    arguments.run(arguments)


if __name__ == "__main__":
    main()

"""Segmentation: its features, its regions, the paper's protocol, and the Rand index."""

import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from skimage import color, data, measure
from sklearn.decomposition import PCA
from sklearn.metrics import rand_score

import ppmix
from ppmix.image import draw_boundaries, probabilistic_rand_index, window_features

COLOURS = np.array([[200, 40, 40], [40, 60, 200], [40, 180, 60], [230, 220, 80]])
Y, X = np.mgrid[:60, :80]
HALVES = (X >= 33) * 1
QUARTERS = HALVES + 2 * (Y >= 26)
LAYOUTS = {
    "halves": HALVES,
    "quarters": QUARTERS,
    "disc": (np.hypot(X - 50, Y - 25) < 12) * 1,
    "diagonal": (3 * X > 4 * Y) * 1,
}


def painted(layout, noise=0.0):
    noisy = COLOURS[layout] + np.random.default_rng(1).normal(0, noise, (*layout.shape, 3))
    return noisy.clip(0, 255).astype(np.uint8)


def assert_regions(labels, layout, least=0.99):
    assert labels.shape == layout.shape
    assert labels.max() == layout.max()
    assert rand_score(layout.ravel(), labels.ravel()) >= least


@pytest.fixture(scope="module")
def photograph():
    return data.coffee()[::4, ::4]


def test_features_are_the_principal_components_of_whole_windows(photograph):
    lab = np.pad(color.rgb2lab(photograph), ((3, 3), (3, 3), (0, 0)), "symmetric")
    windows = sliding_window_view(lab, (7, 7), axis=(0, 1)).reshape(-1, 147)
    expected = PCA(8, svd_solver="full").fit_transform(windows)
    features = window_features(photograph).reshape(-1, 8)
    signs = np.sign((features * expected).sum(0))
    np.testing.assert_allclose(features * signs, expected, atol=0.01)


def test_features_do_not_depend_on_the_strips(photograph, monkeypatch):
    whole = window_features(photograph)
    monkeypatch.setattr("ppmix.image.picture._STRIP_PIXELS", 500)
    np.testing.assert_allclose(window_features(photograph), whole, atol=1e-3)


@pytest.mark.parametrize("noise", [0, 20])
@pytest.mark.parametrize("name", LAYOUTS)
def test_flat_regions_are_found(name, noise):
    assert_regions(ppmix.segment(painted(LAYOUTS[name], noise)), LAYOUTS[name])


def test_squares_of_one_colour_that_meet_at_a_corner_stay_apart():
    assert_regions(ppmix.segment(painted(np.array([0, 1, 1, 0])[QUARTERS])), QUARTERS)


def test_textures_of_one_mean_colour_are_told_apart():
    grain = np.random.default_rng(0).normal(size=HALVES.shape)
    assert_regions(ppmix.segment(0.5 + np.where(HALVES, 0.12, 0.01) * grain), HALVES, least=0.85)


@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (ppmix.models.student_t(noise=True), "vb"),
        (ppmix.models.dnw(covariance="diag"), "byy"),
        (ppmix.models.jeffreys(), "mml"),
        (ppmix.models.flat(), "map"),
    ],
)
def test_any_model_and_objective(model, objective):
    assert_regions(ppmix.segment(painted(QUARTERS), model, objective), QUARTERS)


def test_a_photograph_gives_connected_regions_largest_first(photograph):
    labels = ppmix.segment(photograph)
    sizes = np.bincount(labels.ravel())
    assert 4 <= len(sizes) <= 40
    assert sizes.min() > 0 and (np.diff(sizes) <= 0).all()
    assert measure.label(labels, background=-1, connectivity=1).max() == len(sizes)
    np.testing.assert_array_equal(ppmix.segment(photograph), labels)
    assert ppmix.segment(photograph, detail=0.1).max() < labels.max()
    assert ppmix.segment(photograph, detail=10).max() > labels.max()
    # The mixture is what tells regions apart: one component leaves little to go on.
    assert ppmix.segment(photograph, max_components=1).max() < labels.max() / 2


def test_the_papers_protocol_is_the_mixtures_own_prediction(photograph):
    image = photograph[:70, :100]
    x = window_features(image).reshape(-1, 8)
    fit = ppmix.fit(x, objective="mml", max_components=10, search="prune", tol=1e-4 * len(x))
    labels = ppmix.segment(image, objective="mml", protocol="paper")
    assert rand_score(fit.predict(x), labels.ravel()) == 1


def test_the_papers_protocol_makes_noise_a_segment(photograph):
    model = ppmix.models.dnw(noise=True)
    labels = ppmix.segment(photograph, model, protocol="paper", max_components=2, n_pixels=1000)
    assert set(labels.ravel()) == {0, 1, 2}


def test_a_large_image_keeps_its_edges_in_little_memory():
    y, x = np.ogrid[:1001, :1502]
    layout = (x >= 701) + 2 * (y >= 443)
    image = painted(layout, noise=5)
    tracemalloc.start()
    labels = ppmix.segment(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert labels.max() == 3
    assert (layout != np.array([3, 2, 1, 0])[labels]).sum() < 100
    assert peak < 100 * layout.size


@pytest.mark.parametrize("protocol", ["regions", "paper"])
@pytest.mark.parametrize("value", [0, 90, 255])
def test_one_colour_is_one_segment(protocol, value):
    labels = ppmix.segment(np.full((7, 31, 3), value, np.uint8), protocol=protocol)
    np.testing.assert_array_equal(labels, np.zeros((7, 31)))


def test_one_colour_under_noise_is_one_segment():
    assert ppmix.segment(painted(0 * HALVES, noise=15)).max() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "best"}, "protocol must be one of"),
        ({"detail": 0}, "detail must be finite and above 0"),
        ({"detail": [1, 2]}, "one number"),
        ({"detail": 2, "protocol": "paper"}, "the paper joins none"),
        ({"n_pixels": 5}, "at least 100"),
        ({"max_components": 0}, "at least 1"),
        ({"objective": "em"}, "objective must be one of"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ppmix.segment(painted(HALVES), **options)


def test_boundaries_are_drawn_on_a_copy():
    image = painted(HALVES)
    drawn = draw_boundaries(image, HALVES)
    expected = painted(HALVES)
    np.testing.assert_array_equal(image, expected)
    expected[:, 32:34] = (255, 255, 0)
    np.testing.assert_array_equal(drawn, expected, strict=True)
    with pytest.raises(ValueError, match=r"labels has shape \(80, 60\)"):
        draw_boundaries(image, HALVES.T)
    with pytest.raises(TypeError, match="labels must be integers"):
        draw_boundaries(image, HALVES / 2)


def test_the_rand_index_follows_its_definition():
    labels, *truths = np.random.default_rng(0).integers(-1, 3, (4, 5, 6))
    terms = []
    for i, j in combinations(range(labels.size), 2):
        chance = np.mean([truth.flat[i] == truth.flat[j] for truth in truths])
        terms.append(chance if labels.flat[i] == labels.flat[j] else 1 - chance)
    assert probabilistic_rand_index(labels, truths) == pytest.approx(np.mean(terms))
    one = rand_score(labels.ravel(), truths[0].ravel())
    assert probabilistic_rand_index(labels, truths[0]) == pytest.approx(one)


@pytest.mark.parametrize("truths", [[], [HALVES.T], [HALVES, HALVES[1:]], HALVES[1:]])
def test_the_rand_index_refuses_other_shapes(truths):
    with pytest.raises(ValueError, match=r"arrays of shape \(60, 80\)"):
        probabilistic_rand_index(HALVES, truths)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import mixture as sklearn_mixture

from dhbow import GaussianMixture, InputError
from dhbow.codebooks import in_memory_samples
from dhbow.codebooks.mixture_training import Mixture, _take_em_step
from dhbow.codebooks.training_data import TrainingData
from tests.support import reference


def make_blobs(rng, n_rows, n_components=6, n_dims=7):
    """Sample synthetic rows from a random Gaussian mixture."""
    components = rng.integers(0, n_components, n_rows)
    means = 2 * rng.standard_normal((n_components, n_dims))
    stds = rng.uniform(0.3, 1.5, (n_components, n_dims))
    return means[components] + stds[components] * rng.standard_normal((n_rows, n_dims))


def make_fitted_mixture(weights, means, variances):
    model = GaussianMixture(len(weights))
    model.weights_ = weights
    model.means_ = means
    model.covariances_ = variances
    model.n_features_in_ = means.shape[1]
    return model


@given(st.integers(1, 130), st.integers(1, 70), st.integers(1, 40), st.sampled_from([0, 1e4]), st.integers(0, 99))
def test_posteriors_match_reference(n_rows, n_components, n_dims, offset, seed):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.ones(n_components))
    means = offset + rng.standard_normal((n_components, n_dims))
    variances = rng.uniform(0.2, 3, (n_components, n_dims))
    rows = (offset + rng.standard_normal((n_rows, n_dims))).astype(np.float32)

    model = make_fitted_mixture(weights, means, variances)

    expected_posteriors, expected_log_densities = reference.compute_posteriors(rows, weights, means, variances)
    np.testing.assert_allclose(model.predict_proba(rows), expected_posteriors, atol=2e-5)
    np.testing.assert_allclose(model.score_samples(rows), expected_log_densities, atol=1e-4)


def test_em_step_over_several_blocks_matches_reference(rng):
    rows = make_blobs(rng, 20_000)
    initial_params = (np.full(5, 0.2), rows[:5], np.full((5, 7), 4.0))

    updated, log_likelihood = _take_em_step(
        TrainingData.from_rows(rows), Mixture(*initial_params), min_variances=np.zeros(7), in_process=True
    )

    expected_params = reference.take_em_step(rows, *initial_params)
    for actual, expected in zip((updated.weights, updated.means, updated.variances), expected_params, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-3)
    _, expected_log_densities = reference.compute_posteriors(rows, *initial_params)
    assert log_likelihood == pytest.approx(expected_log_densities.mean(), abs=1e-4)


def test_fit_matches_scikit_learn_likelihood_in_memory_and_out_of_core(rng, monkeypatch):
    train_rows, test_rows = np.split(make_blobs(rng, 44_000), [40_000])
    model = GaussianMixture(6, tol=1e-4, random_state=0).fit(train_rows)
    baseline = sklearn_mixture.GaussianMixture(6, covariance_type="diag", n_init=2, random_state=0).fit(train_rows)
    assert model.score(test_rows) > baseline.score(test_rows) - 0.01
    assert model.lower_bound_ == pytest.approx(model.score(train_rows), abs=1e-3)
    np.testing.assert_array_equal(model.predict(test_rows), model.predict_proba(test_rows).argmax(axis=1))

    monkeypatch.setattr(in_memory_samples, "_MAX_IN_MEMORY_BYTES", 0)
    out_of_core_model = GaussianMixture(6, tol=1e-4, random_state=0).fit(np.array_split(train_rows, 7))
    np.testing.assert_array_equal(out_of_core_model.means_, model.means_)


def test_fit_enforces_minimum_variance():
    rows = np.repeat([[0.0, 5], [2, 5]], 50, axis=0)
    model = GaussianMixture(2, variance_floor=0.01, random_state=0).fit(rows)
    np.testing.assert_allclose(model.covariances_, 0.01)


@pytest.mark.parametrize(
    ("params", "rows", "message"),
    [
        ({"n_components": 5}, np.eye(3), r"`n_components=5` must be <= the number of training rows \(n_samples=3\)"),
        ({"variance_floor": 0}, np.eye(3), "`variance_floor=0` must be a number > 0"),
        ({"tol": -1}, np.eye(3), "`tol=-1` must be a number >= 0"),
        ({"tol": None}, np.eye(3), "`tol=None` must be a number >= 0"),
        ({"n_components": 3, "max_rows": 2}, np.eye(3), "`max_rows=2` must be an integer >= 3"),
        ({}, 1e200 * np.eye(3), r"magnitude 1e\+200.*cannot be represented"),
        ({}, np.full((3, 3), np.nan), "NaN"),
    ],
)
def test_fit_rejects_invalid_input(params, rows, message):
    with pytest.raises(InputError, match=message):
        GaussianMixture(**params).fit(rows)


@pytest.mark.parametrize("n_dims", [3, 40, 250])
def test_lower_bounds_keep_all_significant_components_for_extreme_variances_and_heavy_tails(rng, n_dims):
    weights = np.ones(70) / 70
    means = rng.standard_normal((70, n_dims)) / n_dims**0.5
    variances = np.exp(rng.standard_normal((70, n_dims)) * rng.choice([0.05, 3], (70, 1)))
    heavy_tailed_rows = rng.standard_t(3, (200, n_dims))
    component_rows = means + variances**0.5 * rng.standard_normal(means.shape)
    rows = np.vstack([heavy_tailed_rows, component_rows])

    posteriors = make_fitted_mixture(weights, means, variances).predict_proba(rows)

    expected, _ = reference.compute_posteriors(rows, weights, means, variances)
    assert (posteriors[expected > 1e-8] > 0).all()
    np.testing.assert_allclose(posteriors, expected, atol=2e-3)


def test_posteriors_are_identical_with_quantized_and_float_bounds(rng):
    # Nearly sparse rows give low-variance components, so the kernel switches to float bounds after its first probe.
    rows = rng.dirichlet(np.full(30, 0.05), 600)
    model = GaussianMixture(20, random_state=0).fit(rows)
    # A batch of 40 rows ends within that probe, which uses the quantized bounds.
    batched_posteriors = np.vstack([model.predict_proba(batch) for batch in np.split(rows, 15)])
    np.testing.assert_array_equal(model.predict_proba(rows), batched_posteriors)

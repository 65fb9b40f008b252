import numpy as np
from sklearn.linear_model import Ridge

from regraft.domain.teachers.ridge import RidgeRegression


def test_coefficients_and_leave_one_out_predictions_match_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(40, 7))
    targets = rng.normal(size=(40, 3))
    targets -= targets.mean(0)
    row_weights = rng.random(40)
    regression = RidgeRegression(features, 0.5, row_weights)
    reference = Ridge(0.5, fit_intercept=False)
    np.testing.assert_allclose(
        regression.fit_coefficients(targets), reference.fit(features, targets, row_weights).coef_.T
    )
    expected = reference.fit(features[1:], targets[1:], row_weights[1:]).predict(features[:1])
    np.testing.assert_allclose(regression.predict_leave_one_out(targets)[:1], expected)

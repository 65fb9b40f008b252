"""The scikit-learn estimator protocol for a classifier that is already trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

from regraft.domain.classifier.labels import match_labels, normalize_label
from regraft.domain.inputs import TextsInput
from regraft.errors import RegraftError


class FittedEstimator(ABC):
    """Makes a trained classifier acceptable to scikit-learn's scorers and model selection functions."""

    labels: list[str]

    @abstractmethod
    def predict_proba(self, texts: TextsInput) -> NDArray[np.float32]:
        """Return class probabilities of shape [texts, classes], in the order of `labels`."""

    @property
    def classes_(self) -> NDArray[np.str_]:
        """`labels` as an array."""
        return np.array(self.labels)

    def fit(self, texts: object, labels: object = None) -> Self:
        """Return the classifier unchanged, as `sklearn.frozen.FrozenEstimator` does. `train_classifier` trains one."""
        return self

    def score(self, texts: TextsInput, labels: Iterable[object]) -> float:
        """Return the accuracy on `texts`. `labels` are matched to the classes by name."""
        label_keys = [normalize_label(label) for label in labels]
        class_indices = match_labels(sorted(set(label_keys)), self.labels)
        predicted_classes = np.atleast_1d(self.predict_proba(texts).argmax(-1))
        if len(predicted_classes) != len(label_keys):
            raise RegraftError(f"`labels` has {len(label_keys)} entries for {len(predicted_classes)} texts.")
        return float(np.mean(predicted_classes == [class_indices[key] for key in label_keys]))

    def __sklearn_tags__(self) -> Tags:
        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=False),
            classifier_tags=ClassifierTags(),
            input_tags=InputTags(one_d_array=True, string=True),
            requires_fit=False,
        )

    def __sklearn_clone__(self) -> Self:
        return self


class SortedClassEstimator(FittedEstimator):
    """A view of a classifier whose classes are sorted, as scikit-learn's probability metrics require."""

    def __init__(self, labels: Sequence[str], predict_proba: Callable[[TextsInput], NDArray[np.float32]]) -> None:
        self._class_order = sorted(range(len(labels)), key=labels.__getitem__)
        self._predict_proba = predict_proba
        self.labels = [labels[index] for index in self._class_order]

    def predict_proba(self, texts: TextsInput) -> NDArray[np.float32]:
        """Return class probabilities of shape [texts, classes], in the order of `classes_`."""
        return self._predict_proba(texts)[..., self._class_order]

    def predict(self, texts: TextsInput) -> NDArray[np.str_]:
        """Return the most probable label of each text."""
        return self.classes_[self.predict_proba(texts).argmax(-1)]

from functools import cache

import pytest
from fixtures.domain_task import TRAIN_TEXTS, train_tiny_classifier
from fixtures.tiny_encoders import PARENT_CONFIGS, TRAINING_OPTIONS

from regraft import adapt


@pytest.fixture(scope="session")
def session_cache(tmp_path_factory):
    """Return a function that calls another with a temporary cache directory. `isolated_cache` is function-scoped."""

    def call_with_cache(function, *arguments, **options):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("REGRAFT_CACHE", str(tmp_path_factory.mktemp("cache")))
            return function(*arguments, **options)

    return call_with_cache


@pytest.fixture(scope="session")
def get_trained_classifier(tmp_path_factory, session_cache):
    @cache
    def train(model_type):
        return session_cache(train_tiny_classifier, tmp_path_factory.mktemp(model_type), model_type)

    return train


@pytest.fixture(params=PARENT_CONFIGS)
def trained(request, get_trained_classifier):
    """A trained classifier of each architecture."""
    return get_trained_classifier(request.param)


@pytest.fixture(scope="session")
def trained_bert(get_trained_classifier):
    return get_trained_classifier("bert")


@pytest.fixture(scope="session")
def mlm_overlay(trained_bert, session_cache):
    """An overlay with deltas for the whole embedding block of `trained_bert`."""
    return session_cache(adapt, trained_bert.classifier, TRAIN_TEXTS, method="mlm-embeddings", **TRAINING_OPTIONS)

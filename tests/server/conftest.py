import pytest
import torch
from fixtures.loopback_server import run_server
from fixtures.tiny_encoders import load_classifier, make_classifier, make_parent
from fixtures.tiny_models import force_token, make_model

from regraft import Overlay, ProxyModel
from regraft.domain.overlay.compatibility import create_classifier_binding
from regraft.proxy.model import get_runtime
from regraft.server.app import split_runtime


@pytest.fixture(scope="session")
def runtimes(model_paths, tmp_path_factory):
    """The expert "tuned" is that of the `model` fixture, and "silent" always selects the end token."""
    directory = tmp_path_factory.mktemp("experts")
    experts = [
        model_paths[1],
        make_model(directory / "other", noise_std=0.1),
        make_model(directory / "silent", "gpt2", edit=force_token(0)),
    ]
    model = ProxyModel.from_pretrained(
        model_paths[0], experts, model_paths[2], dtype="float32", device="cpu", max_batch=8
    )
    return split_runtime(get_runtime(model), "base", ["tuned", "other", "silent"])


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    return load_classifier(make_classifier(directory / "classifier", make_parent(directory / "parent")))


@pytest.fixture(scope="session")
def overlays(classifier):
    return {
        "shop": Overlay(create_classifier_binding(classifier.checkpoint, "test"), bias_delta=torch.tensor([0, 3.0]))
    }


@pytest.fixture(scope="module")
def server(runtimes, classifier, overlays):
    with run_server(runtimes, classifier, overlays, max_queue=64) as client:
        yield client

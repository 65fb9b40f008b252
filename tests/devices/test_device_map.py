"""Device maps, on mocked GPUs and with accelerate's hooks on the CPU."""

from unittest.mock import Mock

import pytest
import torch
from accelerate import dispatch_model
from fixtures.tiny_models import PROMPTS

from regraft import ProxyModel, RegraftError
from regraft.devices.device_map import parse_device_map
from regraft.models.checkpoint import Checkpoint

ROLES = ("base", "expert", "anti_expert")


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", ["cuda:0"] * 3),
        ("cpu", ["cpu"] * 3),
        ("expert=cuda:1", ["cuda:0", "cuda:1", "cuda:1"]),
        ("cuda:0+cuda:1", ["cuda:0 cuda:1", "cuda:1", "cuda:1"]),
        ("Anti-Expert=cpu, base=cuda:0 + cuda:1, expert=cuda:3", ["cuda:0 cuda:1", "cuda:3", "cpu"]),
    ],
)
def test_each_role_gets_its_devices(device, expected, four_gpus):
    assert [" ".join(map(str, parse_device_map(device, ROLES)[role])) for role in ROLES] == expected


@pytest.mark.parametrize("device", ["cuda:0,cuda:1", "big=cpu", "cpu+cuda:0", "expert=cuda:4", "base="])
def test_invalid_device_map_is_refused(device, four_gpus):
    with pytest.raises(RegraftError):
        parse_device_map(device, ROLES)


def test_split_model_runs_through_every_device_hook(model_paths, reference_decoder, monkeypatch):
    """A runner that calls the projections directly, as the fused one does, would skip the hooks of the layers."""
    load = Checkpoint.load
    requested_devices = []
    hook_mocks = []

    def load_with_hooks(checkpoint, dtype, devices, *arguments):
        requested_devices.append(str(devices[0]))
        decoder_modules = ("embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb")
        device_map = dict.fromkeys(["lm_head", *(f"model.{name}" for name in decoder_modules)], "cpu")
        model = dispatch_model(load(checkpoint, dtype, devices, *arguments), device_map, "cpu", force_hooks=True)
        for layer in model.model.layers:
            layer._hf_hook.pre_forward = Mock(wraps=layer._hf_hook.pre_forward)
            hook_mocks.append(layer._hf_hook.pre_forward)
        return model

    monkeypatch.setattr(Checkpoint, "load", load_with_hooks)
    model = ProxyModel.from_pretrained(*model_paths, dtype="float32", device="base=cpu,expert=cpu:0")
    assert requested_devices == ["cpu", "cpu:0", "cpu:0"]
    for hook_mock in hook_mocks:
        hook_mock.reset_mock()
    actual = [completion.token_ids for completion in model.generate(PROMPTS, max_new_tokens=12)]
    assert actual == [reference_decoder.generate(prompt, 12) for prompt in PROMPTS]
    assert all(hook_mock.called for hook_mock in hook_mocks)
    # The paged runner packs all sequences into one row.
    hidden_states = [call.args[1] for hook_mock in hook_mocks for call in hook_mock.call_args_list]
    assert {len(states) for states in hidden_states} == {1}
    assert max(states.shape[1] for states in hidden_states) > max(len(model.tokenizer.encode(text)) for text in PROMPTS)

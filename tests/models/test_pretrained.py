"""No kernel is downloaded unless the user opts in, and quantized checkpoints load or are refused."""

from unittest.mock import Mock

import pytest
import torch
from fixtures.checkpoints import CPU, assert_same_logits, compute_logits, save_wrapper, update_json
from fixtures.tiny_models import make_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv
from transformers.quantizers import quantizer_finegrained_fp8

from regraft import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.loader import load_inference_model
from regraft.models.pretrained import ALLOW_HUB_KERNELS_VARIABLE


@pytest.fixture(autouse=True)
def download_kernel(monkeypatch):
    """Replace transformers' kernel download with a mock."""
    mock = Mock(side_effect=FileNotFoundError("mock hub"))
    monkeypatch.delenv(ALLOW_HUB_KERNELS_VARIABLE, raising=False)
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", mock, raising=False)
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    return mock


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attn_implementation", "kernels-community/flash-attn2"),
        ("_attn_implementation", "kernels-community/flash-attn2"),
        ("attn_implementation", "flash_attention_2"),
        ("experts_implementation", "sonicmoe"),
    ],
)
def test_kernel_named_in_the_config_is_ignored(key, value, tmp_path, download_kernel):
    expected = AutoModelForCausalLM.from_pretrained(make_model(tmp_path, "mixtral"), use_kernels=False)
    update_json(tmp_path / "config.json", **{key: value})
    checkpoint = Checkpoint(tmp_path)
    checkpoint.count_parameters()
    model = checkpoint.load(torch.float32, CPU)
    assert_same_logits(model, expected)
    assert not model.use_kernels
    download_kernel.assert_not_called()


def test_kernel_named_in_a_nested_config_is_ignored(tmp_path, download_kernel):
    expected = save_wrapper(tmp_path, "mistral3")
    text_config = Checkpoint(tmp_path).read_json("config.json")["text_config"]
    text_config["attn_implementation"] = "kernels-community/flash-attn2"
    update_json(tmp_path / "config.json", text_config=text_config)
    download_kernel.reset_mock()
    assert_same_logits(Checkpoint(tmp_path).load(torch.float32, CPU), expected)
    download_kernel.assert_not_called()


def test_rwkv_requests_its_cuda_kernel_only_after_opting_in(tmp_path, monkeypatch, download_kernel):
    config = AutoConfig.for_model("rwkv", vocab_size=300, hidden_size=16, num_hidden_layers=2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    for name in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, name, lambda: True)
    checkpoint = Checkpoint(tmp_path)
    checkpoint.count_parameters()
    assert compute_logits(checkpoint.load(torch.float32, CPU)).isfinite().all()
    download_kernel.assert_not_called()
    assert hub_kernels.get_kernel_hub is download_kernel

    monkeypatch.setenv(ALLOW_HUB_KERNELS_VARIABLE, "1")
    checkpoint.load(torch.float32, CPU)
    assert download_kernel.call_args.args == ("kernels-community/rwkv",)


def save_fp8_model(directory):
    """Save a Llama with FP8 projections in `directory`, and return the equivalent float32 model."""
    model = AutoModelForCausalLM.from_pretrained(make_model(directory), use_kernels=False)
    tensors = {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        tensors[key] = (tensors[key] * 4).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.full([size // 16 for size in tensors[key].shape], 0.25)
        model.get_parameter(key).data = tensors[key].float() / 4
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    update_json(directory / "config.json", quantization_config=quantization)
    return model


def test_fp8_is_dequantized_even_where_transformers_would_use_its_hub_kernel(tmp_path, monkeypatch, download_kernel):
    expected = save_fp8_model(tmp_path)
    monkeypatch.setattr(quantizer_finegrained_fp8, "is_torch_xpu_available", lambda: True)
    download_kernel.reset_mock()
    checkpoint = Checkpoint(tmp_path)
    assert checkpoint.estimate_weight_bytes(torch.float32) == 4 * expected.num_parameters()
    assert_same_logits(load_inference_model(checkpoint, torch.float32, [CPU]), expected)
    download_kernel.assert_not_called()


def test_checkpoint_that_remains_quantized_is_sized_from_its_files_and_refuses_int8(tmp_path, monkeypatch):
    save_fp8_model(tmp_path)
    monkeypatch.setenv(ALLOW_HUB_KERNELS_VARIABLE, "1")
    checkpoint = Checkpoint(tmp_path)
    stored_bytes = sum(tensor.nbytes for tensor in load_file(tmp_path / "model.safetensors").values())
    assert checkpoint.estimate_weight_bytes(torch.float32) == stored_bytes < 4 * checkpoint.count_parameters()
    with pytest.raises(RegraftError, match="already quantized"):
        load_inference_model(checkpoint, torch.float32, [CPU], int8=True)


@pytest.mark.parametrize(
    ("method", "message"), [("eetq", f"{ALLOW_HUB_KERNELS_VARIABLE}=1"), ("exl2", "transformers can't load")]
)
def test_unusable_quantization_format_is_refused(method, message, tmp_path):
    make_model(tmp_path)
    update_json(tmp_path / "config.json", quantization_config={"quant_method": method})
    with pytest.raises(RegraftError, match=f"{method}.*{message}"):
        Checkpoint(tmp_path).load(torch.float32, CPU)

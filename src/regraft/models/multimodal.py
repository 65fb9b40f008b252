"""Uses the language model inside a multimodal wrapper, such as Mistral 3 or LLaVA, for text."""

import logging

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from regraft.errors import get_first_line
from regraft.models.hf_internals import has_device_hooks, is_tensor_parallel, supports_config
from regraft.models.pretrained import create_meta_model

logger = logging.getLogger(__name__)

_PROBE_LENGTH = 4


def find_wrapper_class(config: PreTrainedConfig) -> type | None:
    """Return the auto class that loads `config` as a decoder-only model with image or audio encoders, or None."""
    if config.is_encoder_decoder or config.get_text_config() is config:
        return None
    for auto_class in (transformers.AutoModelForImageTextToText, transformers.AutoModelForMultimodalLM):
        if supports_config(auto_class, config):
            return auto_class
    return None


def extract_language_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the decoder and output head of the wrapper `model` as a causal language model, sharing their weights.

    That frees the encoders and enables the fast paths of the text architecture. If the result would not give the
    wrapper's logits, or `model` is not a wrapper, `model` is returned. A wrapper that can't run on text alone raises.
    """
    if model.config.get_text_config() is model.config:
        return model
    expected_logits = _compute_probe_logits(model)
    try:
        language_model = _assemble_language_model(model)
        if not torch.equal(_compute_probe_logits(language_model), expected_logits):
            raise NotImplementedError("the decoder alone gives other logits")
    except Exception as error:  # The wrapper is always correct, whatever prevents the extraction.
        logger.info("%s runs with its multimodal wrapper: %s.", type(model).__name__, get_first_line(error))
        return model
    return language_model


def _assemble_language_model(wrapper: PreTrainedModel) -> PreTrainedModel:
    decoder = wrapper.get_decoder()
    if has_device_hooks(wrapper) or is_tensor_parallel(wrapper):
        raise NotImplementedError("it is split across devices")
    if not supports_config(AutoModelForCausalLM, decoder.config):
        raise NotImplementedError(f"transformers has no causal language model class for {decoder.config.model_type}")
    language_model = create_meta_model(AutoModelForCausalLM, decoder.config)
    if type(language_model.base_model) is not type(decoder):
        raise NotImplementedError(f"its decoder is a {type(decoder).__name__}")
    setattr(language_model, language_model.base_model_prefix, decoder)
    output_layer = wrapper.get_output_embeddings()
    language_model.set_output_embeddings(output_layer)
    language_model.config = decoder.config
    language_model.generation_config = wrapper.generation_config
    # The wrapper's configuration decided the tying, and may disagree with the text configuration.
    language_model.config.tie_word_embeddings = output_layer.weight is decoder.get_input_embeddings().weight
    return language_model


@torch.no_grad()
def _compute_probe_logits(model: PreTrainedModel) -> Tensor:
    embeddings = model.get_input_embeddings()
    token_ids = torch.arange(_PROBE_LENGTH, device=embeddings.weight.device) + embeddings.num_embeddings // 4
    return model.eval()(input_ids=token_ids[None], use_cache=False).logits

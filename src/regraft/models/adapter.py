"""Merges a PEFT adapter into its parent model, so that the result gives the logits of the unmerged PEFT model."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
lazy from peft import PeftConfig, PeftModel, PeftType, get_peft_model
lazy from peft.tuners.tuners_utils import BaseTunerLayer

from regraft.errors import RegraftError
from regraft.models.fingerprint import TensorHeader
from regraft.models.hf_internals import get_model_class, supports_config
from regraft.models.pretrained import is_head_key

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"

_KEY_PREFIX = "base_model.model."
_UNMERGEABLE_TYPES = ("ADAPTION_PROMPT", "POLY", "XLORA")

# PEFT inserts these components between a module's name and the name of its own weight.
_WRAPPER_COMPONENT = re.compile(r"\.(?:base_layer|token_adapter|original_module|modules_to_save(?:\.default)?)(?=\.)")
_EMBEDDING_MODULE = r"(?:^|\.)(?:embed_tokens|embed_in|embed_out|embeddings|lm_head|shared|word_embeddings|wte)"
_VOCABULARY_ROWS_KEY = re.compile(rf"{_EMBEDDING_MODULE}\.(?:lora_B\.)?weight$")
_VOCABULARY_COLUMNS_KEY = re.compile(rf"{_EMBEDDING_MODULE}\.lora_embedding_A$")
_CLASSIFIER_WEIGHT_KEY = re.compile(r"(?:classifier|score|classification_head)(?:\.out_proj)?\.weight")
_TEXT_DECODER_KEY = re.compile(r"(?:lm_head|model\.(?:layers|embed_tokens|norm))\.")
_NON_TEXT_KEY = re.compile(r"vision|visual|audio|multi_modal_projector")


@dataclass(frozen=True)
class Adapter:
    """A saved PEFT adapter. `config` is its adapter_config.json, and `headers` describes its stored tensors."""

    name: str
    directory: Path
    config: Mapping[str, Any]
    headers: Mapping[str, TensorHeader]

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each stored tensor, by its name without PEFT's prefix and wrapper components."""
        return {
            _WRAPPER_COMPONENT.sub("", key.removeprefix(_KEY_PREFIX)): header.shape
            for key, header in self.headers.items()
        }

    @property
    def full_weight_keys(self) -> set[str]:
        """A set that contains the name of each weight of the parent that the adapter replaces."""
        return set(self._shapes)

    @property
    def has_text_decoder_keys(self) -> bool:
        """Whether the keys are those of a text-only decoder, and not of a multimodal wrapper around it."""
        return all(_TEXT_DECODER_KEY.match(key) for key in self._shapes)

    @cached_property
    def _class_count(self) -> int | None:
        row_counts = [shape[0] for key, shape in self._shapes.items() if _CLASSIFIER_WEIGHT_KEY.fullmatch(key)]
        return row_counts[0] if row_counts else None

    @property
    def is_classifier(self) -> bool:
        """Whether the adapter stores a sequence classification head."""
        return self._class_count is not None and self.config.get("task_type") in ("SEQ_CLS", None)

    def create_classifier_config(
        self, parent_config: PreTrainedConfig, saved_config: Mapping[str, Any]
    ) -> PreTrainedConfig:
        """Return `parent_config` with the adapter's head.

        PEFT saves no class names. They come from `saved_config`, which is a config.json beside the adapter, or else
        from the parent if it has as many classes. Otherwise they are LABEL_0, LABEL_1 and so on.
        """
        config = copy.deepcopy(parent_config)
        if supports_config(AutoModelForSequenceClassification, config):
            config.architectures = [get_model_class(AutoModelForSequenceClassification, config).__name__]
        saved_labels = saved_config.get("id2label") or {}
        if len(saved_labels) == self._class_count:
            config.id2label = {int(index): label for index, label in saved_labels.items()}
            config.problem_type = saved_config.get("problem_type")
        elif config.num_labels != self._class_count:
            config.id2label = {index: f"LABEL_{index}" for index in range(self._class_count or 0)}
            config.problem_type = None
        config.label2id = {label: index for index, label in config.id2label.items()}
        return config

    def get_vocab_size(self, parent_vocab_size: int) -> int:
        """Return the number of embedding rows that the adapter was trained with."""
        for key, shape in self._shapes.items():
            if _VOCABULARY_ROWS_KEY.search(key):
                return shape[0]
            if _VOCABULARY_COLUMNS_KEY.search(key):
                return shape[1]
        token_indices = self.config.get("trainable_token_indices") or self.config.get("token_indices") or []
        if isinstance(token_indices, dict):
            token_indices = [index for indices in token_indices.values() for index in indices]
        return max(parent_vocab_size, max(token_indices, default=0) + 1)

    def merge_into(self, model: PreTrainedModel, has_new_head: bool = False) -> PreTrainedModel:
        """Return `model` with the adapter merged in. If `has_new_head` is true, the adapter's head need not fit."""
        cuda_devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
        # PEFT initializes layers randomly before it loads them, and warns about the tied weights handled here.
        with torch.random.fork_rng(list(cuda_devices)), warnings.catch_warnings(action="ignore"):
            parent_vocab_size = model.get_input_embeddings().num_embeddings
            self._resize_embeddings(model, parent_vocab_size)
            peft_model = self._load_unmerged(model, has_new_head)
            _untie_adapted_weights(peft_model)
            model = peft_model.merge_and_unload()
        self._check_added_rows(model, parent_vocab_size)
        output_layer = model.get_output_embeddings()
        if output_layer is not None and output_layer.weight is not model.get_input_embeddings().weight:
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False
        return model

    def _resize_embeddings(self, model: PreTrainedModel, parent_vocab_size: int) -> None:
        vocab_size = self.get_vocab_size(parent_vocab_size)
        if vocab_size == parent_vocab_size:
            return
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        for layer in _list_vocabulary_layers(model):
            layer.weight.data[parent_vocab_size:] = torch.nan  # Marks the rows that the adapter must supply.

    def _check_added_rows(self, model: PreTrainedModel, parent_vocab_size: int) -> None:
        for layer in _list_vocabulary_layers(model):
            if layer.weight[parent_vocab_size:].isnan().any():
                raise RegraftError(
                    f"The adapter {self.name} grows the vocabulary from {parent_vocab_size:,} to "
                    f"{len(layer.weight):,} tokens, but does not store the new rows of both the input and the output "
                    "embeddings. Save it again with save_embedding_layers=True."
                )

    def _load_unmerged(self, model: PreTrainedModel, has_new_head: bool) -> PeftModel:
        peft_type = self.config.get("peft_type")
        if peft_type not in list(PeftType):
            raise RegraftError(f"The adapter {self.name} has peft_type {peft_type}, which this PEFT version lacks.")
        peft_config = PeftConfig.from_pretrained(str(self.directory))
        if peft_config.is_prompt_learning or peft_type in _UNMERGEABLE_TYPES:
            raise RegraftError(
                f"The adapter {self.name} has peft_type {peft_type}, which can't be merged into "
                "weights. Use LoRA or another mergeable method."
            )
        if all(_NON_TEXT_KEY.search(key) for key in self.headers):
            raise RegraftError(f"The adapter {self.name} changes no layer that processes text.")
        peft_config.inference_mode = True
        is_classifier_model = type(model).__name__.endswith("ForSequenceClassification")
        # With the task type SEQ_CLS, PEFT requires a stored head. The other task types do not affect merging.
        if not (self.is_classifier and is_classifier_model and peft_config.task_type):
            peft_config.task_type = None
        peft_model = get_peft_model(model, peft_config)
        try:
            load_result = peft_model.load_adapter(
                str(self.directory), "default", torch_device="cpu", ignore_mismatched_sizes=has_new_head
            )
        except KeyError as error:
            raise self._create_mismatch_error(model, f"it lacks the tensor {error}") from error
        except RuntimeError as error:
            _, separator, details = str(error).partition("size mismatch for ")
            if not separator:
                raise
            reason = f"sizes differ for {details.splitlines()[0].removeprefix(_KEY_PREFIX).rstrip('.')}"
            raise self._create_mismatch_error(model, reason) from error

        unused_keys = [key.removeprefix(_KEY_PREFIX) for key in load_result.unexpected_keys]
        # With resized embeddings, PEFT saves each module of modules_to_save a second time under that name.
        unused_keys = [key for key in unused_keys if ".modules_to_save." not in key and not _NON_TEXT_KEY.search(key)]
        if has_new_head:
            unused_keys = [key for key in unused_keys if not self._is_replaced_head_key(model, key)]
        if unused_keys:
            reason = f"{len(unused_keys)} of its keys match no layer, such as {unused_keys[0]}"
            raise self._create_mismatch_error(model, reason)
        missing_keys = [key for key in load_result.missing_keys if not _NON_TEXT_KEY.search(key)]
        if missing_keys:
            reason = f"it lacks {len(missing_keys)} tensors, such as {missing_keys[0].removeprefix(_KEY_PREFIX)}"
            raise self._create_mismatch_error(model, reason)
        return peft_model

    @staticmethod
    def _is_replaced_head_key(model: PreTrainedModel, key: str) -> bool:
        return is_head_key(model, key) and not re.search(r"\.\d+\.", key)

    def _create_mismatch_error(self, model: PreTrainedModel, reason: str) -> RegraftError:
        return RegraftError(
            f"The adapter {self.name} does not fit its parent, a {type(model).__name__}: {reason}. "
            "Check that the parent is the model that it was trained on."
        )


def _list_vocabulary_layers(model: PreTrainedModel) -> list[nn.Embedding | nn.Linear]:
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [layer for layer in layers if layer is not None]


def _untie_adapted_weights(peft_model: PeftModel) -> None:
    """Give each adapted layer its own copy of a shared weight, so that merging changes no other layer."""
    weights = [parameter for module in peft_model.modules() for parameter in module.parameters(recurse=False)]
    owner_counts = Counter(id(weight) for weight in weights)
    for module in peft_model.modules():
        if not isinstance(module, BaseTunerLayer):
            continue
        base_layer = module.get_base_layer()
        weight = getattr(base_layer, "weight", None)
        if weight is not None and owner_counts[id(weight)] > 1:
            owner_counts[id(weight)] -= 1
            base_layer.weight = nn.Parameter(weight.detach().clone(), requires_grad=False)

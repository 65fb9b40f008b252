"""Checkpoint: a saved model's configuration, tokenizer and fingerprints, and loading it as a transformers model."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import metadata_load
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.pytorch_utils import Conv1D

from regraft.errors import RegraftError, wrap_read_errors
from regraft.models import hub, multimodal, pretrained
from regraft.models.adapter import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, Adapter
from regraft.models.fingerprint import TensorHeader, fingerprint_tensors, iter_stored_tensors, read_tensor_headers
from regraft.models.hf_internals import supports_config
from regraft.models.names import (
    NameOrPath,
    add_revision,
    is_local_directory,
    list_reference_candidates,
    resolve_model_name,
)
from regraft.models.tensor_parallel import check_tensor_parallel
from regraft.storage.hashing import hash_file, hash_values
from regraft.storage.metadata import METADATA_FILE

type Model = PreTrainedModel
type Tokenizer = PreTrainedTokenizerBase

_SHARD_INDEX_FILE = "model.safetensors.index.json"
_FINGERPRINTED_PATTERNS = ("*config.json", "tokenizer*", "vocab.*", "merges.txt", "*.jinja")
_TOKENIZER_PATTERNS = ("tokenizer*", "vocab.*")


class Checkpoint:
    """A transformers model or a PEFT adapter, in a directory or on the hub.

    Creating one reads no weights. Only safetensors files are loaded, and no code from the repository is run.
    """

    def __init__(
        self, name: NameOrPath, adapter_parent: Checkpoint | None = None, *, revision: str | None = None
    ) -> None:
        """Open `name`: a directory, `owner/model` or `owner/model@revision`.

        If it is an adapter, `adapter_parent` replaces the parent model that it records.
        """
        self.name = add_revision(name, revision)
        self.directory = hub.fetch_snapshot(self.name, hub.METADATA_PATTERNS)
        self.is_local = is_local_directory(self.name)
        self.adapter_parent: Checkpoint | None = None
        self._are_weights_downloaded = self.is_local
        if (self.directory / ADAPTER_CONFIG_FILE).exists():
            self.adapter_parent = self._select_adapter_parent(adapter_parent)
        elif not (self.directory / "config.json").exists():
            raise RegraftError(f"{self.name} has no config.json, so it is not a transformers model or a PEFT adapter.")

    @classmethod
    def from_reference(cls, reference: str, artifact_directory: Path, fingerprint: str | None = None) -> Self:
        """Open the model that the artifact at `artifact_directory` stores as `reference`.

        Among several possible directories, the one whose `weights_fingerprint` equals `fingerprint` is preferred.
        If none matches, the most likely one is returned, so the caller must compare the fingerprints.
        """
        candidates = list_reference_candidates(reference, artifact_directory, fingerprint)
        directories = [candidate for candidate in candidates if is_local_directory(candidate)]
        if fingerprint and len(directories) > 1:
            for directory in directories:
                try:
                    checkpoint = cls(directory)
                    if checkpoint.weights_fingerprint == fingerprint:
                        return checkpoint
                except RegraftError:
                    continue
        return cls((directories or candidates)[0])

    def _select_adapter_parent(self, given_parent: Checkpoint | None) -> Checkpoint:
        if given_parent is None:
            return self._open_recorded_adapter_parent()
        if given_parent.adapter_parent is None:
            return given_parent
        # Two adapters of one parent are alternatives, as for SFT and DPO, and are not stacked.
        try:
            recorded_parent = self._open_recorded_adapter_parent()
        except RegraftError:
            return given_parent
        shares_parent = recorded_parent.directory.samefile(given_parent.adapter_parent.directory)
        return given_parent.adapter_parent if shares_parent else given_parent

    def _open_recorded_adapter_parent(self) -> Checkpoint:
        adapter_config = self.read_json(ADAPTER_CONFIG_FILE)
        reference = adapter_config.get("base_model_name_or_path")
        hint = "For an expert, give its parent as `anti_expert`."
        if not reference or not isinstance(reference, str):
            raise RegraftError(f"The adapter {self.name} has no base_model_name_or_path. {hint}")
        candidates = list_reference_candidates(reference, self.directory)
        if self.resolved_name in map(resolve_model_name, candidates):
            raise RegraftError(f"The adapter {self.name} records itself as its base_model_name_or_path. {hint}")
        is_hub_name = not Path(candidates[0]).is_absolute() and not is_local_directory(reference)
        fingerprint = self.read_json(METADATA_FILE).get("parent_fingerprint")
        try:
            if is_hub_name:
                return Checkpoint(reference, revision=adapter_config.get("revision") or None)
            return Checkpoint.from_reference(reference, self.directory, fingerprint)
        except RegraftError as error:
            raise RegraftError(f"Can't open the parent of the adapter {self.name}. {error} {hint}") from error

    @property
    def resolved_name(self) -> str:
        """A name that is valid from any working directory: an absolute path, or the hub name with its revision."""
        return str(self.directory.resolve()) if self.is_local else self.name

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the object in one of the checkpoint's JSON files, or an empty dict if the file does not exist."""
        path = self.directory / file_name
        with self._wrap_errors(file_name):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The model configuration. For an adapter it is the parent's, with the adapter's classification head."""
        if self.adapter_parent is None:
            self._check_class_indices()
            with self._wrap_errors("configuration"):
                return AutoConfig.from_pretrained(self.directory, trust_remote_code=False)
        if self._adapter.is_classifier:
            with self._wrap_errors("configuration"):
                return self._adapter.create_classifier_config(self.adapter_parent.config, self.read_json("config.json"))
        return self.adapter_parent.config

    def _check_class_indices(self) -> None:
        labels_by_index = self.read_json("config.json").get("id2label")
        for index in labels_by_index if isinstance(labels_by_index, dict) else ():
            if not index.strip().lstrip("+-").isdecimal():
                raise RegraftError(
                    f"id2label in the config.json of {self.name} has the key {index!r}. "
                    "Its keys must be the class indices 0, 1 and so on."
                )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The checkpoint's tokenizer. An adapter without one uses its parent's."""
        if not self._list_files(_TOKENIZER_PATTERNS):
            if self.adapter_parent:
                return self.adapter_parent.tokenizer
            raise RegraftError(f"{self.name} has no tokenizer. Save one there with tokenizer.save_pretrained.")
        with self._wrap_errors("tokenizer"):
            return AutoTokenizer.from_pretrained(self.directory, trust_remote_code=False)

    @cached_property
    def context_length(self) -> int | None:
        """The maximum sequence length, or None if the model has no limit."""
        return get_context_length(self.config)

    @cached_property
    def vocab_size(self) -> int:
        """The number of rows of the loaded model's embeddings, which may differ from the tokenizer's size."""
        if self.adapter_parent:
            return self._adapter.get_vocab_size(self.adapter_parent.vocab_size)
        return int(getattr(self.config.get_text_config(), "vocab_size", None) or len(self.tokenizer))

    @cached_property
    def end_of_turn_token_id(self) -> int | None:
        """The token that closes an assistant turn in the chat template, or else the tokenizer's EOS token."""
        token_id = _find_end_of_turn_token_id(self.tokenizer)
        return self.tokenizer.eos_token_id if token_id is None else token_id

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every token that ends generation: those of the configurations, the tokenizer and the chat template."""
        entries = [
            self.read_json("generation_config.json").get("eos_token_id"),
            getattr(self.config.get_text_config(), "eos_token_id", None),
            self.tokenizer.eos_token_id,
            self.end_of_turn_token_id,
        ]
        token_ids = set(self.adapter_parent.eos_token_ids) if self.adapter_parent else set()
        for entry in entries:
            if entry is not None:
                token_ids.update(entry if isinstance(entry, list) else [entry])
        return frozenset(token_ids)

    @cached_property
    def declared_parent(self) -> str | None:
        """The model that this one was fine-tuned from, according to its adapter configuration or model card."""
        if self.adapter_parent:
            return self.adapter_parent.resolved_name
        try:
            model_card = metadata_load(self.directory / "README.md") or {}
        except Exception:  # A missing or malformed model card declares no parent.
            return None
        parents = model_card.get("base_model") or []
        if not isinstance(parents, list):
            parents = [parents]
        is_fine_tuned = model_card.get("base_model_relation", "finetune") == "finetune"
        return str(parents[0]) if is_fine_tuned and len(parents) == 1 else None

    @property
    def is_quantized(self) -> bool:
        """Whether the stored weights are quantized, and remain so when they are loaded."""
        return pretrained.remains_quantized(self.config)

    def count_parameters(self, auto_class: type = AutoModelForCausalLM) -> int:
        """Return the parameter count without reading weights. Raise `RegraftError` if `auto_class` can't load it."""
        return int(self._create_meta_model(auto_class).num_parameters())

    def estimate_weight_bytes(
        self, dtype: torch.dtype, auto_class: type = AutoModelForCausalLM, int8: bool = False
    ) -> int:
        """Return the memory that the weights take in `dtype`, with one byte per linear weight if `int8` is true.

        A quantized checkpoint is measured from its files, which are downloaded for that.
        """
        model = self._create_meta_model(auto_class)
        if self.is_quantized:
            return self._list_lineage()[0]._measure_quantized_bytes(dtype)
        if not int8:
            return int(model.num_parameters()) * dtype.itemsize
        byte_count = 0
        for module in model.modules():
            element_size = 1 if isinstance(module, nn.Linear | Conv1D) else dtype.itemsize
            byte_count += sum(parameter.numel() for parameter in module.parameters(recurse=False)) * element_size
        return byte_count

    def _measure_quantized_bytes(self, dtype: torch.dtype) -> int:
        byte_count = 0
        for header in self.read_weight_headers().values():
            is_cast_on_load = header.dtype in ("F32", "F16", "BF16")
            byte_count += header.element_count * dtype.itemsize if is_cast_on_load else header.byte_count
        return byte_count

    def _create_meta_model(self, auto_class: type) -> Model:
        loading_class = self._select_loading_class(auto_class)
        with self._wrap_errors("configuration"):
            return pretrained.create_meta_model(loading_class, self.config)

    def _select_loading_class(self, auto_class: type) -> type:
        """Return `auto_class`, or the class of the multimodal wrapper that contains the requested language model."""
        is_causal = auto_class is AutoModelForCausalLM
        if supports_config(auto_class, self.config) and not (is_causal and self.config.is_encoder_decoder):
            return auto_class
        wrapper_class = multimodal.find_wrapper_class(self.config) if is_causal else None
        if wrapper_class is None:
            raise RegraftError(
                f"{self.name} is a {self.config.model_type} model, which {auto_class.__name__} can't load."
            )
        return wrapper_class

    def _get_shard_names(self) -> list[str]:
        if self.adapter_parent or (self.directory / "model.safetensors").exists():
            return []
        with self._wrap_errors(_SHARD_INDEX_FILE):
            return sorted(set(self.read_json(_SHARD_INDEX_FILE).get("weight_map", {}).values()))

    def _get_weight_patterns(self) -> list[str]:
        return [ADAPTER_WEIGHTS_FILE] if self.adapter_parent else ["model*.safetensors", *self._get_shard_names()]

    def _list_files(self, patterns: Sequence[str]) -> list[Path]:
        paths = self.directory.iterdir()
        return sorted(path for path in paths if any(path.match(pattern) for pattern in patterns))

    def get_weight_files(self) -> list[Path]:
        """Return the safetensors files that are already on this machine."""
        return self._list_files(self._get_weight_patterns())

    def download_weights(self) -> None:
        """Download the safetensors files of a hub model. Raise `RegraftError` if any is missing afterwards."""
        if not self._are_weights_downloaded:
            hub.fetch_snapshot(self.name, self._get_weight_patterns(), revision=self.directory.name)
        offline_hint = "" if self.is_local else " If the hub is unreachable, the download may be incomplete."
        missing_shards = [name for name in self._get_shard_names() if not (self.directory / name).exists()]
        if missing_shards:
            raise RegraftError(f"{self.name} lacks {missing_shards[0]}, which {_SHARD_INDEX_FILE} lists.{offline_hint}")
        if not self.get_weight_files():
            library = "PEFT" if self.adapter_parent else "transformers"
            raise RegraftError(
                f"{self.name} has no .safetensors weights, and pickled weights are refused because they can run code. "
                f"If you trust them, load them with {library} and call save_pretrained to convert them.{offline_hint}"
            )
        self._are_weights_downloaded = True

    def read_weight_headers(self) -> dict[str, TensorHeader]:
        """Return the dtype and shape of each stored tensor, downloading the weights if necessary."""
        self.download_weights()
        with self._wrap_errors("weights"):
            return read_tensor_headers(self.get_weight_files())

    @cached_property
    def weights_fingerprint(self) -> str:
        """A hash of the stored tensors, including those of an adapter's parent."""
        self.download_weights()
        with self._wrap_errors("weights"):
            fingerprint = fingerprint_tensors(iter_stored_tensors(self.get_weight_files()))
        if self.adapter_parent:
            return hash_values(fingerprint, self.adapter_parent.weights_fingerprint)
        return fingerprint

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """A hash of the tokenizer's mapping from tokens to ids."""
        return hash_values(self.tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, configuration and tokenizer. It does not depend on the directory's location."""
        paths = [path for pattern in _FINGERPRINTED_PATTERNS for path in self._list_files([pattern])]
        parent_fingerprint = self.adapter_parent.fingerprint if self.adapter_parent else None
        return hash_values(self.weights_fingerprint, [hash_file(path) for path in paths], parent_fingerprint)

    @cached_property
    def _adapter(self) -> Adapter:
        return Adapter(self.name, self.directory, self.read_json(ADAPTER_CONFIG_FILE), self.read_weight_headers())

    def _list_lineage(self) -> list[Checkpoint]:
        """Return the full model, followed by the adapters that lead to this checkpoint."""
        return [*self.adapter_parent._list_lineage(), self] if self.adapter_parent else [self]

    def load(
        self,
        dtype: torch.dtype,
        device: torch.device | Sequence[torch.device],
        auto_class: type = AutoModelForCausalLM,
        new_head: dict[str, Any] | None = None,
        *,
        tensor_parallel: bool = False,
    ) -> Model:
        """Return the transformers model in evaluation mode, with any adapter merged into its weights.

        Several devices split the layers among them. `new_head` holds the configuration values, such as `id2label`, of
        a head that is still to be trained. Any other weight that the files lack raises `RegraftError`.
        With `tensor_parallel`, every torchrun rank must make this call, and each loads its shard of the layers.
        """
        devices = [device] if isinstance(device, torch.device) else device
        if tensor_parallel:
            check_tensor_parallel(self.config, devices)
            if self.adapter_parent:
                raise RegraftError(f"`tensor_parallel` can't shard the adapter {self.name}. Merge and save it first.")
        root, *adapter_checkpoints = self._list_lineage()
        adapters = [checkpoint._adapter for checkpoint in adapter_checkpoints]
        if adapters and root.is_quantized:
            raise RegraftError(
                f"The adapter {self.name} can't be merged exactly into {root.name}, which is quantized. Give the "
                "unquantized model as `anti_expert`, or as base_model_name_or_path in adapter_config.json."
            )
        root.download_weights()
        loading_class = self._select_loading_class(auto_class)
        wrapper_class = multimodal.find_wrapper_class(self.config) if auto_class is AutoModelForCausalLM else None
        if wrapper_class and adapters and not adapters[0].has_text_decoder_keys:
            loading_class = wrapper_class
        config_overrides = new_head or {}
        if not new_head and any(adapter.is_classifier for adapter in adapters):
            config_overrides = {key: getattr(self.config, key) for key in ("id2label", "label2id", "problem_type")}

        with root._wrap_errors("weights"):
            model, missing_keys = pretrained.load_pretrained_model(
                loading_class, root.directory, root.config, dtype, devices, config_overrides, tensor_parallel
            )
        if new_head:
            missing_keys = {key for key in missing_keys if not pretrained.is_head_key(model, key)}
        for adapter in adapters:
            missing_keys -= adapter.full_weight_keys
        if missing_keys:
            raise RegraftError(
                f"{self.name} is not a trained {type(model).__name__}: it lacks {len(missing_keys)} of its weights, "
                f"such as {min(missing_keys)}."
            )

        with self._wrap_errors("adapter" if adapters else "language model"):
            for adapter in adapters:
                if wrapper_class and adapter.has_text_decoder_keys:
                    model = multimodal.extract_language_model(model)
                model = adapter.merge_into(model, has_new_head=bool(new_head))
            if loading_class is not auto_class:
                model = multimodal.extract_language_model(model)
        return model.eval()

    def _wrap_errors(self, component: str) -> AbstractContextManager[None]:
        return wrap_read_errors(f"the {component} of {self.name}")


def get_context_length(config: PreTrainedConfig) -> int | None:
    """Return the maximum sequence length, or None. Up to it, dynamic RoPE does not depend on the batch."""
    for key in ("max_position_embeddings", "max_seq_len"):
        length = getattr(config.get_text_config(), key, None)
        if length and length > 0:
            return int(length)
    return None


def _find_end_of_turn_token_id(tokenizer: Tokenizer) -> int | None:
    """Return the added token that follows the content of a rendered assistant turn, ignoring whitespace."""
    if not tokenizer.chat_template:
        return None
    content = "RegraftAssistantContent"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": content}]
    try:
        rendered_text = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception:  # A template can raise anything. The error is reported if a conversation is rendered.
        return None
    _, found_content, suffix = rendered_text.rpartition(content)
    if not found_content:
        return None
    added_tokens = {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items()}
    for token_id in tokenizer.encode(suffix, add_special_tokens=False):
        # In gpt-oss's Harmony format, <|end|> also closes the reasoning channel, in the middle of a turn.
        if added_tokens.get(token_id) == "<|end|>" and "<|channel|>" in added_tokens.values():
            return None
        if tokenizer.decode([token_id]).strip():
            return int(token_id) if token_id in added_tokens else None
    return None

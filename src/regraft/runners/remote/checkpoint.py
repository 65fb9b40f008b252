"""Opens a base model by name or URL. For a URL, it detects the server's protocol and verifies the tokenizer."""

import logging
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path, PureWindowsPath
from statistics import fmean
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig

from regraft.api_client import ApiUsage, is_url
from regraft.errors import RegraftError
from regraft.models import hub
from regraft.models.checkpoint import Checkpoint, get_context_length
from regraft.models.names import NameOrPath, is_local_directory
from regraft.runners.remote.connection import Connection, RequestRejectedError
from regraft.runners.remote.protocols import (
    LlamaCppProtocol,
    Protocol,
    TopLogprobs,
    UnsupportedResponseError,
    list_protocol_classes,
)
from regraft.storage.hashing import hash_values

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PROBE_TEXT = "In 1984, the naïve fox's 2 friends jumped over the lazy dog and"
_DEFAULT_TOP_KS = (100, 20, 5)  # vLLM's default limit is 20, and OpenAI's is 5.
_MAX_FULL_VOCABULARY = 1024  # A vocabulary up to this size is requested whole.
_COMPARED_TOKEN_COUNT = 5
_MAX_LOGPROB_DIFFERENCE = 0.3  # Between two computations of one position, which differ by the server's rounding.


class RemoteOptions(NamedTuple):
    """The keyword parameters that apply if the base is a URL."""

    base_model: str | None = None
    base_tokenizer: NameOrPath | None = None
    base_top_k: int | None = None


def open_base(base: NameOrPath, options: RemoteOptions | None = None, parent: Checkpoint | None = None) -> Checkpoint:
    """Return the checkpoint for a base's name or URL. A remote base falls back to the tokenizer of `parent`."""
    options = options or RemoteOptions()
    if is_url(base):
        return RemoteCheckpoint(str(base), options, parent)
    for name, value in options._asdict().items():
        if value is not None:
            raise RegraftError(f"`{name}` applies only if `base` is a URL.")
    return Checkpoint(base)


class RemoteCheckpoint(Checkpoint):
    """A model on a server. `directory` holds only its tokenizer, and it has no weights to load."""

    def __init__(self, url: str, options: RemoteOptions, parent: Checkpoint | None) -> None:
        """Connect to `url`. Raise `RegraftError` if the server can't act as a base, or has another tokenizer."""
        top_k = options.base_top_k
        if top_k is not None and (not isinstance(top_k, int) or top_k < 1):
            raise RegraftError(f"`base_top_k` must be a positive integer, not {top_k!r}.")
        self._connection = Connection(url)
        self._model_card = _fetch_model_card(self._connection, options.base_model)
        self.model_name = str(self._model_card["id"])
        self.name = self._connection.url
        self.is_local = False
        self.adapter_parent = None
        self._tokenizer_name, self.directory, self._is_own_config = self._find_tokenizer(options.base_tokenizer, parent)
        self.protocol = self._select_protocol(top_k)
        self._server_properties = self._fetch_server_properties()
        self._connection.extend_retries()
        logger.info(
            "The base is %s at %s (%s protocol, top %d tokens, the tokenizer of %s).",
            self._public_model_name,
            self.name,
            self.protocol.name,
            self.protocol.top_k,
            self._tokenizer_name,
        )

    @property
    def usage(self) -> ApiUsage:
        """The calls and tokens so far, including those that probed the server."""
        return self._connection.usage

    @property
    def slot_count(self) -> int | None:
        """How many sequences the server caches at once, if it has a fixed number of slots."""
        return _get_positive_integer(self._server_properties, "total_slots")

    @property
    def _public_model_name(self) -> str:
        """The served name, which is often a path on the server, without its directories."""
        return self.model_name if _HUB_NAME.fullmatch(self.model_name) else PureWindowsPath(self.model_name).name

    @property
    def resolved_name(self) -> str:
        """The name that an expert stores. It omits the URL, because experts are shared."""
        return f"remote:{self._public_model_name}"

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The configuration beside the tokenizer, or an empty one if transformers can't read one."""
        try:
            return super().config
        except RegraftError:
            return PreTrainedConfig()

    @cached_property
    def context_length(self) -> int | None:
        """The server's limit if it reports one, else that of the base's own configuration."""
        slot_length = _get_positive_integer(self._server_properties.get("default_generation_settings"), "n_ctx")
        server_length = slot_length or _get_positive_integer(self._model_card, "max_model_len")
        return server_length or (get_context_length(self.config) if self._is_own_config else None)

    @cached_property
    def weights_fingerprint(self) -> str:
        """A hash of the URL and the model's name, because a server does not reveal its weights."""
        return hash_values("remote", self.name, self.model_name)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything known to decide the logits."""
        return hash_values(self.weights_fingerprint, self.vocabulary_fingerprint, self.protocol.top_k)

    def estimate_weight_bytes(
        self, dtype: torch.dtype, auto_class: type = AutoModelForCausalLM, int8: bool = False
    ) -> int:
        """Return 0, because the weights are on the server."""
        return 0

    def download_weights(self) -> NoReturn:
        """Raise `RegraftError`, and so keep the weights beside the tokenizer from being taken for the base's."""
        raise RegraftError(f"{self.name} is a server, and its weights can't be loaded.")

    def _find_tokenizer(self, name: NameOrPath | None, parent: Checkpoint | None) -> tuple[str, Path, bool]:
        """Return the tokenizer's name and directory, and whether the configuration there is the base's."""
        if name is not None:
            return str(name), _fetch_tokenizer(str(name)), False
        for served_name in map(str, (self._model_card.get("root"), self.model_name)):
            if _HUB_NAME.fullmatch(served_name) and not is_local_directory(served_name):
                try:
                    return served_name, _fetch_tokenizer(served_name), True
                except RegraftError as error:
                    logger.info("Not using the tokenizer of %s: %s", served_name, error)
        if parent is None:
            raise RegraftError(f"Give the tokenizer of the model at {self.name} as `base_tokenizer`.")
        while parent.adapter_parent:
            parent = parent.adapter_parent
        return parent.name, parent.directory, False

    def _select_protocol(self, top_k: int | None) -> Protocol:
        top_ks = [top_k] if top_k else list(_DEFAULT_TOP_KS)
        if not top_k and self.vocab_size <= _MAX_FULL_VOCABULARY:
            top_ks.insert(0, self.vocab_size)
        first_error: RegraftError | None = None
        for protocol_class in list_protocol_classes(self._model_card.get("owned_by")):
            try:
                protocol = self._probe_protocol(protocol_class, top_ks)
            except (RequestRejectedError, UnsupportedResponseError) as error:
                first_error = first_error or error
                last_error = error
                continue
            if first_error:
                logger.info("Making one call for each token, because a faster protocol failed: %s", first_error)
            return protocol
        if isinstance(last_error, RequestRejectedError) and last_error.status in (404, 405):
            raise RegraftError(
                f"{self.name} has no completions route for {self._public_model_name}. A chat API can't continue a "
                "partial answer, so it can't be steered."
            )
        raise RegraftError(
            f"{str(last_error).rstrip('.')}. A base must accept token ids and return the log-probabilities of its "
            f"top {top_ks[-1]} tokens."
        )

    def _probe_protocol(self, protocol_class: type[Protocol], top_ks: list[int]) -> Protocol:
        """Return the protocol with the first of `top_ks` that the server accepts, after checking its results."""
        for top_k in top_ks:
            protocol = protocol_class(self._connection, self.model_name, self.tokenizer, min(top_k, self.vocab_size))
            try:
                text_result = protocol.fetch_top_logprobs(_PROBE_TEXT)
                break
            except RequestRejectedError as error:
                if top_k == top_ks[-1] or error.status in (404, 405):
                    raise

        # The server tokenizes the text itself, so the results are equal only if its token ids are ours.
        token_ids = self._encode_probe_text(text_result.prompt_token_count)
        has_equal_length = text_result.prompt_token_count in (None, len(token_ids))
        if not has_equal_length or not _is_close(protocol.fetch_top_logprobs(token_ids).rows[0], text_result.rows[0]):
            raise RegraftError(
                f"The tokenizer of {self._tokenizer_name} is not that of {self._public_model_name} at {self.name}. "
                "Give the served model's tokenizer as `base_tokenizer`."
            )
        if protocol.scores_drafts:
            draft_rows = protocol.fetch_top_logprobs([*token_ids, *token_ids[-2:]], position_count=3).rows
            if not _is_close(draft_rows[0], text_result.rows[0]):
                raise UnsupportedResponseError(f"{self.name} scores a prompt differently from how it continues it.")
        return protocol

    def _encode_probe_text(self, server_token_count: int | None) -> list[int]:
        """Return the token ids of the probe, with a BOS token if the server's count shows that it adds one."""
        plain_ids = self.tokenizer.encode(_PROBE_TEXT, add_special_tokens=False)
        default_ids = self.tokenizer.encode(_PROBE_TEXT)
        candidates = [default_ids, plain_ids]
        if self.tokenizer.bos_token_id is not None:
            candidates.append([self.tokenizer.bos_token_id, *plain_ids])
        return next((token_ids for token_ids in candidates if len(token_ids) == server_token_count), default_ids)

    def _fetch_server_properties(self) -> Mapping[str, Any]:
        if not isinstance(self.protocol, LlamaCppProtocol):
            return {}
        try:
            properties = self._connection.fetch_json(f"{self._connection.root_url}/props")
        except RequestRejectedError:
            return {}
        return properties if isinstance(properties, dict) else {}


def _fetch_model_card(connection: Connection, model_name: str | None) -> Mapping[str, Any]:
    try:
        cards = {str(card["id"]): card for card in connection.fetch_json(f"{connection.url}/models")["data"]}
    except RequestRejectedError, LookupError, TypeError:
        if model_name:
            return {"id": model_name}
        raise RegraftError(
            f"{connection.url}/models lists no models. Check that the `base` URL ends in /v1, or set `base_model`."
        ) from None
    # vLLM gives a LoRA adapter a parent, and regraft gives an expert a type.
    base_names = [name for name, card in cards.items() if not card.get("parent") and card.get("type") != "expert"]
    if model_name is None and len(base_names) == 1:
        return cards[base_names[0]]
    if model_name is None or (cards and model_name not in cards):
        raise RegraftError(f"Set `base_model` to one of the models that {connection.url} serves: {list(cards)[:10]}.")
    return cards.get(model_name, {"id": model_name})


def _fetch_tokenizer(name: str) -> Path:
    directory = hub.fetch_snapshot(name, hub.METADATA_PATTERNS)
    if not any(directory.glob("tokenizer*")) and not any(directory.glob("vocab.*")):
        raise RegraftError(f"{name} has no tokenizer files.")
    return directory


def _get_positive_integer(fields: object, key: str) -> int | None:
    value = fields.get(key) if isinstance(fields, dict) else None
    return value if isinstance(value, int) and value > 0 else None


def _is_close(actual: TopLogprobs, expected: TopLogprobs) -> bool:
    """Compare the most likely tokens of `expected`. One that `actual` lacks is at most as likely as its last."""
    top_entries = list(expected.items())[:_COMPARED_TOKEN_COUNT]
    floor = min(actual.values())
    has_common_token = any(token_id in actual for token_id, _ in top_entries)
    differences = [abs(actual.get(token_id, floor) - logprob) for token_id, logprob in top_entries]
    return has_common_token and fmean(differences) < _MAX_LOGPROB_DIFFERENCE

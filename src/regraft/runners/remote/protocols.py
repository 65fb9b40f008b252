"""The requests with which each kind of server returns the log-probabilities of its most likely tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from regraft.errors import RegraftError
from regraft.models.checkpoint import Tokenizer
from regraft.runners.remote.connection import Connection
from regraft.tokenization.token_bytes import get_token_bytes

type Prompt = list[int] | str  # Text is sent only to verify the tokenizer.
type TopLogprobs = dict[int, float]  # By token id, most likely first.

_MIN_LOGPROB = -100.0  # Servers write a probability of 0 as null, -9999 or the lowest float.


class TopLogprobsResult(NamedTuple):
    """The candidates for the token after each of a prompt's last positions, and the server's count of its tokens."""

    rows: list[TopLogprobs]
    prompt_token_count: int | None


class UnsupportedResponseError(RegraftError):
    """The response lacks the log-probabilities that the protocol defines."""


type _RawRow = Iterable[tuple[int | str, float | None]]


class Protocol(ABC):
    """Fetches top log-probabilities from one model of one server. It is thread-safe."""

    name: ClassVar[str]
    scores_drafts: ClassVar[bool] = False  # Whether one call can return several positions.

    def __init__(self, connection: Connection, model_name: str, tokenizer: Tokenizer, top_k: int) -> None:
        self.connection = connection
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.top_k = top_k

    def should_use_one_call(self, prompt_length: int, position_count: int) -> bool:
        """Return whether one call for `position_count` positions is cheaper than one call for each."""
        return self.scores_drafts

    def fetch_top_logprobs(self, prompt: Prompt, position_count: int = 1) -> TopLogprobsResult:
        """Return the `top_k` candidates after each of the last `position_count` tokens of `prompt`, in one call."""
        try:
            raw_rows, prompt_token_count = self._request_rows(prompt, position_count)
            rows = [self._select_top_tokens(raw_row) for raw_row in raw_rows]
        except RegraftError:
            raise
        except AttributeError, LookupError, TypeError, ValueError:
            rows = []
        if len(rows) != position_count or not all(rows):
            raise UnsupportedResponseError(f"{self.connection.url} returned no top log-probabilities.")
        self.connection.usage.record_call(prompt_token_count or len(prompt), 1)
        return TopLogprobsResult(rows, prompt_token_count)

    @abstractmethod
    def _request_rows(self, prompt: Prompt, position_count: int) -> tuple[list[_RawRow], int | None]:
        """Return the token ids and log-probabilities for each position, and the prompt's token count."""

    @cached_property
    def _ascii_token_id(self) -> int:
        return int(self.tokenizer.encode("a", add_special_tokens=False)[-1])

    def _select_top_tokens(self, raw_row: _RawRow) -> TopLogprobs:
        """Servers add the actual next token to the top k. Keeping it would make the output depend on the draft."""
        entries = [(int(token_id), _clamp_logprob(logprob)) for token_id, logprob in raw_row]
        entries.sort(key=lambda entry: (-entry[1], entry[0]))
        return dict(entries[: self.top_k])


class CompletionsProtocol(Protocol):
    """OpenAI's completions API. It names tokens by their text, which is mapped back to ids."""

    name = "OpenAI completions"

    def _request_completion(self, prompt: Prompt, **options: object) -> tuple[Any, int | None]:
        # Some servers scale the log-probabilities by the temperature.
        body = {"model": self.model_name, "prompt": prompt, "max_tokens": 1, "temperature": 1.0, "logprobs": self.top_k}
        response = self.connection.fetch_json(f"{self.connection.url}/completions", body | options)
        return response["choices"][0], (response.get("usage") or {}).get("prompt_tokens")

    def _request_rows(self, prompt: Prompt, position_count: int) -> tuple[list[_RawRow], int | None]:
        # A server may omit the position at which it generates an end token, so that is requested again with a bias.
        choice, prompt_token_count = self._request_completion(prompt)
        if choice.get("finish_reason") == "stop" and not (choice["logprobs"] or {}).get("top_logprobs"):
            self.connection.usage.record_call(prompt_token_count or len(prompt), 0)
            choice, _ = self._request_completion(prompt, logit_bias={str(self._ascii_token_id): 100})
        top_logprobs = choice["logprobs"]["top_logprobs"][0]
        entries = [(self._token_ids_by_text.get(text), logprob) for text, logprob in top_logprobs.items()]
        return [[(token_id, logprob) for token_id, logprob in entries if token_id is not None]], prompt_token_count

    @cached_property
    def _token_ids_by_text(self) -> Mapping[str, int]:
        token_ids: dict[str, int] = {}
        # A regular token takes precedence over the byte-fallback token with the same text.
        for _, token_id in sorted(self.tokenizer.get_vocab().items(), key=lambda item: item[0].startswith("<0x")):
            token_bytes = get_token_bytes(self.tokenizer, token_id)
            try:
                text = token_bytes.decode()
            except UnicodeDecodeError:
                text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)
            token_ids.setdefault(text, token_id)
        return token_ids


class VllmProtocol(CompletionsProtocol):
    """vLLM's completions, with its options `return_tokens_as_token_ids` and `prompt_logprobs`."""

    name = "vLLM"
    scores_drafts = True

    def should_use_one_call(self, prompt_length: int, position_count: int) -> bool:
        # `prompt_logprobs` bypasses the prefix cache, and returns a row for every token of the prompt.
        return prompt_length <= max(512, 32 * position_count)

    def _request_rows(self, prompt: Prompt, position_count: int) -> tuple[list[_RawRow], int | None]:
        options = {"prompt_logprobs": self.top_k} if position_count > 1 else {}
        choice, prompt_token_count = self._request_completion(
            prompt, return_tokens_as_token_ids=True, ignore_eos=True, **options
        )
        rows: list[_RawRow] = []
        if position_count > 1:
            for entries in choice["prompt_logprobs"][1 - position_count :]:
                rows.append([(token_id, entry["logprob"]) for token_id, entry in entries.items()])
        top_logprobs = choice["logprobs"]["top_logprobs"][0]
        rows.append([(key.split("token_id:")[1], logprob) for key, logprob in top_logprobs.items()])
        return rows, prompt_token_count


class SglangProtocol(Protocol):
    """SGLang's native /generate, where `logprob_start_len` limits scoring to the end of the prompt."""

    name = "SGLang"
    scores_drafts = True

    def _request_rows(self, prompt: Prompt, position_count: int) -> tuple[list[_RawRow], int | None]:
        body = {
            "text" if isinstance(prompt, str) else "input_ids": prompt,
            "sampling_params": {"max_new_tokens": 1, "temperature": 1.0, "ignore_eos": True},
            "return_logprob": True,
            "top_logprobs_num": self.top_k,
            # The entry of the token at `logprob_start_len` is null, so it starts one token early.
            "logprob_start_len": len(prompt) - position_count if position_count > 1 else -1,
        }
        meta_info = self.connection.fetch_json(f"{self.connection.root_url}/generate", body)["meta_info"]
        input_rows = meta_info["input_top_logprobs"][1 - position_count :] if position_count > 1 else []
        rows = [*input_rows, meta_info["output_top_logprobs"][0]]
        return [[(token_id, logprob) for logprob, token_id, *_ in row] for row in rows], meta_info.get("prompt_tokens")


class LlamaCppProtocol(Protocol):
    """llama.cpp's native /completion, which reuses the KV cache of the slot with the longest matching prompt."""

    name = "llama.cpp"

    def _request_rows(self, prompt: Prompt, position_count: int) -> tuple[list[_RawRow], int | None]:
        body = {
            "model": self.model_name,
            "prompt": prompt,
            "n_predict": 1,
            "n_probs": self.top_k,
            "cache_prompt": True,
            "temperature": 0,
            "post_sampling_probs": False,
            # The server omits the probabilities if the sampled token is part of a character. They ignore this bias.
            "logit_bias": [[self._ascii_token_id, 1000]],
        }
        response = self.connection.fetch_json(f"{self.connection.root_url}/completion", body)
        entries = response["completion_probabilities"][0]["top_logprobs"]
        return [[(entry["id"], entry["logprob"]) for entry in entries]], response.get("tokens_evaluated")


class RegraftProtocol(Protocol):
    """The route /v1/top_logprobs of `regraft serve`."""

    name = "regraft"
    scores_drafts = True

    def _request_rows(self, prompt: Prompt, position_count: int) -> tuple[list[_RawRow], int | None]:
        body = {"model": self.model_name, "prompt": prompt, "positions": position_count, "top_k": self.top_k}
        response = self.connection.fetch_json(f"{self.connection.url}/top_logprobs", body)
        rows = response["data"]
        return [zip(row["token_ids"], row["logprobs"], strict=True) for row in rows], response["prompt_tokens"]


def list_protocol_classes(owner: object) -> list[type[Protocol]]:
    """Return the protocols to try, fastest first, for a model whose card has `owner` as its `owned_by`."""
    native_classes: dict[str, type[Protocol]] = {
        "sglang": SglangProtocol,
        "llamacpp": LlamaCppProtocol,
        "regraft": RegraftProtocol,
    }
    # Any other owner may be a gateway in front of vLLM.
    return [native_classes.get(str(owner), VllmProtocol), CompletionsProtocol]


def _clamp_logprob(logprob: float | None) -> float:
    return _MIN_LOGPROB if logprob is None else max(float(logprob), _MIN_LOGPROB)

"""A chat model behind an OpenAI-compatible URL as a teacher."""

import logging
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

import numpy as np
lazy import openai
lazy from openai.types.chat.chat_completion import Choice

from regraft.api_client import create_api_client, normalize_api_url
from regraft.data.normalization import normalize_text
from regraft.domain.teachers.base import Teacher, TeacherOutputs, format_instruction, truncate_characters
from regraft.domain.teachers.feature_cache import FeatureCache
from regraft.errors import RegraftError, get_first_line
from regraft.progress import track_progress
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import get_cache_directory, open_result_cache
from regraft.storage.resumable import fill_cache

log = logging.getLogger(__name__)

API_KEY_VARIABLE = "REGRAFT_TEACHER_API_KEY"
MAX_RETRIES = 4  # for each request, with exponential backoff that honors Retry-After
_MAX_CONCURRENT_REQUESTS = 8
_MAX_TEXT_CHARACTERS = 4000
_MAX_REJECTED_REQUESTS = 20  # before the first accepted one
_MIN_PROBABILITY = 0.01  # added to every class, so that an answer without log-probabilities has a finite score
# Servers reject options that they don't support with status 400, and the next entry is then tried.
_REQUEST_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0, "max_tokens": 256, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0, "max_tokens": 256},
    {"max_completion_tokens": 2048},  # reasoning models
)
_REASONING_BLOCK = re.compile(r"^.*</think>|<think>.*$", re.DOTALL)


class RemoteTeacher(Teacher):
    """Asks a chat completions endpoint for each text's class. Answers stay in the cache directory."""

    def __init__(self, url: str, model_name: str | None = None) -> None:
        """`url` is the API's base, such as http://127.0.0.1:8080/v1. `model_name` defaults to its only model."""
        self._url = normalize_api_url(url, "teacher", API_KEY_VARIABLE)
        self._client = create_api_client(self._url, API_KEY_VARIABLE, MAX_RETRIES)
        self._model_name = model_name or self._fetch_model_name()
        self.name = PurePosixPath(self._model_name).name if self._model_name.startswith("/") else self._model_name
        self._options_index = 0
        self._rejected_count = 0
        self._has_accepted_request = False

    def compute_outputs(
        self, texts: Sequence[str], class_descriptions: Sequence[str], cache: FeatureCache
    ) -> TeacherOutputs:
        """Return log-probabilities. They are equal for all classes if the answer names none."""
        prompts = [
            format_instruction(truncate_characters(text, _MAX_TEXT_CHARACTERS), class_descriptions) for text in texts
        ]
        keys = [hash_values(self._url, self._model_name, prompt) for prompt in prompts]
        with (
            open_result_cache(get_cache_directory() / "teacher-answers.sqlite") as answer_cache,
            track_progress(f"Querying {self._url}", len(texts)) as progress_bar,
            self._wrap_api_errors(),
        ):

            def request_answers(missing_items: Iterator[tuple[str, str]]) -> Iterator[tuple[str, list[float]]]:
                prompts_by_key = dict(missing_items)
                with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
                    choices = executor.map(
                        self._request_choice, prompts_by_key.values(), buffersize=_MAX_CONCURRENT_REQUESTS
                    )
                    for key, choice in zip(prompts_by_key, choices, strict=True):
                        progress_bar.advance()
                        if choice is not None:
                            yield key, parse_class_probabilities(choice, class_descriptions)

            keyed_prompts = zip(keys, prompts, strict=True)
            fill_cache(answer_cache, keyed_prompts, request_answers, lambda prompt: progress_bar.advance())
            probabilities = np.array([answer_cache.get(key) or [0.0] * len(class_descriptions) for key in keys])
        unanswered_count = int((probabilities.sum(1) == 0).sum())
        if unanswered_count:
            log.warning("The teacher %s named no class for %d of %d texts.", self.name, unanswered_count, len(texts))
        return TeacherOutputs(scores=np.log(probabilities + _MIN_PROBABILITY))

    def _fetch_model_name(self) -> str:
        with self._wrap_api_errors():
            try:
                names = [str(model.id) for model in self._client.models.list().data or []]
            except openai.NotFoundError:
                raise RegraftError(
                    f"{self._url}/models was not found. Check that the `teacher` URL ends in /v1, or set "
                    "`teacher_model`."
                ) from None
        if len(names) != 1:
            listed_names = f" ({', '.join(names[:5])})" if names else ""
            raise RegraftError(f"{self._url} serves {len(names)} models{listed_names}. Name one with `teacher_model`.")
        return names[0]

    def _request_choice(self, prompt: str) -> Choice | None:
        """Return the answer, or None if the server rejects this prompt, for example for its length."""
        for options_index in range(self._options_index, len(_REQUEST_OPTIONS)):
            try:
                completion = self._client.chat.completions.create(
                    model=self._model_name,
                    messages=[{"role": "user", "content": prompt}],
                    **_REQUEST_OPTIONS[options_index],
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                rejection = error
                continue
            self._options_index = options_index
            self._has_accepted_request = True
            return completion.choices[0]
        self._rejected_count += 1
        if self._rejected_count >= _MAX_REJECTED_REQUESTS and not self._has_accepted_request:
            raise rejection
        return None

    @contextmanager
    def _wrap_api_errors(self) -> Iterator[None]:
        try:
            yield
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise RegraftError(
                f"The teacher at {self._url} refused access (status {error.status_code}). Set ${API_KEY_VARIABLE}."
            ) from error
        except openai.OpenAIError as error:
            raise RegraftError(
                f"The teacher at {self._url} failed: {get_first_line(error)[:200].rstrip('.')}. Its answers so far "
                "are cached, so the same command resumes."
            ) from error
        except RegraftError:
            raise
        except (AttributeError, IndexError, TypeError, ValueError) as error:  # the client doesn't validate responses
            raise RegraftError(f"The teacher at {self._url} did not answer in the OpenAI API's format.") from error


def parse_class_probabilities(choice: Choice, class_descriptions: Sequence[str]) -> list[float]:
    """Return a probability for each class, or zeros if the answer names none.

    The class that the answer names first has probability 1, unless the alternatives for the first token show more.
    """
    answer = normalize_text(_REASONING_BLOCK.sub("", choice.message.content or ""))
    descriptions = [normalize_text(description) for description in class_descriptions]
    matches = []
    for class_index, description in enumerate(descriptions):
        match = re.search(rf"(?<![a-z0-9]){re.escape(description)}(?![a-z0-9])", answer)
        if match:
            matches.append((match.start(), -len(description), class_index))
    probabilities = np.zeros(len(descriptions))
    if not matches:
        return probabilities.tolist()
    _, _, answer_index = min(matches)
    if choice.logprobs and choice.logprobs.content:
        for alternative in choice.logprobs.content[0].top_logprobs or []:
            prefix = normalize_text(alternative.token)
            class_indices = [index for index, description in enumerate(descriptions) if description.startswith(prefix)]
            if prefix and len(class_indices) == 1:
                probabilities[class_indices[0]] += np.exp(min(alternative.logprob, 0.0))
    if probabilities.sum() > 0.5 and probabilities.argmax() == answer_index:
        return (probabilities / probabilities.sum()).tolist()
    return [float(index == answer_index) for index in range(len(descriptions))]

"""Runs several systems on the same examples under one protocol. Results are cached by content."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from regraft.distributed.collectives import all_gather_objects
from regraft.engine.config import EngineConfig
from regraft.engine.outputs import Completion
from regraft.engine.request import Request, ScoringRequest
from regraft.engine.sampling_params import Alpha, SamplingParams
from regraft.errors import RegraftError, add_error_location
from regraft.progress import track_progress
from regraft.proxy.dataset import Example, merge_equal_prompts
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.evaluation.answers import AnswerProtocol
from regraft.proxy.evaluation.config import EvalTaskConfig
from regraft.proxy.evaluation.metrics import CompletionMetric, LossMetric, NumberMetric, Prediction, create_metric
from regraft.proxy.model import ProxyModel, get_runtime
from regraft.proxy.prompt_encoder import EncodedPrompt
from regraft.proxy.recipe import Recipe, Shot, insert_shots
from regraft.proxy.runtime import ProxyRuntime, get_cache_key, resolve_precision
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import ResultCache, get_cache_directory, open_result_cache
from regraft.storage.resumable import fill_cache
from regraft.tokenization.chat_template import PROTOCOL_TEMPLATES, PlainFormat, PromptFormat, encode_continuation

_DEFAULT_MAX_NEW_TOKENS = {"worked": 320, "final": 10}
_MAX_DERIVED_NEW_TOKENS = 1024
_NEXT_QUESTION_STOPS = ("\nQuestion:", "\nProblem:", "\nQ:")


class EncodedTarget(NamedTuple):
    """A prompt, and the tokens of its reply with the end token."""

    prompt: EncodedPrompt
    token_ids: list[int]


@dataclass(frozen=True)
class EvalSystem:
    """One configuration of models to evaluate.

    Attributes:
        ensemble: The models, with their prompt formats and recipe.
        shots: Few-shot examples that every model receives.
        alpha: If given, the published formula is used instead of the recipe.
        plausibility: If given, it replaces the ensemble's.
        example_recipes: If given, one recipe for each example, instead of the ensemble's.
    """

    ensemble: Ensemble
    shots: Sequence[Shot] = ()
    alpha: Alpha | None = None
    plausibility: float | None = None
    example_recipes: Sequence[Recipe] | None = None


class LazyRuntime:
    """Loads the weights on first use, so that a run whose results are all cached loads none."""

    def __init__(self, model: ProxyModel | Ensemble, config: EngineConfig | None) -> None:
        self._model = model
        self.config = get_runtime(model).config if isinstance(model, ProxyModel) else config or EngineConfig()
        self.precision = resolve_precision(self.config)

    @cached_property
    def runtime(self) -> ProxyRuntime:
        """The loaded models."""
        return get_runtime(self._model, self.config)


class _WorkItem(NamedTuple):
    """A cacheable request. `start` returns it, and a function that returns its JSON result once it has finished."""

    key: str
    location: str
    start: Callable[[ProxyRuntime], tuple[Request, Callable[[], object]]]


class EvalTask:
    """Examples with a metric. For a metric other than an accuracy, rows with the same prompt are one example."""

    def __init__(self, examples: list[Example], ensemble: Ensemble, config: EvalTaskConfig) -> None:
        self.protocol: AnswerProtocol = config.protocol or ensemble.protocol
        self.metric = create_metric(config.metric, examples, self.protocol)
        self.examples = examples if self.metric.is_accuracy else merge_equal_prompts(examples)
        self.max_new_tokens = config.max_new_tokens or self._choose_max_new_tokens(ensemble)

    def check_system(self, system: EvalSystem) -> None:
        """Raise if a prompt can't be encoded for `system`."""
        for index in range(len(self.examples)):
            ensemble, example = self._resolve_example(system, index)
            _encode_prompt(example, ensemble)

    def run_evaluation[K](
        self, models: LazyRuntime, systems: Mapping[K, EvalSystem], progress_label: str
    ) -> dict[K, list[Prediction]]:
        """Return each system's predictions. `models` must include the checkpoints of all systems."""
        # The systems take each example together, so that they share the cached prefix of its prompt.
        items_by_example = [
            {name: self._create_work_items(system, index, models.precision) for name, system in systems.items()}
            for index in range(len(self.examples))
        ]
        items = [item for by_system in items_by_example for item in chain.from_iterable(by_system.values())]
        predictions: dict[K, list[Prediction]] = {name: [] for name in systems}
        with open_result_cache(get_cache_directory() / "predictions.sqlite") as cache:
            _compute_missing_results(cache, models, items, progress_label)
            for example, by_system in zip(self.examples, items_by_example, strict=True):
                for name, example_items in by_system.items():
                    results = [cache.get(item.key) for item in example_items]
                    predictions[name].append(self._create_prediction(results, example))
        return predictions

    def _choose_max_new_tokens(self, ensemble: Ensemble) -> int:
        """Allow twice the longest reference for text. An accuracy never gets less than its protocol's default."""
        default = _DEFAULT_MAX_NEW_TOKENS[self.protocol]
        if not isinstance(self.metric, CompletionMetric) or isinstance(self.metric, NumberMetric):
            return default
        texts = [text for example in self.examples for text in self.metric.get_references(example)]
        max_reference_tokens = max(len(ensemble.base.tokenizer.encode(text, verbose=False)) for text in texts)
        derived = min(2 * max_reference_tokens, _MAX_DERIVED_NEW_TOKENS)
        if self.metric.is_accuracy:
            return max(default, derived)
        prompt = _encode_prompt(self.examples[0], ensemble)
        has_reasoning = prompt.open_think_tags or any(example.has_reasoning for example in self.examples)
        return _MAX_DERIVED_NEW_TOKENS if has_reasoning else max(_DEFAULT_MAX_NEW_TOKENS["final"], derived)

    def _resolve_example(self, system: EvalSystem, index: int) -> tuple[Ensemble, Example]:
        ensemble = system.ensemble
        if system.example_recipes:
            ensemble = ensemble.with_recipe(system.example_recipes[index])
        example = self.examples[index]
        return ensemble, replace(example, messages=insert_shots(example.messages, system.shots))

    def _create_work_items(self, system: EvalSystem, index: int, precision: str) -> list[_WorkItem]:
        """Return one generation request, or for the loss one scoring request for each reference."""
        ensemble, example = self._resolve_example(system, index)
        if isinstance(self.metric, CompletionMetric):
            params = SamplingParams(
                max_new_tokens=self.max_new_tokens,
                stop=_NEXT_QUESTION_STOPS,
                alpha=system.alpha,
                plausibility=system.plausibility,
            )
            prompt = _encode_prompt(example, ensemble)
            start = partial(_start_generation, ensemble, prompt, params)
            return [_WorkItem(get_cache_key(ensemble, precision, prompt, params), example.location, start)]
        items = []
        for reference in example.iter_references():
            target = encode_target(reference, self.protocol, ensemble)
            resolved_prompt, weights = ensemble.resolve_steering(target.prompt, system.alpha)
            separator_id = None
            if system.shots or resolved_prompt.shots:
                separator_id = find_separator_token_id(ensemble, target.prompt, is_steered=any(weights[1:]))
            prompt_key = get_cache_key(ensemble, precision, target.prompt, SamplingParams(alpha=system.alpha))
            key = hash_values("loss", prompt_key, target.token_ids, separator_id)
            start_scoring = partial(_start_scoring, ensemble, target, system.alpha, separator_id)
            items.append(_WorkItem(key, example.location, start_scoring))
        return items

    def _create_prediction(self, results: list[dict], example: Example) -> Prediction:
        if isinstance(self.metric, LossMetric):
            loss_sum = sum(result["loss"] for result in results)
            return self.metric.create_prediction(loss_sum, sum(result["tokens"] for result in results))
        with add_error_location(example.location):
            return self.metric.score_completion(Completion.from_dict(results[0]), example)


def apply_templates(ensemble: Ensemble, protocol: AnswerProtocol, fallback: PromptFormat | None = None) -> Ensemble:
    """Give `fallback`, by default the protocol's format, to each model that has no given or learned template.

    Under the worked protocol a model keeps its chat template.
    """
    fallback = fallback or PlainFormat(PROTOCOL_TEMPLATES[protocol])
    formats = []
    for prompt_format, template in zip(
        ensemble.encoder.formats, ensemble.encoder.get_explicit_templates(), strict=True
    ):
        keeps_format = template or (prompt_format.is_chat_template and protocol == "worked")
        formats.append(prompt_format if keeps_format else fallback)
    return ensemble.with_formats(formats)


def encode_target(example: Example, protocol: AnswerProtocol, ensemble: Ensemble) -> EncodedTarget:
    """Encode an example for teacher forcing. The few-shot prompt is dropped if the reply doesn't fit after it."""
    conversation = [*example.messages, example.get_target_reply(protocol)]
    with add_error_location(example.location):
        prompt, token_ids = ensemble.encoder.encode_assistant_turn(
            conversation, chat_template_kwargs=example.chat_template_kwargs, tools=example.tools
        )
    if len(prompt.few_shot_token_ids or ()) + len(token_ids) > (ensemble.base.context_length or math.inf):
        prompt = replace(prompt, few_shot_token_ids=None, shots=())
    return EncodedTarget(prompt, token_ids)


def find_separator_token_id(ensemble: Ensemble, prompt: EncodedPrompt, *, is_steered: bool) -> int | None:
    """Return the token with which a few-shot base starts the next example, if a stop string then ends the answer.

    Such a base never emits an end token. A loss that counted only the end token would charge it several nats for each
    correctly ended answer.
    """
    stop_strings = [stop for stop in prompt.base_stop_strings if not is_steered or stop in prompt.stop_strings]
    if not stop_strings:
        return None
    token_id = encode_continuation("x", f"\n\n{stop_strings[0].strip()}", ensemble.base.tokenizer)[0]
    return token_id if token_id in ensemble.vocabulary.shared_token_ids else None


def _encode_prompt(example: Example, ensemble: Ensemble) -> EncodedPrompt:
    with add_error_location(example.location):
        return ensemble.encoder.encode_chat(
            example.messages, chat_template_kwargs=example.chat_template_kwargs, tools=example.tools
        )


def _start_generation(
    ensemble: Ensemble, prompt: EncodedPrompt, params: SamplingParams, runtime: ProxyRuntime
) -> tuple[Request, Callable[[], object]]:
    request = runtime.with_ensemble(ensemble).create_generation_request(prompt, params)
    return request, lambda: request.get_completion().to_dict()


def _start_scoring(
    ensemble: Ensemble, target: EncodedTarget, alpha: Alpha | None, separator_id: int | None, runtime: ProxyRuntime
) -> tuple[Request, Callable[[], object]]:
    last_logprobs: dict[str, Tensor] = {}

    def observe_logits(_: list[Tensor], logits: Tensor, targets: Tensor) -> None:
        end_ids = list({int(targets[-1]), separator_id} - {None})
        last_logprobs["end"] = logits[-1].log_softmax(0)[end_ids].logsumexp(0)  # the last chunk's value remains

    def get_result() -> object:
        logprobs = request.get_score().token_logprobs
        return {"loss": -sum(logprobs[:-1]) - float(last_logprobs["end"]), "tokens": len(logprobs)}

    request = runtime.with_ensemble(ensemble).create_scoring_request(target.prompt, target.token_ids, alpha)
    request = ScoringRequest(request.inputs, ensemble.vocabulary, target.token_ids, observe_logits)
    return request, get_result


def _compute_missing_results(cache: ResultCache, models: LazyRuntime, items: list[_WorkItem], label: str) -> None:
    """Fill `cache`. A failed request doesn't stop the others, and the first failure is raised at the end."""
    failures: list[str] = []
    started: dict[Request, tuple[_WorkItem, Callable[[], object]]] = {}
    is_replicated = models.config.tensor_parallel  # every rank then runs every request
    unique_items = {item.key: item for item in items}

    def iter_requests(runtime: ProxyRuntime, pending: Iterator[tuple[str, _WorkItem]]) -> Iterator[Request]:
        for _, item in pending:
            try:
                request, get_result = item.start(runtime)
            except RegraftError as error:
                failures.append(f"{item.location}: {error}")
                continue
            started[request] = (item, get_result)
            yield request

    def iter_results(pending: Iterator[tuple[str, _WorkItem]]) -> Iterator[tuple[str, object]]:
        first_item = next(pending, None)
        if first_item is None:
            return
        requests = iter_requests(models.runtime, chain([first_item], pending))
        with closing(models.runtime.engine.iter_finished(requests)) as finished_requests:
            for request in finished_requests:
                item, get_result = started.pop(request)
                progress.advance()
                if request.error:
                    failures.append(f"{item.location}: {request.error}")
                else:
                    yield item.key, get_result()

    with track_progress(label, len(unique_items)) as progress:
        fill_cache(cache, unique_items.items(), iter_results, lambda _: progress.advance(), is_replicated=is_replicated)
    if not is_replicated:
        failures = all_gather_objects(failures)
    if failures:
        raise RegraftError(f"{failures[0]} ({len(failures):,} requests failed. The results of the others are cached.)")

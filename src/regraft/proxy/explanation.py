"""Reports how steering changed the probability of each token of one completion."""

from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from regraft.engine.sampling_params import SamplingOptions, SamplingParams
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.model import ProxyModel, get_runtime
from regraft.proxy.prompt_encoder import Template, TemplateKwargs
from regraft.tokenization.conversation import Conversation, Tools, as_conversation
from regraft.tokenization.detokenizer import IncrementalDetokenizer
from regraft.tokenization.token_bytes import get_token_bytes

_TOP_TOKEN_COUNT = 3
_MAX_TOKEN_SHIFTS = 8
_MIN_TOKEN_SHIFT = 0.005


@dataclass(frozen=True)
class TokenProbability:
    """A candidate token at one position."""

    token: str
    probability: float

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form."""
        return {"token": self.token, "probability": self.probability}


@dataclass(frozen=True)
class Position:
    """One generated token. The dicts are keyed by "proxy" and by the labels of the models.

    Attributes:
        text: The text that the token added. It is empty while a character is incomplete.
        is_end: Whether it is an end token.
        shift: Its steered probability minus its probability under the base.
        differs_from_base: Whether the base's most likely token was another one.
        probability: Its probability under each model.
        top_tokens: Each model's most likely tokens.
    """

    text: str
    is_end: bool
    shift: float
    differs_from_base: bool
    probability: dict[str, float]
    top_tokens: dict[str, list[TokenProbability]]

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form."""
        return {
            "text": self.text,
            "is_end": self.is_end,
            "shift": self.shift,
            "overruled": self.differs_from_base,
            "probability": self.probability,
            "favourites": {label: [entry.to_dict() for entry in top] for label, top in self.top_tokens.items()},
        }


@dataclass(frozen=True)
class TokenShift:
    """A token's steered probability minus its base probability, summed over all positions."""

    token: str
    shift: float

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form."""
        return {"token": self.token, "shift": self.shift}


@dataclass(frozen=True)
class Explanation:
    """The result of `explain`.

    Attributes:
        prompt: The text, or the last message before the reply.
        text: The completion.
        models: The name of each model, by label.
        alpha: The alpha of each expert. A calibrated recipe takes precedence over it.
        weights: The weight that each model's logits had, by label.
        positions: One entry for each generated token, including the end token.
        promoted: The tokens with the largest positive shifts.
        suppressed: The tokens with the largest negative shifts.
    """

    prompt: str
    text: str
    models: dict[str, str]
    alpha: list[float]
    weights: dict[str, float]
    positions: list[Position]
    promoted: list[TokenShift]
    suppressed: list[TokenShift]

    def to_dict(self) -> dict[str, object]:
        """Return the JSON form, which `--json` prints."""
        return {
            "prompt": self.prompt,
            "text": self.text,
            "models": self.models,
            "alpha": self.alpha,
            "weights": self.weights,
            "positions": [position.to_dict() for position in self.positions],
            "promoted": [entry.to_dict() for entry in self.promoted],
            "suppressed": [entry.to_dict() for entry in self.suppressed],
        }


class _PositionRecorder:
    """Turns the logits along a scored completion into `Position`s, and sums each token's shift."""

    def __init__(self, ensemble: Ensemble, prompt_token_ids: list[int]) -> None:
        self.positions: list[Position] = []
        self._ensemble = ensemble
        self._detokenizer = IncrementalDetokenizer(ensemble.base.tokenizer, prompt_token_ids, [], is_reply=False)
        self._total_shifts = torch.zeros(ensemble.vocabulary.vocab_size)

    def record_logits(self, model_logits: list[Tensor], steered_logits: Tensor, token_ids: Tensor) -> None:
        """Add one position for each row. The logits are [rows, vocab]."""
        probabilities = {"proxy": steered_logits.softmax(-1).cpu()}
        for label, logits in zip(self._ensemble.labels, model_logits, strict=True):
            probabilities[label] = self._ensemble.vocabulary.mask_logits(logits.clone()).softmax(-1).cpu()
        self._total_shifts += (probabilities["proxy"] - probabilities["base"]).sum(0)
        for row_index, token_id in enumerate(token_ids.tolist()):
            distributions = {label: matrix[row_index] for label, matrix in probabilities.items()}
            self.positions.append(self._create_position(token_id, distributions))

    def get_largest_shifts(self, sign: int) -> list[TokenShift]:
        """Return the tokens with the largest total shifts in the direction of `sign`."""
        top = (sign * self._total_shifts).topk(_MAX_TOKEN_SHIFTS)
        return [
            TokenShift(self._format_token(token_id), sign * magnitude)
            for token_id, magnitude in zip(top.indices.tolist(), top.values.tolist(), strict=True)
            if magnitude >= _MIN_TOKEN_SHIFT
        ]

    def _create_position(self, token_id: int, distributions: dict[str, Tensor]) -> Position:
        previous_length = len(self._detokenizer.text)
        self._detokenizer.add_token(token_id)
        probability = {label: float(distribution[token_id]) for label, distribution in distributions.items()}
        return Position(
            text=self._detokenizer.text[previous_length:],
            is_end=token_id in self._ensemble.vocabulary.eos_token_ids,
            shift=probability["proxy"] - probability["base"],
            differs_from_base=int(distributions["base"].argmax()) != token_id,
            probability=probability,
            top_tokens={label: self._get_top_tokens(distribution) for label, distribution in distributions.items()},
        )

    def _get_top_tokens(self, distribution: Tensor) -> list[TokenProbability]:
        top = distribution.topk(_TOP_TOKEN_COUNT)
        return [
            TokenProbability(self._format_token(token_id), probability)
            for token_id, probability in zip(top.indices.tolist(), top.values.tolist(), strict=True)
            if probability > 0
        ]

    def _format_token(self, token_id: int) -> str:
        return get_token_bytes(self._ensemble.base.tokenizer, token_id).decode(errors="backslashreplace")


def explain(
    model: ProxyModel,
    prompt: str | Conversation,
    *,
    template: Template = None,
    chat_template_kwargs: TemplateKwargs | None = None,
    tools: Tools | None = None,
    **options: Unpack[SamplingOptions],
) -> Explanation:
    """Generate as `model.stream` would, and score the result under every model.

    The steered probabilities include the plausibility mask that generation used, but no penalties or temperature.
    """
    runtime = get_runtime(model)
    ensemble = runtime.ensemble
    params = SamplingParams(**options)
    encoded = ensemble.encoder.encode(prompt, template, chat_template_kwargs=chat_template_kwargs, tools=tools)
    [request] = runtime.engine.run_requests([runtime.create_generation_request(encoded, params)])
    token_ids = request.output_token_ids + ([] if request.eos_token_id is None else [request.eos_token_id])
    recorder = _PositionRecorder(ensemble, encoded.token_ids[0])
    scoring_request = runtime.create_scoring_request(
        encoded, token_ids, params.alpha, recorder.record_logits, generation_params=params
    )
    runtime.engine.run_requests([scoring_request])
    _, weights = ensemble.resolve_steering(encoded, params.alpha)
    if not isinstance(prompt, str):
        prompt = next(message["content"] for message in as_conversation(prompt)[::-1] if message["role"] != "assistant")
    return Explanation(
        prompt=prompt,
        text=request.get_completion().text,
        models={
            label: checkpoint.name for label, checkpoint in zip(ensemble.labels, ensemble.checkpoints, strict=True)
        },
        alpha=ensemble.resolve_alpha(params.alpha),
        weights=dict(zip(ensemble.labels, weights, strict=True)),
        positions=recorder.positions,
        promoted=recorder.get_largest_shifts(1),
        suppressed=recorder.get_largest_shifts(-1),
    )

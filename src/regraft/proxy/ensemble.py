"""The models that take part in steering. They are resolved and checked before any weights load."""

import logging
import math
import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import torch

from regraft.engine.sampling_params import Alpha
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.fingerprint import iter_stored_tensors
from regraft.models.names import NameOrPath, resolve_reference
from regraft.proxy.evaluation.answers import AnswerProtocol
from regraft.proxy.metadata import ExpertMetadata
from regraft.proxy.prompt_encoder import EncodedPrompt, PromptEncoder, PromptTarget, Template, TemplateKwargs
from regraft.proxy.recipe import Recipe, load_recipe
from regraft.runners.remote.checkpoint import RemoteCheckpoint, RemoteOptions, open_base
from regraft.tokenization.alignment import VocabularyAlignment, check_same_vocabulary
from regraft.tokenization.chat_template import PromptFormat

logger = logging.getLogger(__name__)

Names = NameOrPath | Sequence[NameOrPath] | None


@dataclass(frozen=True)
class ExpertPair:
    """An expert, and the model that it was tuned from."""

    expert: Checkpoint
    anti_expert: Checkpoint
    must_differ: bool = False  # false in training, where the expert starts as a copy of the anti-expert

    @cached_property
    def metadata(self) -> ExpertMetadata:
        """The expert's regraft.json, or the defaults."""
        return ExpertMetadata.load(self.expert.directory)

    @cached_property
    def has_equal_weights(self) -> bool:
        """Whether both models have the same weights. Reading them stops at the first difference."""
        self.expert.download_weights()
        self.anti_expert.download_weights()
        if self.expert.adapter_parent or self.anti_expert.adapter_parent:
            return _remove_zero_lora(self.expert).weights_fingerprint == self.anti_expert.weights_fingerprint
        expert_tensors = iter_stored_tensors(self.expert.get_weight_files())
        anti_expert_tensors = iter_stored_tensors(self.anti_expert.get_weight_files())
        for expert_entry, anti_expert_entry in zip_longest(expert_tensors, anti_expert_tensors):
            if not expert_entry or not anti_expert_entry:
                return False
            if expert_entry[0] != anti_expert_entry[0]:  # the checkpoints are sharded differently
                return self.expert.weights_fingerprint == self.anti_expert.weights_fingerprint
            if not torch.equal(expert_entry[1].float(), anti_expert_entry[1].float()):
                return False
        return True


class Ensemble:
    """A base and its expert pairs.

    `checkpoints`, `roles` and `labels` list the base, and then each expert followed by its anti-expert. A model index
    is an index into these lists.
    """

    def __init__(
        self,
        base: Checkpoint,
        pairs: Sequence[ExpertPair] = (),
        alpha: Alpha | None = None,
        template: Template = None,
        chat_template_kwargs: TemplateKwargs | None = None,
    ) -> None:
        self.base = base
        self.pairs = list(pairs)
        self.experts = [pair.expert for pair in pairs]
        metadata = [pair.metadata for pair in pairs]
        prompt_metadata = metadata or [ExpertMetadata.load(base.directory)]  # the base alone may itself be an expert
        targets = self._create_prompt_targets(next(filter(None, (entry.template for entry in prompt_metadata)), None))
        self.checkpoints = [target.checkpoint for target in targets]
        self.roles = [target.role for target in targets]
        self.labels = ["base"]
        for number in range(1, len(pairs) + 1):
            suffix = f"_{number}" if number > 1 else ""
            self.labels += [f"expert{suffix}", f"anti_expert{suffix}"]

        self._has_explicit_alpha = alpha is not None
        self.alpha = [1.0 if entry.alpha is None else entry.alpha for entry in metadata]
        self.alpha = self.resolve_alpha(alpha)
        self.recipe: Recipe | None = None
        if alpha is None and len(pairs) == 1:
            self.recipe = load_recipe(metadata[0].recipes, base, pairs[0].expert)
        self.plausibility = max((entry.plausibility or 0.0 for entry in metadata), default=0.0)
        if self.recipe:
            self.plausibility = self.recipe.plausibility or 0.0
        self.protocol: AnswerProtocol = next((entry.learned for entry in metadata if entry.learned), "worked")

        self.vocabulary = VocabularyAlignment(self.checkpoints)
        if self.vocabulary.byte_aligned_indices:
            for pair in pairs:
                self._check_byte_aligned_pair(pair)
        self.encoder = PromptEncoder(targets, self.vocabulary, template, chat_template_kwargs)
        learned_kwargs = next(filter(None, (entry.chat_template_kwargs for entry in prompt_metadata)), {})
        self.encoder.chat_template_kwargs = {**learned_kwargs, **self.encoder.chat_template_kwargs}
        self.encoder.shots = self.recipe.shots if self.recipe else ()

    @classmethod
    def from_names(
        cls,
        base: NameOrPath,
        expert: Names = None,
        anti_expert: Names = None,
        alpha: Alpha | None = None,
        template: Template = None,
        chat_template_kwargs: TemplateKwargs | None = None,
        remote_options: RemoteOptions | None = None,
    ) -> Ensemble:
        """Resolve model names, or a URL for `base`. Without `anti_expert`, each expert's recorded parent is used."""
        expert_names = _as_list(expert)
        anti_expert_names = _as_list(anti_expert)
        if anti_expert_names and not expert_names:
            raise RegraftError("An anti-expert needs an expert. Give both, or neither for the base alone.")
        if len(anti_expert_names) not in (0, 1, len(expert_names)):
            raise RegraftError(
                f"{len(expert_names)} experts have {len(anti_expert_names)} anti-experts. "
                "Give one for all, or one each."
            )
        unique_checkpoints: dict[tuple[object, ...], Checkpoint] = {}

        def deduplicate(checkpoint: Checkpoint) -> Checkpoint:
            adapter_parent = checkpoint.adapter_parent and checkpoint.adapter_parent.resolved_name
            return unique_checkpoints.setdefault((checkpoint.directory.resolve(), adapter_parent), checkpoint)

        pairs = []
        for index, name in enumerate(expert_names):
            parent = Checkpoint(anti_expert_names[index % len(anti_expert_names)]) if anti_expert_names else None
            expert_checkpoint = deduplicate(Checkpoint(name, adapter_parent=parent))
            parent = deduplicate(parent or _find_parent(expert_checkpoint))
            pairs.append(ExpertPair(expert_checkpoint, parent, must_differ=True))
        base_checkpoint = open_base(base, remote_options, pairs[0].anti_expert if pairs else None)
        if not isinstance(base_checkpoint, RemoteCheckpoint):  # its directory is only that of its tokenizer
            base_checkpoint = deduplicate(base_checkpoint)
        ensemble = cls(base_checkpoint, pairs, alpha, template, chat_template_kwargs)
        if ensemble.recipe is None:
            for pair in pairs:
                _log_base_mismatch(pair, base_checkpoint)
        return ensemble

    def check_pairs(self, prompt: EncodedPrompt | None = None) -> None:
        """Raise if an expert has its anti-expert's weights and tokens for `prompt`, or by default its prompt format."""
        for pair_index, pair in enumerate(self.pairs):
            model_indices = slice(2 * pair_index + 1, 2 * pair_index + 3)
            expert_input, anti_expert_input = (prompt.token_ids if prompt else self.encoder.formats)[model_indices]
            if pair.must_differ and expert_input == anti_expert_input and pair.has_equal_weights:
                raise RegraftError(
                    f"The expert {pair.expert.name} has the same weights and prompt as its anti-expert "
                    f"{pair.anti_expert.name}, so their logits cancel. Set `anti_expert` to the untuned parent."
                )

    def resolve_alpha(self, alpha: Alpha | None) -> list[float]:
        """Return one alpha for each pair. None selects the ensemble's default."""
        if alpha is None:
            return self.alpha
        values = list(alpha) if isinstance(alpha, list | tuple) else [alpha]
        if not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
            raise RegraftError(f"`alpha` can't be {alpha!r}: it must be a finite number.")
        if len(values) not in (1, len(self.pairs)):
            raise RegraftError(f"{len(self.pairs)} experts have {len(values)} alphas. Give one for all, or one each.")
        return [float(values[index % len(values)]) for index in range(len(self.pairs))]

    def get_weights(self, alpha: Alpha | None = None) -> list[float]:
        """Return the weight of each model's logits for `alpha`, without regard to the recipe."""
        weights = [1.0]
        for value in self.resolve_alpha(alpha):
            weights += [value, -value]
        return weights

    def resolve_steering(self, prompt: EncodedPrompt, alpha: Alpha | None = None) -> tuple[EncodedPrompt, list[float]]:
        """Return the prompt as the models receive it, and their weights. An explicit `alpha` bypasses the recipe."""
        resolved_prompt = replace(prompt, few_shot_token_ids=None, shots=())
        if alpha is not None or self.recipe is None:
            return resolved_prompt, self.get_weights(alpha)
        if prompt.few_shot_token_ids is None or self.recipe.few_shot_weights is None:
            return resolved_prompt, list(self.recipe.weights)
        token_ids = [prompt.few_shot_token_ids, *prompt.token_ids[1:]]
        return replace(prompt, token_ids=token_ids, few_shot_token_ids=None), list(self.recipe.few_shot_weights)

    def with_formats(self, formats: Sequence[PromptFormat]) -> Ensemble:
        """Return a copy that renders conversations in `formats`, one for each model."""
        ensemble = copy(self)
        ensemble.encoder = self.encoder.with_formats(formats)
        return ensemble

    def with_recipe(self, recipe: Recipe | None) -> Ensemble:
        """Return a copy that steers with `recipe`, or with `alpha` if it is None."""
        ensemble = copy(self)
        ensemble.recipe = recipe
        ensemble.encoder = copy(self.encoder)
        ensemble.encoder.shots = recipe.shots if recipe else ()
        return ensemble

    def select_pair(self, pair_index: int) -> Ensemble:
        """Return the base with one of the pairs."""
        alpha = self.alpha[pair_index] if self._has_explicit_alpha else None
        encoder = self.encoder
        return Ensemble(self.base, [self.pairs[pair_index]], alpha, encoder.template, encoder.chat_template_kwargs)

    def select_model(self, model_index: int) -> Ensemble:
        """Return one model, unsteered, with the prompt format that it has here."""
        ensemble = Ensemble(self.checkpoints[model_index], chat_template_kwargs=self.encoder.chat_template_kwargs)
        return ensemble.with_formats([self.encoder.formats[model_index]])

    def _check_byte_aligned_pair(self, pair: ExpertPair) -> None:
        check_same_vocabulary(pair.expert, pair.anti_expert)
        is_training = pair.expert is pair.anti_expert and not pair.must_differ
        if is_training:
            raise RegraftError(
                f"{pair.expert.name} has another tokenizer than {self.base.name}, so it can't be trained with `base`. "
                "Train it without `base`, and then calibrate it for that base."
            )

    def _create_prompt_targets(self, base_template: str | None) -> list[PromptTarget]:
        """Both models of a pair use the template that its expert learned."""
        targets = [PromptTarget(self.base, "base", base_template, self.experts[0] if self.experts else self.base)]
        for pair in self.pairs:
            targets.append(PromptTarget(pair.expert, "expert", pair.metadata.template, pair.expert))
            targets.append(PromptTarget(pair.anti_expert, "anti_expert", pair.metadata.template, pair.expert))
        return targets


def _as_list(names: Names) -> list[NameOrPath]:
    return [names] if isinstance(names, str | os.PathLike) else list(names or [])


def _find_parent(expert: Checkpoint) -> Checkpoint:
    metadata = ExpertMetadata.load(expert.directory)
    hint = "Give the model that it was tuned from as `anti_expert`."
    reference = metadata.parent or expert.declared_parent
    if not reference:
        raise RegraftError(f"{expert.name} doesn't record its parent. {hint}")
    try:
        parent = expert.adapter_parent or Checkpoint.from_reference(
            reference, expert.directory, metadata.parent_fingerprint
        )
    except RegraftError as error:
        raise RegraftError(f"{expert.name} records the parent {reference}, which can't be found. {hint}") from error
    if metadata.parent_fingerprint and metadata.parent_fingerprint != parent.weights_fingerprint:
        raise RegraftError(f"The weights of {parent.name} have changed since {expert.name} was tuned from it. {hint}")
    logger.info("The anti-expert is %s, the parent that %s records.", parent.name, expert.name)
    return parent


def _log_base_mismatch(pair: ExpertPair, base: Checkpoint) -> None:
    if pair.metadata.tuned_for is None:
        return
    tuned_for = resolve_reference(pair.metadata.tuned_for, pair.expert.directory)
    if tuned_for != base.resolved_name:
        logger.info("%s was fitted to the base %s. Calibrate it for %s.", pair.expert.name, tuned_for, base.name)


def _remove_zero_lora(checkpoint: Checkpoint) -> Checkpoint:
    """Return the parent of an untrained LoRA adapter, whose B matrices are all 0, and otherwise `checkpoint`."""
    if checkpoint.adapter_parent is None:
        return checkpoint
    for name, tensor in iter_stored_tensors(checkpoint.get_weight_files()):
        if ".lora_A." not in name and (".lora_B." not in name or tensor.any()):
            return checkpoint
    return checkpoint.adapter_parent

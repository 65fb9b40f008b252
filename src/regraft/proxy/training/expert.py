"""Fine-tunes a small model into an expert."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from peft import LoraConfig, get_peft_model

from regraft.data.source import DataInput
from regraft.devices.capabilities import require_memory
from regraft.distributed.collectives import wait_for_all_ranks
from regraft.engine.config import EngineConfig
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint, Model
from regraft.models.names import NameOrPath, create_reference, split_revision
from regraft.proxy.dataset import (
    Example,
    LocalExamples,
    order_shot_candidates,
    read_examples,
    save_local_examples,
    select_shots,
)
from regraft.proxy.ensemble import Ensemble, ExpertPair
from regraft.proxy.evaluation.answers import AnswerProtocol
from regraft.proxy.evaluation.calibration import Calibration, calibrate_on_examples
from regraft.proxy.evaluation.config import CalibrationConfig
from regraft.proxy.evaluation.task import encode_target
from regraft.proxy.metadata import ExpertMetadata
from regraft.proxy.recipe import PUBLISHED_WEIGHTS, Recipe
from regraft.proxy.runtime import ProxyRuntime
from regraft.proxy.training.config import ExpertTrainingConfig, ExpertTrainingOptions
from regraft.proxy.training.logit_cache import LogitOffsetCache, TokenizedExample
from regraft.runners.remote.checkpoint import RemoteOptions, open_base
from regraft.storage.hashing import hash_values
from regraft.storage.outputs import OutputDirectory
from regraft.storage.seen_rows import record_seen_rows
from regraft.tokenization.chat_template import PROTOCOL_TEMPLATES
from regraft.training.batching import pad_sequences, split_validation
from regraft.training.output_head import restrict_head_to_positions
from regraft.training.outputs import publish_on_all_ranks
from regraft.training.seeding import seed_rng
from regraft.training.trainer import (
    TRAINING_WEIGHT_COPIES,
    TrainingTask,
    TrainResult,
    resolve_training_device,
    run_training,
)

logger = logging.getLogger(__name__)

# Adam moves each weight by about the learning rate, and weight scales differ tenfold among model families.
_LEARNING_RATE_PER_WEIGHT_STD = 3.7e-4
_LORA_LEARNING_RATE_FACTOR = 10
_MIN_LEARNING_RATE = 2e-5
_MAX_LEARNING_RATE = 2e-3
# A shared expert steers a base that has no few-shot examples, so every fourth training example omits them.
_ZERO_SHOT_PERIOD = 4
# On small data, the trainer's default split leaves too few prompts to fit and cross-validate a recipe.
_MIN_CALIBRATION_PROMPTS = 16
_MAX_CALIBRATION_FRACTION = 0.2


@dataclass(frozen=True)
class ExpertTrainResult(TrainResult):
    """The summary of `train_expert`.

    Attributes:
        calibration: The calibration that ended the run, if it had a base and held-out rows.
    """

    calibration: Calibration | None = None


@dataclass
class CausalLMTask(TrainingTask[TokenizedExample]):
    """Cross-entropy on the target tokens. With `offset_cache`, it is that of the steered distribution."""

    offset_cache: LogitOffsetCache | None

    def compute_loss(self, examples: list[TokenizedExample]) -> tuple[Tensor, int]:
        """Return the summed loss and the number of target tokens."""
        device = self.model.device
        # Causal models never attend to right padding, so there is no attention mask.
        input_ids = pad_sequences([example.input_token_ids for example in examples], 0, device)
        loss_mask = pad_sequences([example.loss_mask for example in examples], 0, device).bool()
        with restrict_head_to_positions(self.model.get_output_embeddings(), loss_mask):
            logits = self.model(input_ids=input_ids, use_cache=False).logits[0]  # [targets, vocab]
        if self.offset_cache:
            logits = self.offset_cache.steer_logits(logits, examples)
        target_ids = [token_id for example in examples for token_id in example.target_token_ids]
        loss = F.cross_entropy(logits.float(), torch.tensor(target_ids, device=device), reduction="sum")
        return loss, len(target_ids)


def train_expert(
    data: DataInput,
    model: NameOrPath,
    output: NameOrPath,
    *,
    base: NameOrPath | None = None,
    base_model: str | None = None,
    base_tokenizer: NameOrPath | None = None,
    base_top_k: int | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    **options: Unpack[ExpertTrainingOptions],
) -> ExpertTrainResult:
    """Fine-tune `model` on the answers in `data`, and save it as an expert. An interrupted run resumes.

    Args:
        data: Prompts with answers, or conversations.
        model: The small model to fine-tune, which becomes the anti-expert.
        output: The expert's directory. It receives no training rows unless `save_shots` is true.
        base: If given, the loss is that of this base steered by the expert, and the run ends with `calibrate`.
        base_model: If `base` is a URL, the served model.
        base_tokenizer: If `base` is a URL, its tokenizer.
        base_top_k: If `base` is a URL, the number of candidates for each token.
        revision: The hub revision of `model`.
        overwrite: Whether an earlier expert in `output` may be replaced.
        **options: The fields of `ExpertTrainingConfig`.
    """
    config = ExpertTrainingConfig(**options)
    device, dtype = resolve_training_device(config)
    remote_options = RemoteOptions(base_model, base_tokenizer, base_top_k)
    base_options = {"quantize": config.quantize, "save_shots": config.save_shots, **remote_options._asdict()}
    for name, value in base_options.items():
        if value and not base:
            raise RegraftError(f"`{name}` applies to the base, so it needs `base`.")
    engine_config = EngineConfig(dtype=str(dtype), device=str(device), quantize=config.quantize)
    parent = Checkpoint(model, revision=revision)
    if parent.adapter_parent and config.lora:
        raise RegraftError(f"{parent.name} is an adapter. Omit `lora`, or set `model` to the model that it adapts.")
    base_checkpoint = open_base(base, remote_options, parent) if base else None
    inputs = [data, parent, parent.adapter_parent, base_checkpoint, base_checkpoint and base_checkpoint.adapter_parent]

    with OutputDirectory(output, overwrite=overwrite, inputs=inputs) as output_directory:
        examples = read_examples(data, "train")
        train_examples, held_out = _split_examples(examples, config, will_calibrate=bool(base) and config.calibrate)
        candidates = order_shot_candidates(train_examples, {example.question for example in held_out})
        local_examples = LocalExamples(held_out, select_shots(candidates, config.shots, base_checkpoint or parent))
        result = _train_and_publish(
            parent, base_checkpoint, train_examples, local_examples, config, engine_config, output_directory
        )
        expert = Checkpoint(output_directory.path)
        save_local_examples(expert, local_examples)
        if expert.weights_fingerprint != parent.weights_fingerprint:
            texts = [turn.dialogue_text for example in train_examples for turn in example.iter_turns()]
            record_seen_rows(expert.weights_fingerprint, labeled=texts, parents=[parent.weights_fingerprint])
        wait_for_all_ranks()
        calibration = None
        if base_checkpoint and config.calibrate and result.best_step > 0:
            ensemble = Ensemble(base_checkpoint, [ExpertPair(expert, parent)])
            calibration = _calibrate_expert(ensemble, local_examples, config, engine_config)
    return ExpertTrainResult(**vars(result), calibration=calibration)


def _split_examples(
    examples: Sequence[Example], config: ExpertTrainingConfig, will_calibrate: bool
) -> tuple[list[Example], list[Example]]:
    """Return the training and the held-out examples. Rows with the same prompt stay together."""
    prompt_keys = [example.prompt_key for example in examples]
    train_examples, held_out = split_validation(examples, prompt_keys, config.validation, config.seed)
    min_count = min(_MIN_CALIBRATION_PROMPTS, int(_MAX_CALIBRATION_FRACTION * len(set(prompt_keys))))
    if will_calibrate and config.validation is None and len({example.prompt_key for example in held_out}) < min_count:
        return split_validation(examples, prompt_keys, min_count, config.seed)
    return train_examples, held_out


def _train_and_publish(
    parent: Checkpoint,
    base: Checkpoint | None,
    train_examples: Sequence[Example],
    local_examples: LocalExamples,
    config: ExpertTrainingConfig,
    engine_config: EngineConfig,
    output: OutputDirectory,
) -> TrainResult:
    """Train and save the expert. The models and the optimizer state are released on return."""
    train_turns = [turn for example in train_examples for turn in example.iter_turns()]
    validation_turns = [turn for example in local_examples.held_out for turn in example.iter_turns()]
    turns = train_turns + validation_turns
    protocol = config.learn or ("final" if all(turn.has_only_final_answer for turn in turns) else "worked")
    template = config.template or _choose_default_template(turns, protocol, parent)
    pairs = [ExpertPair(parent, parent)] if base else []
    ensemble = Ensemble(base or parent, pairs, 1.0, template, config.chat_template_kwargs)
    shots = tuple(example.to_shot(protocol) for example in local_examples.shots) if base else ()
    ensemble = ensemble.with_recipe(Recipe(PUBLISHED_WEIGHTS, PUBLISHED_WEIGHTS, shots) if shots else None)

    shot_questions = {question for question, _ in shots}
    train = []
    for number, turn in enumerate(train_turns, 1):
        uses_shots = number % _ZERO_SHOT_PERIOD != 0 and turn.question not in shot_questions
        train.append(_tokenize_example(turn, protocol, ensemble, uses_shots))
    validation = [_tokenize_example(turn, protocol, ensemble, uses_shots=True) for turn in validation_turns]

    offset_cache = None
    if base:
        offset_cache = LogitOffsetCache(ProxyRuntime.load(ensemble, engine_config), output.work_directory / "offsets")
    model, learning_rate = _load_trainable_model(parent, config)
    fingerprints = [checkpoint.fingerprint for checkpoint in ensemble.checkpoints]
    token_ids = [
        [(example.prompt_token_ids, example.base_prompt_token_ids, example.target_token_ids) for example in split]
        for split in (train, validation)
    ]
    task = CausalLMTask(model, train, validation, hash_values(fingerprints, token_ids), learning_rate, offset_cache)
    result = run_training(task, config, output.work_directory, output.log_directory)

    metadata = ExpertMetadata(
        parent=create_reference(parent.resolved_name, output.path, parent.weights_fingerprint),
        parent_fingerprint=parent.weights_fingerprint,
        template=template,
        chat_template_kwargs=ensemble.encoder.chat_template_kwargs or None,
        learned=protocol,
        tuned_for=create_reference(base.resolved_name, output.path) if base else None,
    )
    publish_on_all_ranks(output, partial(_save_expert, model, parent, metadata))
    return result


def _calibrate_expert(
    ensemble: Ensemble, local_examples: LocalExamples, config: ExpertTrainingConfig, engine_config: EngineConfig
) -> Calibration | None:
    if not local_examples.held_out:
        logger.warning("`validation` holds out no rows, so the expert is not calibrated.")
        return None
    logger.info("The expert is saved. Calibrating it on %d held-out rows.", len(local_examples.held_out))
    calibration = calibrate_on_examples(
        ensemble, local_examples, CalibrationConfig(shots=len(local_examples.shots)), engine_config
    )
    calibration.save(ensemble, save_shots=config.save_shots)
    return calibration


def _choose_default_template(turns: Sequence[Example], protocol: AnswerProtocol, parent: Checkpoint) -> str:
    if parent.tokenizer.chat_template:
        return "auto"
    return "plain" if any(len(turn.messages) > 1 for turn in turns) else PROTOCOL_TEMPLATES[protocol]


def _tokenize_example(
    example: Example, protocol: AnswerProtocol, ensemble: Ensemble, uses_shots: bool
) -> TokenizedExample:
    target = encode_target(example, protocol, ensemble)
    prompt_token_ids = target.prompt.token_ids
    base_prompt_token_ids = (uses_shots and target.prompt.few_shot_token_ids) or prompt_token_ids[0]
    return TokenizedExample(prompt_token_ids[-1], base_prompt_token_ids, target.token_ids)


def _load_trainable_model(parent: Checkpoint, config: ExpertTrainingConfig) -> tuple[Model, float]:
    """Return the model to train, and its default learning rate."""
    device, _ = resolve_training_device(config)
    weight_copies = 1 if config.lora else TRAINING_WEIGHT_COPIES
    required_bytes = parent.count_parameters() * torch.float32.itemsize * weight_copies
    require_memory(required_bytes, [device], "training", "Use `lora=16`, or a smaller model.")
    model = parent.load(torch.float32, device).requires_grad_(True)
    weight_stds = torch.stack([weight.detach().std() for weight in model.parameters() if weight.ndim == 2])
    learning_rate = max(_MIN_LEARNING_RATE, _LEARNING_RATE_PER_WEIGHT_STD * float(weight_stds.median()))
    if config.lora:
        lora_config = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora,
            lora_alpha=config.lora,
            target_modules="all-linear",
            exclude_modules=_find_fused_mamba_layers(model) or None,
        )
        with seed_rng(config.seed, device):
            model = get_peft_model(model, lora_config)
        learning_rate *= _LORA_LEARNING_RATE_FACTOR
    return model, float(f"{min(learning_rate, _MAX_LEARNING_RATE):.1g}")


def _find_fused_mamba_layers(model: Model) -> list[str]:
    """Return the linear layers whose weights a Mamba mixer reads directly, which would bypass a LoRA adapter."""
    return [
        f"{module_name}.{layer_name}"
        for module_name, module in model.named_modules()
        if type(module).__name__.endswith("Mixer") and hasattr(module, "A_log")
        for layer_name in ("out_proj", "dt_proj")
        if hasattr(module, layer_name)
    ]


def _save_expert(model: Model, parent: Checkpoint, metadata: ExpertMetadata, directory: Path) -> None:
    if hasattr(model, "peft_config"):
        assert metadata.parent is not None
        lora_config = model.peft_config["default"]
        lora_config.base_model_name_or_path, lora_config.revision = split_revision(metadata.parent)
        model.save_pretrained(directory, save_embedding_layers=False)
        (directory / "README.md").unlink(missing_ok=True)  # PEFT's empty model card has the parent's absolute path
    else:
        model.save_pretrained(directory)
    parent.tokenizer.save_pretrained(directory)
    metadata.save(directory)

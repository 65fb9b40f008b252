"""The training loop of all commands. Randomness depends only on the seed and the step, so resuming is exact."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from transformers import get_linear_schedule_with_warmup

from regraft.attention.matmul import enable_matmul_attention
from regraft.devices.allocator import HeapMonitor, retain_freed_memory
from regraft.devices.capabilities import resolve_device, resolve_dtype, supports_int8
from regraft.distributed.collectives import all_gather_objects, get_local_shard
from regraft.distributed.env import get_rank, is_main_process
from regraft.errors import RegraftError, get_first_line, import_extra
from regraft.iterables import iter_chunks
from regraft.models.checkpoint import Model
from regraft.progress import track_progress
from regraft.storage.hashing import hash_values
from regraft.training.batching import Batch, Step, group_into_steps, make_shuffled_batches, make_sorted_batches
from regraft.training.checkpointing import TrainingState
from regraft.training.config import TrainingConfig
from regraft.training.data_parallel import GradientAccumulator
from regraft.training.frozen_layers import FrozenLayers
from regraft.training.seeding import seed_rng
from regraft.training.trackers import MetricsLogger, open_tracker

log = logging.getLogger(__name__)

TRAINING_WEIGHT_COPIES = 5  # a trained weight, its gradient, two Adam moments, and its best value so far
CHECKPOINT_INTERVAL_SECONDS = 120.0
_MIN_VALIDATION_COUNT = 4  # per run; with more epochs, there is one for each
_DEFAULT_MAX_EPOCHS = 8
_MAX_GRADIENT_NORM = 1.0
_MIN_INT8_GRADIENT_SIMILARITY = 0.8


class BatchMetrics(NamedTuple):
    """Sums over the targets of one or more batches."""

    loss: float
    target_count: int
    correct_count: int | None = None  # None if the task reports no accuracy


@dataclass
class TrainingTask[E: Sized](ABC):
    """A model, its examples and its loss. The length of an example is its token count.

    Attributes:
        model: Its parameters that require a gradient are trained.
        train: The training examples.
        validation: The validation examples.
        key: A content hash of the initial weights and the examples, which identifies the state to resume from.
        learning_rate: The default for `TrainingConfig.learning_rate`.
        allows_int8_frozen_layers: Whether training steps may run frozen layers in int8, where that is faster.
        min_rows_per_step: By default, gradients are accumulated until a step has this many examples.
        min_steps: By default, epochs are added until the run has this many steps, up to 8 epochs.
    """

    model: Model
    train: Sequence[E]
    validation: Sequence[E]
    key: str
    learning_rate: float

    allows_int8_frozen_layers: ClassVar[bool] = False
    min_rows_per_step: ClassVar[int] = 1
    min_steps: ClassVar[int] = 40

    @abstractmethod
    def compute_loss(self, examples: list[E]) -> tuple[Tensor, int]:
        """Return the loss summed over the targets, and the number of targets."""

    def compute_validation_metrics(self, examples: list[E]) -> BatchMetrics:
        """Evaluate a validation batch. Override it to set `correct_count`, which gives a validation accuracy."""
        loss, target_count = self.compute_loss(examples)
        return BatchMetrics(float(loss), target_count)


@dataclass(frozen=True)
class TrainResult:
    """The summary of a training run.

    Attributes:
        train_rows: The number of training examples.
        validation_rows: The number of validation examples.
        steps: The number of optimizer steps.
        best_step: The step with the lowest validation loss, whose weights were kept.
        learning_rate: The peak learning rate.
        loss_before: The validation loss per target before training, or None without validation examples.
        loss_after: The same at `best_step`.
        tokens_per_second: The throughput of the training steps, excluding padding and validation.
        validation_accuracy: The accuracy at `best_step`, if the task reports one.
    """

    train_rows: int
    validation_rows: int
    steps: int
    best_step: int
    learning_rate: float
    loss_before: float | None
    loss_after: float | None
    tokens_per_second: float | None
    validation_accuracy: float | None = None

    def to_dict(self) -> dict[str, int | float | None]:
        """Return the fields under their `--json` keys."""
        return {
            "train_rows": self.train_rows,
            "validation_rows": self.validation_rows,
            "steps": self.steps,
            "best_step": self.best_step,
            "learning_rate": self.learning_rate,
            "loss_before": self.loss_before,
            "loss_after": self.loss_after,
            "tokens_per_second": self.tokens_per_second,
            "validation_accuracy": self.validation_accuracy,
        }


def resolve_training_device(config: TrainingConfig) -> tuple[torch.device, torch.dtype]:
    """Return the device and the compute dtype, and check that the tracker is installed. Weights stay in float32."""
    device = resolve_device(config.device)
    dtype = resolve_dtype(config.dtype, device)
    if dtype == torch.float16:
        raise RegraftError("Gradients underflow in float16. Set `dtype` to bfloat16 or float32.")
    if config.tracker:
        import_extra(config.tracker, config.tracker)
    return device, dtype


def autocast_to(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context for the compute dtype `dtype`. It has no effect for float32."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def should_train_in_int8(config: TrainingConfig) -> bool:
    """Return whether `dtype` is "auto" and int8 is the fastest arithmetic of the device."""
    device, dtype = resolve_training_device(config)
    return config.dtype == "auto" and dtype == torch.float32 and supports_int8(device)


def run_training[E: Sized](
    task: TrainingTask[E], config: TrainingConfig, work_directory: Path, log_directory: Path
) -> TrainResult:
    """Train `task.model` in place, and leave it with the weights of the lowest validation loss.

    The state for resuming is saved in `work_directory`. A tracker writes to `log_directory`.
    """
    return Trainer(task, config, work_directory, log_directory).train()


def plan_steps[E: Sized](task: TrainingTask[E], config: TrainingConfig) -> tuple[list[Step], int]:
    """Return the batches of every optimizer step, and the number of epochs."""
    lengths = [len(example) for example in task.train]
    steps: list[Step] = []
    for epoch in range(config.epochs or _DEFAULT_MAX_EPOCHS):
        batches = make_shuffled_batches(lengths, config.batch_tokens, f"{config.seed}/{epoch}", config.batch_rows)
        if config.accumulate:
            steps += iter_chunks(batches, config.accumulate)
        else:
            steps += group_into_steps(batches, task.min_rows_per_step)
        if config.epochs is None and len(steps) >= task.min_steps:
            break
    return steps, epoch + 1


class Trainer[E: Sized]:
    """One training run. The arguments are those of `run_training`."""

    def __init__(
        self, task: TrainingTask[E], config: TrainingConfig, work_directory: Path, log_directory: Path
    ) -> None:
        self._task = task
        self._config = config
        self._device, self._dtype = resolve_training_device(config)
        self._log_directory = log_directory
        self._learning_rate = config.learning_rate or task.learning_rate
        self._steps, self._epoch_count = plan_steps(task, config)
        weights = [weight for weight in task.model.parameters() if weight.requires_grad]
        parameter_groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        self._state = TrainingState(weights, torch.optim.AdamW(parameter_groups, self._learning_rate, fused=True))
        self._gradient_accumulator = GradientAccumulator(weights)
        state_key = hash_values(task.key, config.get_cache_key_fields(), str(self._dtype), self._learning_rate)
        self._state_path = work_directory / f"{state_key}.safetensors"
        self._frozen_layer_context: Callable[[], AbstractContextManager[None]] = nullcontext

    def train(self) -> TrainResult:
        """Resume from the saved state if there is one, and run the remaining steps."""
        state = self._state
        self._prepare_model()
        self._resume()
        with retain_freed_memory(), open_tracker(self._config, self._log_directory) as log_metrics:
            self._try_int8_frozen_layers()
            tokens_per_second = self._run_steps(log_metrics)
        state.restore_best_weights()
        self._task.model.eval()
        if state.best_step == 0:
            log.warning("No step lowered the validation loss, so the weights are unchanged. Lower `learning_rate`.")
        return TrainResult(
            train_rows=len(self._task.train),
            validation_rows=len(self._task.validation),
            steps=len(self._steps),
            best_step=state.best_step,
            learning_rate=self._learning_rate,
            loss_before=state.validation_losses.get(0),
            loss_after=state.validation_losses.get(state.best_step),
            tokens_per_second=tokens_per_second,
            validation_accuracy=state.validation_accuracies.get(state.best_step),
        )

    def _prepare_model(self) -> None:
        enable_matmul_attention(self._task.model, self._dtype)
        if self._config.gradient_checkpointing:
            try:
                self._task.model.activation_checkpointing_enable({"use_reentrant": False})
            except ValueError as error:
                raise RegraftError(f"Can't use `gradient_checkpointing`: {get_first_line(error)}") from error

    def _resume(self) -> None:
        if self._state_path.exists():
            try:
                self._state.load(self._state_path)
                log.info("Resuming at step %d of %d.", self._state.step, len(self._steps))
            except RegraftError as error:
                log.warning("%s. The saved training state is damaged, so training restarts at step 0.", error)
        if len(set(all_gather_objects([self._state.step]))) > 1:
            raise RegraftError(f"Not every machine can read {self._state_path}. Put the output on a shared disk.")

    def _try_int8_frozen_layers(self) -> None:
        """Use int8 for the frozen layers, if the gradient of a trial batch stays close to the float32 one."""
        if not (self._task.allows_int8_frozen_layers and should_train_in_int8(self._config)):
            return
        frozen_layers = FrozenLayers(self._task.model)
        if not frozen_layers:
            return
        exact_gradient = self._compute_trial_gradient()
        with frozen_layers.use_int8():
            int8_gradient = self._compute_trial_gradient()
        similarity = float(torch.cosine_similarity(exact_gradient, int8_gradient, dim=0))
        if similarity >= _MIN_INT8_GRADIENT_SIMILARITY:
            self._frozen_layer_context = frozen_layers.use_int8
        else:
            log.info(
                "Frozen layers run in float32: the cosine similarity of the int8 gradient is %.3f, below %.1f.",
                similarity,
                _MIN_INT8_GRADIENT_SIMILARITY,
            )

    def _compute_trial_gradient(self) -> Tensor:
        self._accumulate_gradients(self._steps[0][:1], step=0)
        gradient = torch.cat([weight.grad.flatten() for weight in self._state.weights if weight.grad is not None])
        self._state.optimizer.zero_grad()
        return gradient

    def _run_steps(self, log_metrics: MetricsLogger) -> float | None:
        """Return the training throughput in tokens per second, or None if no step remained."""
        state = self._state
        step_count = len(self._steps)
        validation_count = max(_MIN_VALIDATION_COUNT, self._epoch_count)
        validation_steps = {round(step_count * index / validation_count) for index in range(validation_count + 1)}
        token_count = 0
        training_seconds = 0.0
        last_save_time = time.monotonic()
        heap_monitor = HeapMonitor()
        scheduler = self._create_scheduler()
        with track_progress("Training", step_count, state.step) as progress_bar:
            while True:
                if self._task.validation and state.step in validation_steps - state.validation_losses.keys():
                    log_metrics(self._validate(), state.step)
                if time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS and is_main_process():
                    state.save(self._state_path)
                    last_save_time = time.monotonic()
                if state.step == step_count:
                    return token_count / training_seconds if token_count else None
                token_count += sum(len(self._task.train[index]) for batch in self._steps[state.step] for index in batch)
                start_time = time.perf_counter()
                metrics = self._run_step(scheduler)
                heap_monitor.trim_if_fragmented()
                training_seconds += time.perf_counter() - start_time
                log_metrics(metrics, state.step)
                progress_bar.advance(note=f"loss {metrics['loss']:.3f}")

    def _create_scheduler(self) -> LRScheduler:
        """Return a linear warmup and decay schedule at the current step. It is offset by 1, so no step has rate 0."""
        step_count = len(self._steps)
        warmup_steps = math.ceil(self._config.warmup * step_count)
        for group in self._state.optimizer.param_groups:
            group["initial_lr"] = self._learning_rate
        return get_linear_schedule_with_warmup(
            self._state.optimizer, warmup_steps + 1, step_count + 1, last_epoch=self._state.step
        )

    def _run_step(self, scheduler: LRScheduler) -> dict[str, float]:
        """Run one optimizer step, and return its metrics."""
        state = self._state
        self._task.model.train()
        with self._frozen_layer_context():
            metrics = self._accumulate_gradients(self._steps[state.step], state.step)
        for weight in state.weights:
            if weight.grad is not None:
                weight.grad /= metrics.target_count
        gradient_norm = float(torch.nn.utils.clip_grad_norm_(state.weights, _MAX_GRADIENT_NORM))
        self._check_finite(metrics.loss + gradient_norm)
        learning_rate = float(scheduler.get_last_lr()[0])
        state.optimizer.step()
        scheduler.step()
        state.optimizer.zero_grad()
        state.step += 1
        loss = metrics.loss / metrics.target_count
        return {"loss": loss, "learning_rate": learning_rate, "gradient_norm": gradient_norm}

    def _accumulate_gradients(self, batches: list[Batch], step: int) -> BatchMetrics:
        """Set each weight's gradient to that of the loss summed over `batches`. Each rank takes a shard of each."""
        local_metrics = []

        def compute_loss(examples: list[E]) -> Tensor:
            with autocast_to(self._device, self._dtype):
                loss, target_count = self._task.compute_loss(examples)
            local_metrics.append(BatchMetrics(float(loss.detach()), target_count))
            return loss

        local_batches = _get_local_examples(self._task.train, batches)
        with self._seed_rng(step):
            self._gradient_accumulator.accumulate([partial(compute_loss, examples) for examples in local_batches])
        return _sum_across_ranks(local_metrics)

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Evaluate and record the current weights, and return their metrics."""
        self._task.model.eval()
        lengths = [len(example) for example in self._task.validation]
        batches = make_sorted_batches(range(len(lengths)), lengths, self._config.batch_tokens)
        local_metrics = []
        with self._seed_rng("validation"):
            for examples in _get_local_examples(self._task.validation, batches):
                with autocast_to(self._device, self._dtype):
                    local_metrics.append(self._task.compute_validation_metrics(examples))
        metrics = _sum_across_ranks(local_metrics)
        self._check_finite(metrics.loss)
        loss = metrics.loss / metrics.target_count
        accuracy = None if metrics.correct_count is None else metrics.correct_count / metrics.target_count
        self._state.record_validation(loss, accuracy)
        log.info("Step %d of %d: validation loss %.4f", self._state.step, len(self._steps), loss)
        return {"validation_loss": loss} | ({} if accuracy is None else {"validation_accuracy": accuracy})

    def _seed_rng(self, step: int | str) -> AbstractContextManager[None]:
        seed = int(hash_values(self._config.seed, step, get_rank())[:15], 16)
        return seed_rng(seed, self._device)

    def _check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            raise RegraftError(
                f"The loss or its gradient became NaN or infinite after {self._state.step} steps, and nothing was "
                f'written. Lower `learning_rate` (it is {self._learning_rate:.2g}), or use `dtype="float32"`.'
            )


def _get_local_examples[E](examples: Sequence[E], batches: list[Batch]) -> list[list[E]]:
    """Return this rank's shard of each batch, omitting the empty shards."""
    return [[examples[index] for index in shard] for shard in map(get_local_shard, batches) if shard]


def _sum_across_ranks(local_metrics: list[BatchMetrics]) -> BatchMetrics:
    all_metrics = all_gather_objects(local_metrics)
    correct_counts = [metrics.correct_count for metrics in all_metrics if metrics.correct_count is not None]
    return BatchMetrics(
        loss=sum(metrics.loss for metrics in all_metrics),
        target_count=max(1, sum(metrics.target_count for metrics in all_metrics)),
        correct_count=sum(correct_counts) if correct_counts else None,
    )

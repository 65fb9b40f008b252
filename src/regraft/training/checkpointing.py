"""The state that a training run needs to resume, stored as one checksummed safetensors file."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from regraft.training.tensor_cache import load_tensors, save_tensors


@dataclass
class TrainingState:
    """The trainable weights, the optimizer, and the validation results so far, keyed by step."""

    weights: list[Tensor]
    optimizer: torch.optim.Optimizer
    step: int = 0
    validation_losses: dict[int, float] = field(default_factory=dict)
    validation_accuracies: dict[int, float] = field(default_factory=dict)
    best_weights: list[Tensor] = field(default_factory=list)

    @property
    def best_step(self) -> int:
        """The step with the lowest validation loss, or the current step if there is no validation."""
        return min(self.validation_losses, key=self.validation_losses.__getitem__, default=self.step)

    def record_validation(self, loss: float, accuracy: float | None) -> None:
        """Record the results of the current step, and copy the weights to the CPU if the loss is the lowest."""
        self.validation_losses[self.step] = loss
        if accuracy is not None:
            self.validation_accuracies[self.step] = accuracy
        if self.best_step == self.step:
            self.best_weights = [weight.detach().to("cpu", copy=True) for weight in self.weights]

    @torch.no_grad()
    def restore_best_weights(self) -> None:
        """Set the weights to those of `best_step`."""
        for weight, best_weight in zip(self.weights, self.best_weights, strict=False):
            weight.copy_(best_weight)

    def save(self, path: Path) -> None:
        """Write the state atomically."""
        tensors = {f"weight/{index}": weight for index, weight in enumerate(self.weights)}
        tensors |= {f"best/{index}": weight for index, weight in enumerate(self.best_weights)}
        for index, parameter_state in self.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": value for name, value in parameter_state.items()}
        progress = {
            "step": self.step,
            "losses": list(self.validation_losses.items()),
            "accuracies": list(self.validation_accuracies.items()),
        }
        save_tensors(path, tensors, {"progress": json.dumps(progress)})

    @torch.no_grad()
    def load(self, path: Path) -> None:
        """Restore the state. If the file is corrupt, raise a `RegraftError` and change nothing."""
        tensors, metadata = load_tensors(path)
        progress = json.loads(metadata["progress"])
        self.step = progress["step"]
        self.validation_losses = dict(progress["losses"])
        self.validation_accuracies = dict(progress["accuracies"])
        for index, weight in enumerate(self.weights):
            weight.copy_(tensors.pop(f"weight/{index}"))
        if self.validation_losses:
            self.best_weights = [tensors.pop(f"best/{index}") for index in range(len(self.weights))]
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            _, parameter_index, name = key.split("/")
            optimizer_state.setdefault(int(parameter_index), {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})

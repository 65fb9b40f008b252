"""Sums gradients over the batches of a step and, through `DistributedDataParallel`, over the ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from regraft.distributed.collectives import initialize_process_group
from regraft.distributed.env import get_world_size

type LossFunction = Callable[[], Tensor]


class _LossModule(nn.Module):
    """The module that DDP wraps. A task can use its weights outside its model's forward pass, as an overlay does."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, compute_loss: LossFunction | None) -> Tensor:
        loss = compute_loss() if compute_loss else None
        if loss is not None and loss.requires_grad:
            return loss
        return self.weights[0].sum() * 0  # DDP joins the all-reduce only if some weight receives a gradient


class GradientAccumulator:
    """Runs the forward and backward passes of a step. Under torchrun, every rank must create and call it."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._ddp = None
        if get_world_size() > 1:
            initialize_process_group()
            self._ddp = DistributedDataParallel(_LossModule(weights), find_unused_parameters=True)

    def accumulate(self, loss_functions: Sequence[LossFunction]) -> None:
        """Add the gradient of the sum of every rank's losses to the weights. A rank's list may be empty."""
        if self._ddp is None:
            for compute_loss in loss_functions:
                loss = compute_loss()
                if loss.requires_grad:
                    loss.backward()
            return
        passes: Sequence[LossFunction | None] = loss_functions or [None]
        for pass_number, loss_function in enumerate(passes, 1):
            with nullcontext() if pass_number == len(passes) else self._ddp.no_sync():
                scaled_loss = self._ddp(loss_function) * get_world_size()  # DDP divides by the world size
                scaled_loss.backward()

"""Computes a language model's logits only at the positions that have a target."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def restrict_head_to_positions(head: nn.Module, loss_mask: Tensor) -> Iterator[None]:
    """Within the block, the model's logits are [1, positions, vocab], for the True entries of `loss_mask`.

    `loss_mask` is [batch, length]. A hook on `head` keeps what the model applies after it, such as a soft cap.
    """

    def select_positions(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0][loss_mask][None], *inputs[1:]

    with head.register_forward_pre_hook(select_positions):
        yield

"""Recipes: the calibrated weight of each model, and the few-shot examples for the base's prompt."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from regraft.config import BaseConfig
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint
from regraft.models.names import create_reference, resolve_reference
from regraft.storage.hashing import hash_values
from regraft.storage.result_cache import get_cache_directory, open_result_cache
from regraft.tokenization.conversation import Conversation

logger = logging.getLogger(__name__)

type Weights = tuple[float, float, float]  # of the logits of the base, the expert and the anti-expert
type Shot = tuple[str, str]  # a prompt and its answer

PUBLISHED_WEIGHTS: Weights = (1.0, 1.0, -1.0)  # alpha = 1

_PRIVATE_ROWS_FILE = "training-rows.sqlite"


@dataclass(frozen=True)
class Recipe:
    """How one expert steers one base, unless `alpha` is given.

    Attributes:
        weights: The weights for a prompt without few-shot examples.
        few_shot_weights: The weights for a conversation whose base prompt starts with `shots`.
        shots: The few-shot examples. Only the base receives them.
        plausibility: The default `plausibility`.
    """

    weights: Weights
    few_shot_weights: Weights | None = None
    shots: tuple[Shot, ...] = ()
    plausibility: float | None = None


class SavedRecipe(BaseConfig):
    """A `Recipe` as regraft.json stores it. The shots are training rows, so by default only their key is stored."""

    base: str = Field(alias="base")
    base_fingerprint: str = Field(alias="base_fingerprint")
    weights: Weights = Field(alias="weights")
    few_shot_weights: Weights | None = Field(None, alias="few_shot_weights")
    shots_key: str | None = Field(None, alias="shots_key")
    shots: tuple[Shot, ...] | None = Field(None, alias="shots")
    plausibility: float | None = Field(None, alias="plausibility", ge=0, le=1)

    @classmethod
    def from_recipe(
        cls, recipe: Recipe, base: Checkpoint, expert_directory: Path, *, include_shots: bool
    ) -> SavedRecipe:
        """Return the stored form. Unless `include_shots` is true, the shots are written to the cache directory."""
        shots_key = None
        if recipe.shots and not include_shots:
            shots_key = hash_values(recipe.shots, recipe.few_shot_weights)
            save_private_rows(shots_key, recipe.shots)
        return cls(
            base=create_reference(base.resolved_name, expert_directory),
            base_fingerprint=base.weights_fingerprint,
            weights=recipe.weights,
            few_shot_weights=recipe.few_shot_weights,
            shots_key=shots_key,
            shots=recipe.shots if recipe.shots and include_shots else None,
            plausibility=recipe.plausibility,
        )


def find_saved_recipe(saved_recipes: Sequence[SavedRecipe], base: Checkpoint, expert: Checkpoint) -> SavedRecipe | None:
    """Return the recipe for `base`. Its weights are hashed only if no recipe has its name."""
    for saved in saved_recipes:
        if resolve_reference(saved.base, expert.directory) == base.resolved_name:
            return saved
    return next((saved for saved in saved_recipes if saved.base_fingerprint == base.weights_fingerprint), None)


def load_recipe(saved_recipes: Sequence[SavedRecipe] | None, base: Checkpoint, expert: Checkpoint) -> Recipe | None:
    """Return the recipe that `expert` stores for `base`, with its shots if this machine has them."""
    saved = find_saved_recipe(saved_recipes or (), base, expert)
    if saved is None:
        return None
    if saved.few_shot_weights is None:
        return Recipe(saved.weights, plausibility=saved.plausibility)
    shots = saved.shots or (saved.shots_key and load_private_rows(saved.shots_key))
    if not shots:
        logger.info("The few-shot examples of %s are not on this machine. Using its zero-shot weights.", expert.name)
        return Recipe(saved.weights, plausibility=saved.plausibility)
    shots = tuple((prompt, answer) for prompt, answer in shots)
    return Recipe(saved.weights, saved.few_shot_weights, shots, saved.plausibility)


def insert_shots(messages: Conversation, shots: Sequence[Shot]) -> Conversation:
    """Return `messages` with `shots` as earlier turns, after any leading system messages."""
    start = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    turns = []
    for prompt, answer in shots:
        turns.append({"role": "user", "content": prompt})
        turns.append({"role": "assistant", "content": answer})
    return [*messages[:start], *turns, *messages[start:]]


def save_private_rows(key: str, rows: object) -> None:
    """Store training rows in this user's cache directory, outside the expert. A failure is logged and not raised."""
    try:
        with open_result_cache(get_cache_directory() / _PRIVATE_ROWS_FILE) as cache:
            cache.put(key, rows)
    except RegraftError as error:
        logger.warning("The held-out rows and few-shot examples are not saved: %s", error)


def load_private_rows(key: str) -> Any:
    """Return the JSON value that `save_private_rows` stored under `key`, or None."""
    try:
        with open_result_cache(get_cache_directory() / _PRIVATE_ROWS_FILE) as cache:
            return cache.get(key)
    except RegraftError as error:
        logger.warning("The held-out rows and few-shot examples can't be read: %s", error)
        return None

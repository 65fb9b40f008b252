"""The terminal summary of a training run."""

from regraft.training.trainer import TrainResult


def describe_training(result: TrainResult) -> str:
    """Return the row and step counts, and the validation loss and accuracy if they were measured."""
    speed = f", at {result.tokens_per_second:,.0f} tokens a second" if result.tokens_per_second else ""
    lines = [f"Trained on {result.train_rows:,} rows in {result.steps:,} steps{speed}."]
    if result.loss_before is not None:
        lines.append(
            f"Loss on {result.validation_rows:,} held-out rows: {result.loss_before:.3f} before training, "
            f"{result.loss_after:.3f} at the best step ({result.best_step:,}), whose weights are saved."
        )
    if result.validation_accuracy is not None:
        lines.append(f"Accuracy on the held-out rows: {result.validation_accuracy:.1%}.")
    return "\n".join(lines)

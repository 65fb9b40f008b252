"""Times one epoch of regraft's training against transformers' Trainer, on the same rows and learning rate.

Speed is the number of tokens without padding, over the time of the training steps. Each system runs in its own process.
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch
from harness import (
    ANTI_EXPERT_MODEL,
    Timer,
    add_subcommand,
    create_work_directory,
    run_in_subprocess,
    run_subcommand,
    sample_texts,
)
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from regraft import Source, train_expert
from regraft.domain.classifier.embeddings import get_embedding_block
from regraft.domain.classifier.parent import load_language_model
from regraft.domain.mlm import train_embeddings
from regraft.models.checkpoint import Checkpoint
from regraft.proxy.dataset import Example, load_local_examples, read_examples
from regraft.training.config import TrainingConfig
from regraft.training.trainer import TrainResult

TRAINER_RECIPES = {
    "stock": {},
    "grouped": {"train_sampling_strategy": "group_by_length"},
    "grouped-bf16": {"train_sampling_strategy": "group_by_length", "bf16": True},
}
PROMPT_TEMPLATE = "Question: {prompt}\nAnswer:"
EXPERT_BATCH_SIZE = 8
MLM_BATCH_SIZE = 16
IGNORE_INDEX = -100

type EncodedRow = dict[str, list[int]]


def run_stock_trainer(
    model: PreTrainedModel, rows: list[EncodedRow], collator: Callable, recipe: str, **options: float
) -> float:
    """Train for one epoch, and return the tokens a second. `options` are further `TrainingArguments`."""
    with create_work_directory() as directory:
        training_arguments = TrainingArguments(
            str(directory),
            num_train_epochs=1,
            warmup_steps=0.06,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
            include_num_input_tokens_seen="non_padding",
            **TRAINER_RECIPES[recipe],
            **options,
        )
        trainer = Trainer(model, training_arguments, collator, rows)
        trainer.remove_callback(PrinterCallback)
        with Timer() as timer:
            trainer.train()
    return trainer.state.num_input_tokens_seen / timer.seconds


@torch.no_grad()
def compute_mean_loss(model: PreTrainedModel, rows: list[EncodedRow], collator: Callable) -> float:
    """Return the loss for each target token. A collator that masks at random always draws the same masks."""
    torch.manual_seed(0)
    batches = [collator([row]) for row in rows]
    total_loss = 0.0
    total_count = 0
    for batch in batches:
        target_count = int((batch["labels"] != IGNORE_INDEX).sum())
        if target_count:
            total_loss += float(model.eval()(**batch).loss) * target_count
            total_count += target_count
    return total_loss / total_count


def train_regraft_expert(model_name: str, source: Source, held_out_count: int, output: Path) -> TrainResult:
    return train_expert(
        source, model_name, output, epochs=1, validation=held_out_count, template=PROMPT_TEMPLATE, device="cpu"
    )


def train_stock_expert(
    model_name: str, examples: list[Example], held_out: list[Example], recipe: str, **options: float
) -> tuple[float, float]:
    """Return the tokens a second and the held-out loss."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.eos_token

    def encode_example(example: Example) -> EncodedRow:
        prompt_ids = tokenizer.encode(PROMPT_TEMPLATE.format(prompt=example.question))
        answer_ids = tokenizer.encode(f" {example.get_target_text('worked')}", add_special_tokens=False)
        answer_ids.append(tokenizer.eos_token_id)
        return {"input_ids": prompt_ids + answer_ids, "labels": [IGNORE_INDEX] * len(prompt_ids) + answer_ids}

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    collator = DataCollatorForSeq2Seq(tokenizer)
    rows = list(map(encode_example, examples))
    speed = run_stock_trainer(model, rows, collator, recipe, per_device_train_batch_size=EXPERT_BATCH_SIZE, **options)
    return speed, compute_mean_loss(model, list(map(encode_example, held_out)), collator)


def run_expert(arguments: argparse.Namespace) -> None:
    """Time `regraft proxy train`. The loss is for each answer token of the same held-out rows."""
    source = Source(location=arguments.data, limit=arguments.rows + arguments.held_out)
    with create_work_directory() as directory:
        output = directory / "expert"
        result = run_in_subprocess(train_regraft_expert, arguments.model, source, arguments.held_out, output)
        held_out = load_local_examples([Checkpoint(output)]).held_out
    print(f"{'regraft':<14}{result.tokens_per_second:8.1f} tokens/s   loss {result.loss_after:.4f}")

    held_out_questions = {example.question for example in held_out}
    examples = [example for example in read_examples(source, "train") if example.question not in held_out_questions]
    for recipe in arguments.recipes:
        max_steps = arguments.bf16_steps if "bf16" in TRAINER_RECIPES[recipe] else -1
        options = {"learning_rate": result.learning_rate, "max_steps": max_steps}
        speed, loss = run_in_subprocess(train_stock_expert, arguments.model, examples, held_out, recipe, **options)
        loss_text = f"{loss:.4f} after {max_steps} steps" if max_steps > 0 else f"{loss:.4f}"
        speedup = result.tokens_per_second / speed
        print(f"{recipe:<14}{speed:8.1f} tokens/s   loss {loss_text}   regraft is {speedup:.2f}x")


def encode_mlm_texts(model_name: str, texts: list[str]) -> tuple[list[EncodedRow], Callable]:
    """Return the rows, and the collator that masks them."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    return [tokenizer(text, truncation=True) for text in texts], DataCollatorForLanguageModeling(tokenizer)


def compute_perplexity(model: PreTrainedModel, model_name: str, texts: list[str]) -> float:
    return math.exp(compute_mean_loss(model, *encode_mlm_texts(model_name, texts)))


def train_regraft_embeddings(
    model_name: str, texts: list[str], held_out: list[str]
) -> tuple[TrainResult, float, float]:
    """Return the result, and the held-out perplexity before and after."""
    parent = Checkpoint(model_name)
    model = load_language_model(parent, torch.device("cpu"))
    initial_perplexity = compute_perplexity(model, model_name, held_out)
    config = TrainingConfig(epochs=1, device="cpu")
    with create_work_directory() as directory:
        _, result = train_embeddings(parent, model, texts, "mlm-embeddings", config, directory, directory)
    return result, initial_perplexity, compute_perplexity(model, model_name, held_out)


def train_stock_embeddings(
    model_name: str, texts: list[str], held_out: list[str], recipe: str, learning_rate: float
) -> tuple[float, float]:
    """Return the tokens a second and the held-out perplexity."""
    model = AutoModelForMaskedLM.from_pretrained(model_name).requires_grad_(False)
    for weight in get_embedding_block(model).values():
        weight.requires_grad_(True)
    rows, collator = encode_mlm_texts(model_name, texts)
    speed = run_stock_trainer(
        model, rows, collator, recipe, per_device_train_batch_size=MLM_BATCH_SIZE, learning_rate=learning_rate
    )
    return speed, compute_perplexity(model, model_name, held_out)


def run_mlm(arguments: argparse.Namespace) -> None:
    """Time `regraft domain adapt --method mlm-embeddings` against the published recipe.

    Every perplexity is that of the stock model in float32, on the same held-out texts with the same masks.
    """
    sample = sample_texts(arguments.data, arguments.rows + arguments.held_out)
    inputs = (arguments.model, sample[: arguments.rows], sample[arguments.rows :])
    result, initial_perplexity, perplexity = run_in_subprocess(train_regraft_embeddings, *inputs)
    print(f"perplexity before training: {initial_perplexity:.2f}")
    print(f"{'regraft':<14}{result.tokens_per_second:8.1f} tokens/s   perplexity {perplexity:.2f}")
    for recipe in arguments.recipes:
        speed, perplexity = run_in_subprocess(train_stock_embeddings, *inputs, recipe, result.learning_rate)
        speedup = result.tokens_per_second / speed
        print(f"{recipe:<14}{speed:8.1f} tokens/s   perplexity {perplexity:.2f}   regraft is {speedup:.2f}x")


def add_training_arguments(parser: argparse.ArgumentParser, data_help: str, model: str, row_count: int) -> None:
    parser.add_argument("data", help=data_help)
    parser.add_argument("--model", default=model)
    parser.add_argument("--rows", type=int, default=row_count, help="training rows")
    parser.add_argument("--held-out", type=int, default=row_count // 8, help="further rows, for the loss")
    parser.add_argument("--recipes", nargs="+", choices=TRAINER_RECIPES, default=list(TRAINER_RECIPES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    expert = add_subcommand(subparsers, "expert", run_expert)
    add_training_arguments(expert, "questions with worked answers", ANTI_EXPERT_MODEL, row_count=256)
    expert.add_argument("--bf16-steps", type=int, default=-1, help="stop early, on a CPU that emulates bfloat16")
    mlm = add_subcommand(subparsers, "mlm", run_mlm)
    add_training_arguments(mlm, "unlabelled texts", "distilbert/distilbert-base-uncased", row_count=512)
    run_subcommand(parser)


if __name__ == "__main__":
    main()

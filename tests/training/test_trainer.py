import sys
from dataclasses import dataclass
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM, LlamaConfig

from regraft import RegraftError
from regraft.training import trainer
from regraft.training.config import TrainingConfig, TrainingOptions
from regraft.training.seeding import seed_rng
from regraft.training.trainer import BatchMetrics, TrainingTask, plan_steps, run_training

SEQUENCES = [[(start + offset) % 12 for offset in range(4)] for start in range(12)]
OPTIONS = {"dtype": "float32", "device": "cpu", "batch_rows": 4, "epochs": 2}


@dataclass
class NextTokenTask(TrainingTask[list[int]]):
    def compute_loss(self, examples):
        logits, targets = self.compute_logits(examples)
        return F.cross_entropy(logits, targets, reduction="sum"), len(targets)

    def compute_validation_metrics(self, examples):
        logits, targets = self.compute_logits(examples)
        correct_count = int((logits.argmax(-1) == targets).sum())
        return BatchMetrics(float(self.compute_loss(examples)[0]), len(targets), correct_count)

    def compute_logits(self, examples):
        token_ids = torch.tensor(examples)
        logits = self.model(input_ids=token_ids[:, :-1], use_cache=False).logits
        return logits.flatten(0, 1).float(), token_ids[:, 1:].flatten()


def create_task(dropout=0.1, lora=False, validation=SEQUENCES[:4]):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with seed_rng(0):
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=12, attention_dropout=dropout, **sizes))
        if lora:
            model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    return NextTokenTask(model, SEQUENCES, validation, "key", 0.02)


@pytest.fixture
def train(tmp_path):
    def run(task, config_class=TrainingConfig, **options):
        return run_training(task, config_class(**OPTIONS | options), tmp_path / "work", tmp_path / "logs")

    return run


@pytest.fixture
def interrupt_training(train, monkeypatch):
    """Run three steps, saving the state after each, and then interrupt the run."""

    def run():
        call_numbers = count()

        def interrupt_fourth_step(module, inputs):
            if module.training and next(call_numbers) == 3:
                raise KeyboardInterrupt

        task = create_task()
        task.model.register_forward_pre_hook(interrupt_fourth_step)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
            train(task)

    return run


def count_training_passes(module):
    passes = []
    module.register_forward_pre_hook(lambda module, inputs: passes.append(1) if module.training else None)
    return passes


def assert_same_weights(actual_task, expected_task, atol=0.0):
    torch.testing.assert_close(actual_task.model.state_dict(), expected_task.model.state_dict(), atol=atol, rtol=0)


def test_options_match_config_fields():
    assert set(TrainingOptions.__annotations__) == set(TrainingConfig.model_fields)


def test_resumed_run_gives_same_weights_and_result(train, interrupt_training):
    expected_task = create_task()
    expected = train(expected_task)
    interrupt_training()
    task = create_task()
    passes = count_training_passes(task.model)
    actual = train(task)
    assert len(passes) == 3
    assert_same_weights(task, expected_task)
    assert actual.to_dict() | {"tokens_per_second": 0} == expected.to_dict() | {"tokens_per_second": 0}


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:-2] + b"\x12\x34", lambda data: data[:100], lambda data: data.replace(b'p\\": 3', b'p\\": 4')],
    ids=["weight", "truncated", "step"],
)
def test_corrupt_state_is_reported_and_not_used(corrupt, train, interrupt_training, tmp_path, caplog):
    expected_task = create_task()
    train(expected_task)
    interrupt_training()
    [path] = (tmp_path / "work").iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    task = create_task()
    train(task)
    assert "training state is damaged" in caplog.text
    assert_same_weights(task, expected_task)


@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing_recomputes_layers_and_keeps_weights(lora, train):
    tasks = []
    for gradient_checkpointing, expected_pass_count in [(False, 6), (True, 12)]:
        task = create_task(lora=lora)
        [attention] = [module for name, module in task.model.named_modules() if name.endswith("self_attn")]
        passes = count_training_passes(attention)
        train(task, gradient_checkpointing=gradient_checkpointing)
        assert len(passes) == expected_pass_count
        tasks.append(task)
    assert_same_weights(*tasks)


def test_accumulation_equals_one_large_batch(train):
    task = create_task(dropout=0)
    expected_task = create_task(dropout=0)
    train(task, batch_rows=5, accumulate=3)
    train(expected_task, batch_rows=12)
    assert_same_weights(task, expected_task, atol=1e-4)


def test_training_leaves_global_rng_unchanged(train):
    expected_state = torch.get_rng_state()
    train(create_task())
    assert torch.equal(torch.get_rng_state(), expected_state)


@pytest.mark.parametrize(("batch_rows", "expected_epochs"), [(1, 4), (4, 8)])
def test_small_data_gets_more_epochs_by_default(batch_rows, expected_epochs):
    steps, epoch_count = plan_steps(create_task(), TrainingConfig(batch_rows=batch_rows))
    assert epoch_count == expected_epochs
    assert len(steps) == expected_epochs * 12 // batch_rows


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_result_reports_validation_accuracy(dtype, train):
    result = train(create_task(), epochs=10, dtype=dtype)
    assert result.loss_after < result.loss_before / 2
    assert result.validation_accuracy == 1


def test_weights_of_lowest_validation_loss_are_kept(train):
    task = create_task(validation=[[0, 0, 0, 0]])
    result = train(task, learning_rate=0.5)
    assert result.best_step == 0
    assert_same_weights(task, create_task())


def test_nan_loss_stops_training(train):
    with pytest.raises(RegraftError, match="NaN or infinite"):
        train(create_task(), learning_rate=1e30)


def test_tensorboard_gets_schedule_with_dict_valued_options(train, tmp_path):
    class MappedConfig(TrainingConfig):
        label_map: dict[str, str]
        teachers: tuple[str, ...]

    train(create_task(), MappedConfig, tracker="tensorboard", warmup=0.3, label_map={"a": "b"}, teachers=["c"])
    events = EventAccumulator(str(tmp_path / "logs" / "regraft")).Reload()
    expected = [0.02 * factor for factor in (1 / 3, 2 / 3, 1, 3 / 4, 2 / 4, 1 / 4)]
    assert [event.value for event in events.Scalars("learning_rate")] == pytest.approx(expected)


def test_wandb_gets_metrics_of_each_step(train, monkeypatch):
    wandb = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    train(create_task(validation=[]), tracker="wandb")
    run = wandb.init.return_value.__enter__.return_value
    assert [call.kwargs["step"] for call in run.log.call_args_list] == [1, 2, 3, 4, 5, 6]

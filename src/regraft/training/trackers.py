"""Sends training metrics to TensorBoard or Weights & Biases."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from regraft.distributed.env import is_main_process
from regraft.errors import import_extra
from regraft.training.config import TrainingConfig

type MetricsLogger = Callable[[Mapping[str, float], int], None]  # takes the metrics and the step

_PROJECT_NAME = "regraft"


@contextmanager
def open_tracker(config: TrainingConfig, log_directory: Path) -> Iterator[MetricsLogger]:
    """Start a run in `config.tracker`, record the options, and yield its logger. Only the main process logs."""
    options = config.model_dump(mode="json", exclude_none=True)
    if config.tracker is None or not is_main_process():
        yield lambda metrics, step: None
    elif config.tracker == "wandb":
        with import_extra("wandb", "wandb").init(project=_PROJECT_NAME, config=options) as run:
            yield lambda metrics, step: run.log(dict(metrics), step=step)
    else:
        tensorboard = import_extra("torch.utils.tensorboard", "tensorboard")
        with closing(tensorboard.SummaryWriter(log_directory / _PROJECT_NAME)) as writer:

            def log_scalars(metrics: Mapping[str, float], step: int) -> None:
                for name, value in metrics.items():
                    writer.add_scalar(name, value, step)

            writer.add_hparams({name: _convert_to_scalar(value) for name, value in options.items()}, {})
            yield log_scalars


def _convert_to_scalar(value: object) -> object:
    return json.dumps(value) if isinstance(value, dict | list) else value

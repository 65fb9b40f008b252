"""The proxy tuning example of `regraft demo`."""

import logging
import time
from collections.abc import Callable

lazy from rich.live import Live

from regraft.cli.proxy.options import EngineOptions
from regraft.engine.sampling_params import SamplingParams
lazy from regraft.progress import stderr_console
lazy from regraft.proxy.ensemble import Ensemble
lazy from regraft.proxy.model import ProxyModel
lazy from regraft.proxy.runtime import ProxyRuntime
lazy from regraft.report.comparison import Answer, create_comparison_table

logger = logging.getLogger(__name__)

QUESTION = "My laptop has become very slow. Give me three things to try."
BASE = "HuggingFaceTB/SmolLM2-1.7B"
EXPERT = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_NEW_TOKENS = 384
_MAX_BASE_TOKENS = 128  # an untuned base may never emit an end token


def run_demo(
    question: str, base: str, expert: str, max_new_tokens: int | None, engine_options: EngineOptions
) -> tuple[dict[str, object], list[object]]:
    """Answer `question` with the base alone and with steering. Return the JSON fields and the terminal report."""
    if (base, expert) == (BASE, EXPERT):
        logger.warning("The first run downloads 4.0 GB: SmolLM2 1.7B, 135M-Instruct and 135M.")
    base_limit = _MAX_BASE_TOKENS if max_new_tokens is None else max_new_tokens
    proxy_limit = MAX_NEW_TOKENS if max_new_tokens is None else max_new_tokens
    SamplingParams(max_new_tokens=proxy_limit)  # invalid options and prompts fail before the weights load
    ensemble = Ensemble.from_names(base, expert)
    ensemble.encoder.encode_chat(question)
    runtime = ProxyRuntime.load(ensemble, engine_options.to_config())
    proxy_model = ProxyModel(runtime)
    base_model = ProxyModel(runtime.with_ensemble(ensemble.select_model(0)))
    answers = {"base": Answer("Base"), "proxy": Answer("Proxy-tuned base")}
    with Live(console=stderr_console, transient=True, auto_refresh=False) as live:

        def refresh_table() -> None:
            live.update(create_comparison_table(question, answers.values()), refresh=True)

        _stream_answer(answers["base"], base_model, question, base_limit, refresh_table)
        _stream_answer(answers["proxy"], proxy_model, question, proxy_limit, refresh_table)
    fields: dict[str, object] = {"question": question, **{name: answer.to_dict() for name, answer in answers.items()}}
    return fields, [create_comparison_table(question, answers.values())]


def _stream_answer(
    answer: Answer, model: ProxyModel, question: str, max_new_tokens: int, on_update: Callable[[], None]
) -> None:
    start_time = time.perf_counter()
    stream = model.stream([{"role": "user", "content": question}], max_new_tokens=max_new_tokens)
    for delta in stream:
        answer.text += delta
        on_update()
    answer.token_count = len(stream.completion.token_ids)
    answer.finish_reason = stream.completion.finish_reason
    answer.tokens_per_second = answer.token_count / (time.perf_counter() - start_time)

"""Runs the CUDA tests, and then times decoding on one GPU in bfloat16. It takes under ten minutes on an H100.

The models have random weights in the shapes of Llama 3.1 8B and Llama 3.2 1B, so nothing is downloaded. Random models
never agree, so to time drafting, the expert's logits are scaled until the target fraction of its drafts is accepted.
"""

import argparse
import gc
import logging
import random
import subprocess
import sys
import tempfile
import time
import timeit
from itertools import islice
from pathlib import Path

import torch
import transformers
from plain_loop import PlainLoop
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from regraft import ProxyModel, SamplingParams
from regraft.engine.request import GenerationRequest
from regraft.proxy.model import get_runtime
from regraft.proxy.runtime import ProxyRuntime

VOCAB_SIZE = 128_256
EOS_TOKEN_ID = VOCAB_SIZE - 1
SHARED_CONFIG = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
CONFIGS = {
    "base": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "expert": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "anti-expert": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
}
CUDA_TESTS = ["tests/kernels/test_triton.py", "tests/engine/test_graph_decoder.py", "tests/test_cuda.py"]
BATCH_SIZES = (1, 16, 64)
CONTEXT_LENGTHS = (128, 2048)
WARMUP_STEPS = 4
TIMED_STEPS = 48
TARGET_ACCEPTANCE = 0.8
MIXED_SAMPLING = [
    {"temperature": 0.8, "top_p": 0.95},
    {"temperature": 1.0, "top_p": 0.9},
    {"temperature": 0.6, "top_p": 0.8, "top_k": 50},
    {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05},
]


def save_random_models(directory: Path) -> list[str]:
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCAB_SIZE)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    for name, shape in CONFIGS.items():
        if not (directory / name).exists():
            config = LlamaConfig(**SHARED_CONFIG, **shape, vocab_size=VOCAB_SIZE, eos_token_id=EOS_TOKEN_ID)
            with torch.device("cuda"):
                AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory / name)
            PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=f"w{EOS_TOKEN_ID}").save_pretrained(
                directory / name
            )
    return [str(directory / name) for name in CONFIGS]


def release_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def measure_bandwidth() -> float:
    """Return the best rate, in bytes a second, at which the GPU reads 8 GiB."""
    buffer = torch.ones(1 << 31, device="cuda")
    return buffer.nbytes / min(timeit.repeat(lambda: buffer.sum().item(), number=1, repeat=10))


def sample_prompt(length: int) -> list[int]:
    return random.choices(range(EOS_TOKEN_ID), k=length)


def create_request(runtime: ProxyRuntime, prompt_length: int, token_count: int, **options) -> GenerationRequest:
    prompt = runtime.ensemble.encoder.encode_token_ids(sample_prompt(prompt_length))
    params = SamplingParams(max_new_tokens=token_count, min_new_tokens=token_count, **options)
    return runtime.create_generation_request(prompt, params)


def time_plain_loop(paths: list[str]) -> dict[int, float]:
    """Return the seconds for one step of the published loop, for each batch size, at the shortest context."""
    loop = PlainLoop(paths, torch.bfloat16, "cuda")
    seconds = {}
    for batch_size in BATCH_SIZES:
        prompts = [[sample_prompt(CONTEXT_LENGTHS[0])] * len(paths) for _ in range(batch_size)]
        steps = (tokens.tolist() for tokens in loop.steps(prompts, [EOS_TOKEN_ID], [WARMUP_STEPS + TIMED_STEPS]))
        list(islice(steps, WARMUP_STEPS))
        start = time.perf_counter()
        list(steps)
        seconds[batch_size] = (time.perf_counter() - start) / TIMED_STEPS
    return seconds


def time_decode_step(
    runtime: ProxyRuntime, batch_size: int, context_length: int, option_sets=({},)
) -> tuple[float, float]:
    """Return the seconds of one step without drafting, host work included, and the bytes that it must read."""
    engine = runtime.engine
    requests = [
        create_request(runtime, context_length, 160, draft=False, **option_sets[index % len(option_sets)])
        for index in range(batch_size)
    ]
    for request in requests:
        engine.add_request(request)
    while min(len(request.output_token_ids) for request in requests) <= WARMUP_STEPS:
        engine.step()
    start = time.perf_counter()
    for _ in range(TIMED_STEPS):
        engine.step()
    seconds = (time.perf_counter() - start) / TIMED_STEPS
    assert not any(request.is_finished for request in requests)
    cached_tokens = sum(context_length + len(request.output_token_ids) - TIMED_STEPS / 2 for request in requests)
    engine.abort_requests(requests)
    runners = [model_input.runner for model_input in requests[0].inputs]
    return seconds, sum(runner.weight_bytes + runner.bytes_per_token * cached_tokens for runner in runners)


def time_stream(runtime: ProxyRuntime, expert_scale: float | None, request_count: int) -> tuple[float, float]:
    """Return the seconds for each token after the first, one request at a time, and the acceptance rate."""
    token_count = 256
    seconds = 0.0
    requests = [create_request(runtime, CONTEXT_LENGTHS[0], token_count) for _ in range(request_count)]
    for request in requests:
        if expert_scale:
            request.weights[1] = expert_scale
        runtime.engine.add_request(request)
        runtime.engine.step()
        start = time.perf_counter()
        while not request.is_finished:
            runtime.engine.step()
        seconds += time.perf_counter() - start
        request.raise_if_failed()
    accepted_count = sum(request.acceptance.accepted_count for request in requests)
    proposed_count = sum(request.acceptance.proposed_count for request in requests)
    return seconds / (request_count * (token_count - 1)), accepted_count / max(1, proposed_count)


def find_expert_scale(runtime: ProxyRuntime) -> float:
    """Bisect for the scale that gives the target acceptance rate. This also captures the graphs."""
    low = 4.0
    high = 128.0
    for _ in range(6):
        scale = (low * high) ** 0.5
        if time_stream(runtime, scale, request_count=3)[1] < TARGET_ACCEPTANCE:
            low = scale
        else:
            high = scale
    return (low * high) ** 0.5


def run_timings(directory: Path) -> None:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    bandwidth = measure_bandwidth()
    print(f"{torch.cuda.get_device_name()}, {versions}, reads {bandwidth / 1e9:.0f} GB/s", flush=True)
    paths = save_random_models(directory)
    plain_seconds = time_plain_loop(paths)
    release_gpu_memory()
    runtime = get_runtime(ProxyModel.from_pretrained(*paths, device="cuda", cache_gb=32))
    base_runtime = runtime.with_ensemble(runtime.ensemble.select_model(0))

    for context_length in CONTEXT_LENGTHS:
        for batch_size in BATCH_SIZES:
            seconds, read_bytes = time_decode_step(runtime, batch_size, context_length)
            line = f"context {context_length:4}, batch {batch_size:2}: {1e3 * seconds:5.2f} ms a step, "
            line += f"{seconds * bandwidth / read_bytes:.2f}x the {1e3 * read_bytes / bandwidth:.2f} ms to read"
            if context_length == CONTEXT_LENGTHS[0]:
                sampling_seconds, _ = time_decode_step(runtime, batch_size, context_length, MIXED_SAMPLING)
                line += f"; top-p {sampling_seconds / seconds - 1:+.1%}"
                line += f"; plain loop {1e3 * plain_seconds[batch_size]:.1f} ms"
                line += f", {plain_seconds[batch_size] / seconds:.2f}x"
            print(line, flush=True)

    time_stream(base_runtime, None, request_count=1)  # captures its graph
    base_seconds, _ = time_stream(base_runtime, None, request_count=2)
    seconds, acceptance_rate = time_stream(runtime, find_expert_scale(runtime), request_count=10)
    print(
        f"one stream with drafting, {acceptance_rate:.1%} accepted: {1e3 * seconds:.2f} ms a token; "
        f"the base alone {1e3 * base_seconds:.2f} ms, {base_seconds / seconds:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["tests", "timings"], default=["tests", "timings"])
    parser.add_argument("--model-directory", type=Path, help="keep the random models here; they take 22 GB")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("regraft").setLevel(logging.INFO)  # shows any fallback from a fast path
    random.seed(0)
    exit_status = 0
    if "tests" in arguments.parts:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *CUDA_TESTS]
        exit_status = subprocess.run(command, cwd=Path(__file__).parents[1]).returncode
    if "timings" in arguments.parts:
        with tempfile.TemporaryDirectory() as directory:
            run_timings(arguments.model_directory or Path(directory))
    sys.exit(exit_status)


if __name__ == "__main__":
    main()

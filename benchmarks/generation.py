"""Times steered generation on the CPU against stock transformers.

The plain loop is the published method: three cached stock forward passes for each token. Every system generates the
same number of tokens for a prompt and runs in its own process. Times include prefill and, except in `startup`, exclude
loading.
"""

import argparse
import random
import statistics
import subprocess
import sys
import timeit
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

import torch
from harness import (
    REGRAFT_COMMAND,
    TESTS_DIRECTORY,
    PeakMemory,
    Timer,
    add_models_argument,
    add_subcommand,
    create_work_directory,
    get_model_flags,
    measure_flops,
    measure_memory_bandwidth,
    run_in_subprocess,
    run_subcommand,
    sample_prompts,
)
from plain_loop import PlainLoop

# LlamaForCausalLM is imported so that its modules do not count as the memory of loading.
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

from regraft import EngineConfig, ProxyModel, SamplingParams
from regraft.attention.kv_cache import BLOCK_SIZE
from regraft.engine.request import GenerationRequest
from regraft.proxy.dataset import read_examples
from regraft.proxy.ensemble import Ensemble
from regraft.proxy.runtime import ProxyRuntime
from regraft.tokenization.conversation import Conversation

sys.path.append(str(TESTS_DIRECTORY))
from fixtures.tiny_models import CORPUS, HF_CACHE_ARCHITECTURES, make_model

WARMUP_PROMPT = "Hi"
STARTUP_PROMPT = "Why is the sky blue?"
STOCK_STARTUP_SCRIPT = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
prompt, dtype, *names = sys.argv[1:]
for name in names:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    text = f"User: {prompt}\\nAssistant:"
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    with torch.inference_mode():
        model(tokenizer(text, return_tensors="pt").input_ids, logits_to_keep=1)
"""


@dataclass
class GenerationTiming:
    """The tokens that one system generated, and the time that it took."""

    seconds: float = 0.0
    output_token_ids: list[list[int]] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)  # for each prompt, if they ran one at a time

    @property
    def token_count(self) -> int:
        return sum(map(len, self.output_token_ids))

    @property
    def tokens_per_second(self) -> float:
        return self.token_count / self.seconds

    @property
    def decode_seconds(self) -> float:
        return self.seconds - sum(self.first_token_seconds)


def print_timing(name: str, timing: GenerationTiming, regraft_timing: GenerationTiming | None = None) -> None:
    line = f"{name:<36}{timing.tokens_per_second:8.2f} tokens/s"
    if timing.first_token_seconds:
        decode_rate = (timing.token_count - len(timing.first_token_seconds)) / timing.decode_seconds
        line += f"   first token {statistics.median(timing.first_token_seconds):.2f} s, then {decode_rate:.2f} tokens/s"
    if regraft_timing:
        line += f"   regraft is {regraft_timing.tokens_per_second / timing.tokens_per_second:.2f}x"
    print(line, flush=True)


def load_runtime(models: Sequence[str], dtype: str = "auto", quantize: str | None = None) -> ProxyRuntime:
    return ProxyRuntime.load(Ensemble.from_names(*models), EngineConfig(dtype=dtype, device="cpu", quantize=quantize))


def create_request(runtime: ProxyRuntime, prompt: str | Conversation, token_count: int, **options) -> GenerationRequest:
    """Return a chat request that generates exactly `token_count` tokens."""
    params = SamplingParams(min_new_tokens=token_count, max_new_tokens=token_count, **options)
    return runtime.create_generation_request(runtime.ensemble.encoder.encode_chat(prompt), params)


def warm_up(runtime: ProxyRuntime) -> None:
    runtime.engine.run_requests([create_request(runtime, WARMUP_PROMPT, 8)])


def count_weight_bytes_read(runtime: ProxyRuntime) -> int:
    return sum(runner.forward_count * runner.weight_bytes for runner in runtime.runners.values())


def count_linear_flops(runtime: ProxyRuntime) -> int:
    """Return the FLOPs of the decoder layers' matrix products so far, including those for rejected drafts."""
    flop_count = 0
    for checkpoint, runner in runtime.runners.items():
        layer_parameter_count = checkpoint.count_parameters() - runner.model.get_input_embeddings().weight.numel()
        flop_count += 2 * layer_parameter_count * runner.computed_token_count
    return flop_count


def print_peak_memory(phase: str, runtime: ProxyRuntime, peak_bytes: int) -> None:
    weight_bytes = runtime.dtype.itemsize * sum(checkpoint.count_parameters() for checkpoint in runtime.runners)
    cache_bytes = sum(
        BLOCK_SIZE * len(runner.block_pool.ref_counts) * runner.bytes_per_token for runner in runtime.runners.values()
    )
    print(
        f"  peak memory {phase}: {peak_bytes / 1e9:.2f} GB, {peak_bytes / (weight_bytes + cache_bytes):.2f}x the "
        f"weights in {runtime.dtype} ({weight_bytes / 1e9:.2f} GB) plus the KV cache ({cache_bytes / 1e9:.2f} GB)",
        flush=True,
    )


def time_streams(name: str, runtime: ProxyRuntime, prompts: Sequence[str], token_count: int) -> GenerationTiming:
    """Generate for one prompt at a time, and print the speed and the rate at which decoding reads weights."""
    warm_up(runtime)
    timing = GenerationTiming()
    decode_bytes = 0
    for prompt in prompts:
        with Timer() as prefill_timer:
            request = create_request(runtime, prompt, token_count)
            runtime.engine.add_request(request)
            while not request.output_token_ids and not request.is_finished:
                runtime.engine.step()
        initial_bytes = count_weight_bytes_read(runtime)
        with Timer() as decode_timer:
            while not request.is_finished:
                runtime.engine.step()
        decode_bytes += count_weight_bytes_read(runtime) - initial_bytes
        timing.seconds += prefill_timer.seconds + decode_timer.seconds
        timing.first_token_seconds.append(prefill_timer.seconds)
        timing.output_token_ids.append(request.get_completion().token_ids)
    print_timing(name, timing)
    print(f"  decoding reads weights at {decode_bytes / timing.decode_seconds / 1e9:.1f} GB/s", flush=True)
    return timing


def time_regraft_streams(models: Sequence[str], dtype: str, prompts: list[str], token_count: int) -> GenerationTiming:
    with PeakMemory() as memory, Timer() as timer:
        runtime = load_runtime(models, dtype)
    print_peak_memory(f"while loading, which took {timer.seconds:.0f} s", runtime, memory.added_bytes)
    return time_streams("regraft", runtime, prompts, token_count)


def time_regraft_batch(
    models: Sequence[str], dtype: str, prompts: Sequence[str | Conversation], token_counts: list[int]
) -> GenerationTiming:
    flops_limit = measure_flops(dtype)
    with PeakMemory() as memory:
        runtime = load_runtime(models, dtype)
        warm_up(runtime)
        initial_flop_count = count_linear_flops(runtime)
        with Timer() as timer:
            requests = [create_request(runtime, *pair) for pair in zip(prompts, token_counts, strict=True)]
            runtime.engine.run_requests(requests)
    timing = GenerationTiming(timer.seconds, [request.output_token_ids for request in requests])
    print_timing("regraft", timing)
    flops = (count_linear_flops(runtime) - initial_flop_count) / timer.seconds
    print(f"  linear layers: {flops / 1e9:.0f} GFLOP/s, {flops / flops_limit:.0%} of {flops_limit / 1e9:.0f} GFLOP/s")
    print_peak_memory("of the whole run", runtime, memory.added_bytes)
    return timing


def time_plain_loop(
    models: Sequence[str], dtype: str, prompts: Sequence[str | Conversation], token_counts: list[int], batch_size: int
) -> GenerationTiming:
    """Run the plain loop on padded batches of the token ids that regraft gives each model."""
    ensemble = Ensemble.from_names(*models)
    eos_token_ids = sorted(ensemble.vocabulary.eos_token_ids)
    loop = PlainLoop(list(models), getattr(torch, dtype))
    list(loop.steps([ensemble.encoder.encode_chat(WARMUP_PROMPT).token_ids], eos_token_ids, [2]))
    timing = GenerationTiming()
    for batch in batched(zip(prompts, token_counts, strict=True), batch_size, strict=False):
        batch_token_counts = [token_count for _, token_count in batch]
        with Timer() as prefill_timer:
            token_ids = [ensemble.encoder.encode_chat(prompt).token_ids for prompt, _ in batch]
            steps = loop.steps(token_ids, eos_token_ids, batch_token_counts)
            first_tokens = next(steps)
        with Timer() as decode_timer:
            rows = torch.cat([first_tokens, *steps], dim=1).tolist()
        timing.seconds += prefill_timer.seconds + decode_timer.seconds
        timing.output_token_ids += [row[:count] for row, count in zip(rows, batch_token_counts, strict=True)]
        if batch_size == 1:
            timing.first_token_seconds.append(prefill_timer.seconds)
    return timing


def time_tuned_model(name: str, dtype: str, prompts: list[str], token_count: int) -> GenerationTiming:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    tokenizer = AutoTokenizer.from_pretrained(name)

    def generate_tokens(prompt: str, count: int) -> list[int]:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return model.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)[
            0, -count:
        ].tolist()

    generate_tokens(WARMUP_PROMPT, 2)
    with Timer() as timer:
        output_token_ids = [generate_tokens(prompt, token_count) for prompt in prompts]
    return GenerationTiming(timer.seconds, output_token_ids)


def compare_with_plain_loop(
    arguments: argparse.Namespace,
    regraft_timing: GenerationTiming,
    prompts: Sequence[str | Conversation],
    token_counts: list[int],
    batch_size: int,
) -> None:
    speeds = {}
    for dtype in arguments.stock_dtypes:
        timing = run_in_subprocess(time_plain_loop, arguments.models, dtype, prompts, token_counts, batch_size)
        print_timing(f"plain loop, {dtype}", timing, regraft_timing)
        output_pairs = zip(timing.output_token_ids, regraft_timing.output_token_ids, strict=True)
        equal_count = sum(expected == actual for expected, actual in output_pairs)
        print(f"  {equal_count} of {len(prompts)} completions equal regraft's")
        speeds[dtype] = timing.tokens_per_second
    if len(speeds) > 1:
        fastest_dtype = max(speeds, key=speeds.__getitem__)
        speedup = regraft_timing.tokens_per_second / speeds[fastest_dtype]
        print(f"regraft is {speedup:.2f}x the plain loop in its fastest dtype, {fastest_dtype}")


def select_prompts(arguments: argparse.Namespace) -> list[str]:
    return sample_prompts(arguments.files, arguments.skip + arguments.prompts)[arguments.skip :]


def read_few_shot_prompts(location: str, shot_count: int, prompt_count: int) -> list[Conversation]:
    """Return `prompt_count` conversations that all begin with the first `shot_count` examples of the file."""
    examples = read_examples(location, "test")[: shot_count + prompt_count]
    shot_messages = []
    for example in examples[:shot_count]:
        shot_messages.append({"role": "user", "content": example.question})
        shot_messages.append({"role": "assistant", "content": example.get_target_text("worked")})
    return [[*shot_messages, *example.messages] for example in examples[shot_count:]]


def run_stream(arguments: argparse.Namespace) -> None:
    """Time one prompt at a time against the plain loop."""
    prompts = select_prompts(arguments)
    print(f"memory bandwidth: {measure_memory_bandwidth() / 1e9:.1f} GB/s")
    timing = run_in_subprocess(time_regraft_streams, arguments.models, arguments.dtype, prompts, arguments.tokens)
    compare_with_plain_loop(arguments, timing, prompts, [arguments.tokens] * len(prompts), batch_size=1)
    if arguments.tuned_model:
        for dtype in arguments.stock_dtypes:
            tuned_timing = run_in_subprocess(time_tuned_model, arguments.tuned_model, dtype, prompts, arguments.tokens)
            print_timing(f"tuned model, {dtype}", tuned_timing, timing)


def run_batch(arguments: argparse.Namespace) -> None:
    """Time many prompts at once against the plain loop's padded batches.

    Answer lengths are drawn uniformly between an eighth of --tokens and --tokens.
    """
    if arguments.shots:
        prompts = read_few_shot_prompts(arguments.files[-1], arguments.shots, arguments.prompts)
    else:
        prompts = select_prompts(arguments)
    rng = random.Random(0)
    token_counts = [rng.randint(max(1, arguments.tokens // 8), arguments.tokens) for _ in prompts]
    print(f"{len(prompts)} prompts, {sum(token_counts)} new tokens")
    timing = run_in_subprocess(time_regraft_batch, arguments.models, arguments.dtype, prompts, token_counts)
    compare_with_plain_loop(arguments, timing, prompts, token_counts, arguments.batch_size)


def run_drafting(arguments: argparse.Namespace) -> None:
    """Time drafting when many drafts are rejected: the pair is swapped, alpha is 8 and the temperature is 1."""
    base, expert, anti_expert = arguments.models
    runtime = load_runtime([base, anti_expert, expert], arguments.dtype)
    warm_up(runtime)
    timings = {False: GenerationTiming(), True: GenerationTiming()}
    acceptance_rates = []
    for prompt in select_prompts(arguments):
        runtime.engine.run_requests([create_request(runtime, prompt, 1)])  # both runs then find the prompt cached
        for draft, timing in timings.items():
            request = create_request(runtime, prompt, arguments.tokens, alpha=8, temperature=1, seed=0, draft=draft)
            with Timer() as timer:
                runtime.engine.run_requests([request])
            timing.seconds += timer.seconds
            timing.output_token_ids.append(request.output_token_ids)
            if draft:
                acceptance_rates.append(request.acceptance.acceptance_rate)
    print_timing(f"drafting, {statistics.mean(acceptance_rates):.0%} accepted", timings[True])
    print_timing("no drafting", timings[False], timings[True])


def run_startup(arguments: argparse.Namespace) -> None:
    """Time a short `regraft proxy chat` against a script that loads the same models and runs one pass of each.

    The times are those of whole processes. The commands alternate, and the best run of each counts.
    """
    stock_commands = {
        f"transformers, {dtype}": [sys.executable, "-c", STOCK_STARTUP_SCRIPT, STARTUP_PROMPT, dtype, *arguments.models]
        for dtype in arguments.stock_dtypes
    }
    chat_command = [*REGRAFT_COMMAND, "proxy", "chat", STARTUP_PROMPT, *get_model_flags(arguments.models)]
    chat_command += ["--dtype", arguments.dtype]
    regraft_commands = {
        f"regraft, {count} new tokens": [*chat_command, f"--min-new-tokens={count}", f"--max-new-tokens={count}"]
        for count in arguments.tokens
    }
    commands = stock_commands | regraft_commands
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(arguments.repeats):
        for name, command in commands.items():
            with Timer() as timer:
                subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            seconds[name].append(timer.seconds)
    stock_seconds = min(min(seconds[name]) for name in stock_commands)
    for name, runs in seconds.items():
        ratio = min(runs) / stock_seconds
        print(f"{name:<28}{min(runs):6.1f} s   {ratio:.2f}x the fastest stock time   slowest run {max(runs):.1f} s")


def measure_architecture_speedups(model_type: str, arguments: argparse.Namespace, directory: Path) -> dict[int, float]:
    """Return the speedup over the plain loop for each batch size, from the best of three runs of each."""
    paths = [
        make_model(directory / str(index), model_type, noise_std=index / 100, hidden_size=arguments.hidden_size)
        for index in range(3)
    ]
    runtime = load_runtime(paths)
    model = ProxyModel(runtime)
    loop = PlainLoop(paths, runtime.dtype)
    eos_token_ids = sorted(runtime.ensemble.vocabulary.eos_token_ids)

    def run_plain_loop(prompts: list[str]) -> None:
        token_ids = [runtime.ensemble.encoder.encode_text(prompt).token_ids for prompt in prompts]
        list(loop.steps(token_ids, eos_token_ids, [arguments.tokens]))

    speedups = {}
    for batch_size in (1, arguments.prompts):
        prompts = [CORPUS[0][: 40 + 4 * index] for index in range(batch_size)]
        run_regraft = partial(model.generate, prompts, min_new_tokens=arguments.tokens, max_new_tokens=arguments.tokens)
        plain_seconds = min(timeit.repeat(partial(run_plain_loop, prompts), number=1, repeat=3))
        speedups[batch_size] = plain_seconds / min(timeit.repeat(run_regraft, number=1, repeat=3))
    return speedups


def run_architectures(arguments: argparse.Namespace) -> None:
    """Time the architectures that run on transformers' own cache against the plain loop.

    The models are small and random, which is the worst case for the engine's overhead.
    """
    for model_type in arguments.model_types:
        with create_work_directory() as directory:
            speedups = measure_architecture_speedups(model_type, arguments, directory)
        print(f"{model_type:<12}", *(f"batch of {size}: {speedup:.2f}x  " for size, speedup in speedups.items()))


def add_workload_arguments(parser: argparse.ArgumentParser, prompt_count: int, token_count: int) -> None:
    add_models_argument(parser)
    parser.add_argument("files", nargs="+", help="files of prompts, which are sampled in turn")
    parser.add_argument("--prompts", type=int, default=prompt_count, help="the number of prompts")
    parser.add_argument("--skip", type=int, default=0, help="skip this many prompts of the sample")
    parser.add_argument("--tokens", type=int, default=token_count, help="new tokens for each prompt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)

    stream = add_subcommand(subparsers, "stream", run_stream)
    add_workload_arguments(stream, prompt_count=10, token_count=64)
    stream.add_argument("--tuned-model", help="also time this model alone, with transformers' `generate`")

    batch = add_subcommand(subparsers, "batch", run_batch)
    add_workload_arguments(batch, prompt_count=48, token_count=64)
    batch.add_argument("--batch-size", type=int, default=16, help="of the plain loop")
    batch.add_argument("--shots", type=int, default=0, help="use only the last file, with this many shared examples")

    drafting = add_subcommand(subparsers, "drafting", run_drafting)
    add_workload_arguments(drafting, prompt_count=2, token_count=32)

    startup = add_subcommand(subparsers, "startup", run_startup)
    add_models_argument(startup)
    startup.add_argument("--tokens", type=int, nargs="+", default=[1, 16], help="new tokens of regraft's commands")
    startup.add_argument("--repeats", type=int, default=3)

    architectures = add_subcommand(subparsers, "architectures", run_architectures)
    model_types = sorted(HF_CACHE_ARCHITECTURES)
    architectures.add_argument("--model-types", nargs="+", choices=model_types, default=model_types)
    architectures.add_argument("--hidden-size", type=int, default=512)
    architectures.add_argument("--prompts", type=int, default=16, help="the size of the batch")
    architectures.add_argument("--tokens", type=int, default=24, help="new tokens for each prompt")

    for subparser in (stream, batch, drafting, startup):
        subparser.add_argument("--dtype", default="auto", help="regraft's dtype")
    dtypes = ["float32", "bfloat16"]
    for subparser, nargs in ((stream, "*"), (batch, "*"), (startup, "+")):
        subparser.add_argument(
            "--stock-dtypes", nargs=nargs, choices=dtypes, default=dtypes, help="time transformers in each of these"
        )
    run_subcommand(parser)


if __name__ == "__main__":
    main()

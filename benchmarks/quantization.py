"""Times one stream with an int8 base against llama.cpp on the tuned model, and measures the quantization error.

The error is the KL divergence of the quantized steered distribution from the bfloat16 one, along the timed answers.
The comparison with llama.cpp needs its programs and `pip install gguf`.
"""

import argparse
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import torch
from generation import add_workload_arguments, load_runtime, select_prompts, time_streams
from harness import TUNED_MODEL, create_work_directory, describe_machine, measure_memory_bandwidth
from torch import Tensor
lazy import gguf

from regraft.engine.engine import Engine
from regraft.models.checkpoint import Checkpoint
from regraft.models.fingerprint import iter_stored_tensors
from regraft.models.loader import load_inference_model
from regraft.proxy.runtime import ProxyRuntime
from regraft.runners.selector import create_model_runner

CACHE_BYTES = 2_000_000_000


def compute_logprobs(runtime: ProxyRuntime, prompts: list[str], answers: list[list[int]]) -> Tensor:
    """Return the steered log-probabilities at every position of `answers`, as [positions, vocab]."""
    logits = []
    for prompt, token_ids in zip(prompts, answers, strict=True):
        request = runtime.create_scoring_request(
            runtime.ensemble.encoder.encode_chat(prompt),
            token_ids,
            observer=lambda _, steered_logits, __: logits.append(steered_logits),
        )
        runtime.engine.run_requests([request])
    return torch.cat(logits).log_softmax(-1)


def quantize_pair(runtime: ProxyRuntime) -> ProxyRuntime:
    """Return a runtime whose expert and anti-expert are in int8 too, which no option of regraft selects."""
    runners = dict(runtime.runners)
    for checkpoint in runtime.ensemble.checkpoints[1:]:
        model = load_inference_model(checkpoint, runtime.dtype, [runtime.device], int8=True)
        runners[checkpoint] = create_model_runner(model)
    context_length = runtime.ensemble.encoder.context_length
    engine = Engine(list(runners.values()), CACHE_BYTES, runtime.engine.max_batch, context_length)
    return replace(runtime, runners=runners, engine=engine)


def write_q8_0_gguf(model_name: str, path: Path) -> None:
    """Write a Llama model's weights in Q8_0. The file has no tokenizer, so it serves only for timing."""
    checkpoint = Checkpoint(model_name)
    checkpoint.download_weights()
    config = checkpoint.config
    tensor_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for name, tensor in iter_stored_tensors(checkpoint.get_weight_files()):
        tensor_type = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(tensor.float().numpy(), tensor_type)
        writer.add_tensor(tensor_names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_bench(program_directory: Path, gguf_path: Path, *flags: object) -> float:
    """Return the seconds of the one llama-bench test that `flags` select."""
    command = [program_directory / "llama-bench", "-m", gguf_path, "-t", torch.get_num_threads(), "-r", 1, *flags]
    output = subprocess.run([*map(str, command), "-o", "json"], capture_output=True, check=True).stdout
    [result] = json.loads(output)
    return result["avg_ns"] / 1e9


def compare_with_llama_cpp(arguments: argparse.Namespace, prompt_length: int, regraft_speed: float) -> None:
    decode_count = arguments.tokens - 1
    with create_work_directory() as directory:
        paths = {name: directory / f"{name}.gguf" for name in ("Q8_0", "Q4_0")}
        write_q8_0_gguf(arguments.tuned_model, paths["Q8_0"])
        command = [arguments.llama_cpp / "llama-quantize", "--allow-requantize", paths["Q8_0"], paths["Q4_0"], "Q4_0"]
        subprocess.run(command, capture_output=True, check=True)
        for name, path in paths.items():
            prefill_seconds = time_llama_bench(arguments.llama_cpp, path, "-p", prompt_length, "-n", 0)
            decode_seconds = time_llama_bench(
                arguments.llama_cpp, path, "-p", 0, "-n", decode_count, "-d", prompt_length
            )
            speed = arguments.tokens / (prefill_seconds + decode_seconds)
            print(
                f"{f'llama.cpp, {name}':<36}{speed:8.2f} tokens/s   first token {prefill_seconds:.2f} s, then "
                f"{decode_count / decode_seconds:.2f} tokens/s   regraft is {regraft_speed / speed:.2f}x",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_arguments(parser, prompt_count=10, token_count=64)
    parser.add_argument("--quantize-pair", action="store_true", help="also run with all three models in int8")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIRECTORY", help="has llama-bench and llama-quantize")
    parser.add_argument("--tuned-model", default=TUNED_MODEL, help="the Llama model that llama.cpp runs")
    arguments = parser.parse_args()
    prompts = select_prompts(arguments)
    print(f"{describe_machine()}, memory bandwidth {measure_memory_bandwidth() / 1e9:.1f} GB/s", flush=True)

    runtime = load_runtime(arguments.models, quantize="int8")
    timing = time_streams("regraft, int8 base", runtime, prompts, arguments.tokens)
    logprobs = {"int8 base": compute_logprobs(runtime, prompts, timing.output_token_ids)}
    if arguments.quantize_pair:
        runtime = quantize_pair(runtime)
        time_streams("regraft, all three in int8", runtime, prompts, arguments.tokens)
        logprobs["all three in int8"] = compute_logprobs(runtime, prompts, timing.output_token_ids)
    prompt_lengths = [len(runtime.ensemble.encoder.encode_chat(prompt).token_ids[0]) for prompt in prompts]
    del runtime

    if arguments.llama_cpp:
        compare_with_llama_cpp(arguments, round(sum(prompt_lengths) / len(prompts)), timing.tokens_per_second)

    expected = compute_logprobs(load_runtime(arguments.models, "bfloat16"), prompts, timing.output_token_ids)
    for name, actual in logprobs.items():
        divergence = (expected.exp() * (expected - actual)).nansum(-1).mean()
        agreement = (expected.argmax(-1) == actual.argmax(-1)).float().mean()
        print(f"{name}: KL from bfloat16 {divergence:.4f}, same top token {agreement:.1%}")


if __name__ == "__main__":
    main()

"""Measures `regraft serve` on loopback: throughput, fairness among clients, stability, and the cost of a grammar."""

import argparse
import http.client
import json
import random
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import transformers
from harness import (
    REGRAFT_COMMAND,
    TESTS_DIRECTORY,
    TUNED_MODEL,
    Timer,
    add_models_argument,
    add_subcommand,
    get_model_flags,
    read_prompts,
    run_in_subprocess,
    run_server,
    run_subcommand,
)

from regraft import ProxyModel
from regraft.engine.sampling.grammar import GrammarCompiler, GrammarProcessor

sys.path.append(str(TESTS_DIRECTORY))
lazy import jsonschema
lazy from fixtures.random_schemas import make_schema
lazy from fixtures.tiny_encoders import make_classifier, make_parent
lazy from fixtures.tiny_models import make_model, make_tokenizer

CHAT_PATH = "/v1/chat/completions"
COMPLETION_PATH = "/v1/completions"
CLASSIFY_PATH = "/classify"
REQUEST_TIMEOUT = 3600
PEER_FLAGS = {
    "continuous": ["--continuous-batching", "--cb-num-blocks", "48", "--cb-max-batch-tokens", "256"],
    "plain": [],
}
CACHE_TOKENS = 16384  # of the random models, whose context is as long
PROBE_COUNT = 3  # concurrent short requests
MAX_LATENCY_RATIO = 3
MAX_HEALTH_SECONDS = 0.1


def start_request(port: int, path: str, body: dict | bytes | None = None) -> http.client.HTTPConnection:
    """Send a request, and return its connection without reading the response."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=REQUEST_TIMEOUT)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"})
    return connection


def create_chat_body(model: str, prompt: str, **fields: object) -> dict:
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **fields}


@contextmanager
def serve_random_models(hidden_size: int = 32) -> Iterator[tuple[psutil.Process, int]]:
    """Serve random two-layer models named "base" and "expert", and a classifier. Yield the process and the port."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = {"hidden_size": hidden_size, "intermediate_size": 2 * hidden_size, "max_position_embeddings": CACHE_TOKENS}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        models = [
            make_model(directory / "base", noise_std=0.01, **config),
            make_model(directory / "expert", noise_std=0.03, tokenizer=make_tokenizer(chat=True), **config),
            make_model(directory / "anti_expert", **config),
        ]
        classifier = make_classifier(directory / "classifier", make_parent(directory / "parent"))
        bytes_per_token = 3 * 2 * hidden_size * 4  # three models, two layers, float32 keys and values of half width
        flags = ["--classifier", classifier, "--dtype", "float32", f"--cache-gb={CACHE_TOKENS * bytes_per_token / 1e9}"]
        with run_server(*REGRAFT_COMMAND, "serve", *get_model_flags(models), *flags) as (process, port):
            yield psutil.Process(process.pid), port


def measure_offline_speed(models: Sequence[str], prompts: list[str], max_tokens: int, dtype: str) -> float:
    model = ProxyModel.from_pretrained(*models, dtype=dtype, device="cpu")
    model.chat("Hi", max_new_tokens=2)
    with Timer() as timer:
        completions = model.chat(prompts, max_new_tokens=max_tokens)
    return sum(len(completion.token_ids) for completion in completions) / timer.seconds


def stream_chat(port: int, model: str, max_tokens: int, prompt: str) -> tuple[int, float]:
    """Return the number of new tokens, and the seconds to the first."""
    options = {"max_tokens": max_tokens, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    start_time = time.perf_counter()
    first_token_time = None
    token_count = 0
    with closing(start_request(port, CHAT_PATH, create_chat_body(model, prompt, **options))) as connection:
        for line in connection.getresponse():
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if first_token_time is None and chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                first_token_time = time.perf_counter()
            if chunk.get("usage"):
                token_count = chunk["usage"]["completion_tokens"]
    return token_count, (first_token_time or time.perf_counter()) - start_time


def print_server_speed(label: str, port: int, model: str, prompts: list[str], max_tokens: int) -> None:
    stream_chat(port, model, 2, "Hi")
    with Timer() as timer, ThreadPoolExecutor(len(prompts)) as pool:
        token_counts, latencies = zip(*pool.map(partial(stream_chat, port, model, max_tokens), prompts), strict=True)
    median, p99 = np.percentile(latencies, [50, 99])
    speed = sum(token_counts) / timer.seconds
    print(f"{label:<32}{speed:7.2f} tokens/s   first token p50 {median:.1f} s, p99 {p99:.1f} s")


def run_throughput(arguments: argparse.Namespace) -> None:
    """New tokens a second under concurrent streaming clients, beside the same prompts offline.

    The peer is `transformers serve` (pip install "transformers[serving]"), which runs the fine-tuned model alone.
    """
    prompts = random.Random(0).sample(read_prompts(arguments.prompts), arguments.clients)
    speed = run_in_subprocess(measure_offline_speed, arguments.models, prompts, arguments.tokens, arguments.dtype)
    print(f"{'regraft, offline':<32}{speed:7.2f} tokens/s")
    flags = [*get_model_flags(arguments.models), "--dtype", arguments.dtype]
    with run_server(*REGRAFT_COMMAND, "serve", *flags) as (_, port):
        with closing(start_request(port, "/v1/models")) as connection:
            expert_name = json.load(connection.getresponse())["data"][0]["id"]
        print_server_speed("regraft serve", port, expert_name, prompts, arguments.tokens)
    peer_command = [str(Path(sys.executable).with_name("transformers")), "serve", TUNED_MODEL]
    for peer in arguments.peers:
        with run_server(*peer_command, *PEER_FLAGS[peer], "--dtype", arguments.dtype, "--device", "cpu") as (_, port):
            print_server_speed(f"transformers serve, {peer}", port, TUNED_MODEL, prompts, arguments.tokens)


@dataclass(frozen=True)
class Client:
    """Sends one request again and again, for the duration of a scenario."""

    path: str
    body: dict | bytes | None
    expected_status: int = 200
    pause_seconds: float = 0.0  # the mean time between a response and the next request
    reads_response: bool = True
    disconnect_seconds: float | None = None

    def run(self, port: int, stop_event: threading.Event, sockets: list[socket.socket], seed: int) -> list[float]:
        """Return the seconds to the first byte of each response, which in a stream is the first token."""
        rng = random.Random(seed)
        latencies = []
        while not stop_event.wait(rng.uniform(0, 2 * self.pause_seconds)):
            start_time = time.perf_counter()
            with closing(start_request(port, self.path, self.body)) as connection:
                sockets.append(connection.sock)
                if not self.reads_response:
                    stop_event.wait(self.disconnect_seconds)
                    continue
                try:
                    response = connection.getresponse()
                    response.read(1)
                    latencies.append(time.perf_counter() - start_time)
                    while response.read(1 << 20):
                        pass
                except OSError, http.client.HTTPException:
                    if stop_event.is_set():
                        break
                    raise
                if response.status != self.expected_status:
                    raise SystemExit(f"{self.path} returned status {response.status}, not {self.expected_status}.")
        return latencies


def run_scenario(port: int, probe: Client, clients: list[Client], seconds: float) -> tuple[list[float], list[float]]:
    """Return the latencies of `probe` and of /health while `clients` run."""
    health_probe = Client("/health", None, pause_seconds=0.02)
    stop_probes = threading.Event()
    stop_clients = threading.Event()
    sockets: list[socket.socket] = []
    probes = [health_probe] + [probe] * PROBE_COUNT
    with ThreadPoolExecutor(len(clients) + len(probes)) as pool:
        futures = [pool.submit(client.run, port, stop_clients, sockets, seed) for seed, client in enumerate(clients)]
        probe_futures = [pool.submit(client.run, port, stop_probes, [], seed) for seed, client in enumerate(probes)]
        try:
            time.sleep(seconds)
            stop_probes.set()
            health_latencies = probe_futures[0].result()
            probe_latencies = [latency for future in probe_futures[1:] for latency in future.result()]
        finally:
            stop_probes.set()
            stop_clients.set()
            time.sleep(0.2)  # lets the requests that are being sent register their sockets
            for client_socket in sockets:
                with suppress(OSError):  # most are closed already
                    client_socket.shutdown(socket.SHUT_RDWR)
        for future in futures:
            future.result()
    return probe_latencies, health_latencies


def create_scenarios(client_count: int) -> list[tuple[Client, dict[str, list[Client]]]]:
    """Return each probe with its scenarios by name. The first scenario has only ordinary clients."""

    def create_chat_client(token_count: int, pause_seconds: float = 0.0, **fields: object) -> Client:
        lengths = {"max_tokens": token_count, "min_tokens": token_count}
        body = create_chat_body("expert", "Why is the sky blue?", stream=True, **lengths, **fields)
        return Client(CHAT_PATH, body, pause_seconds=pause_seconds)

    prompt_token_ids = random.Random(0).choices(range(4, 300), k=2000)
    echo_body = {"model": "expert", "prompt": prompt_token_ids[:1000], "n": 128, "echo": True, "logprobs": 20}
    echo_body |= {"max_tokens": 1}
    long_lengths = dict.fromkeys(["max_tokens", "min_tokens"], CACHE_TOKENS - 2 * len(prompt_token_ids))
    long_body = {"model": "expert", "prompt": prompt_token_ids, "n": 8, **long_lengths}
    nulls_body = json.dumps({"model": "expert", "prompt": [None] * 500_000}).encode()
    heavy_clients = {
        "n=64": create_chat_client(1000, n=64),
        "too long for the cache": Client(COMPLETION_PATH, long_body),
        "n=128, echo, logprobs=20": Client(COMPLETION_PATH, echo_body),
        "the same, disconnecting": Client(COMPLETION_PATH, echo_body, reads_response=False, disconnect_seconds=1),
        "the same, never reading": Client(COMPLETION_PATH, echo_body | {"stream": True}, reads_response=False),
        "500,000 nulls": Client(COMPLETION_PATH, nulls_body, expected_status=400, pause_seconds=0.1),
    }
    ordinary_clients = [create_chat_client(48, pause_seconds=0.2)] * client_count
    generation_scenarios = {f"{client_count} chat clients": ordinary_clients}
    generation_scenarios |= {f"  + {name}": [*ordinary_clients, client] for name, client in heavy_clients.items()}

    classify_clients = [Client(CLASSIFY_PATH, {"input": [f"good w{index} " * 12 for index in range(32)]})] * 4
    huge_text_client = Client(CLASSIFY_PATH, json.dumps({"input": "good bad " * 111_111}).encode())
    classification_scenarios = {
        "4 /classify clients": classify_clients,
        "  + 4 huge texts": classify_clients + [huge_text_client] * 4,
    }
    return [
        (create_chat_client(4, pause_seconds=0.02), generation_scenarios),
        (Client(CLASSIFY_PATH, {"input": "good"}, pause_seconds=0.02), classification_scenarios),
    ]


def run_fairness(arguments: argparse.Namespace) -> None:
    """The latency of a short request and of /health, under ordinary clients and with each heavy client added.

    The short request is a chat of 4 tokens, or one word for /classify. The models are random. The exit status is 1 if
    a heavy client more than triples the p99 time to the first token, or if /health takes over 100 ms.
    """
    is_fair = True
    with serve_random_models(arguments.hidden_size) as (_, port):
        print(f"{'':<30}{'probes':>7}{'p50 ms':>8}{'p99 ms':>8}{'ratio':>7}   /health p99 ms, max ms")
        for probe, scenarios in create_scenarios(arguments.clients):
            run_scenario(port, probe, next(iter(scenarios.values())), seconds=1)  # warm-up
            baseline = None
            for name, clients in scenarios.items():
                latencies, health_latencies = run_scenario(port, probe, clients, arguments.seconds)
                median, p99 = np.percentile(latencies, [50, 99])
                baseline = baseline or p99
                print(
                    f"{name:<30}{len(latencies):7}{1000 * median:8.0f}{1000 * p99:8.0f}{p99 / baseline:7.2f}"
                    f"{1000 * np.percentile(health_latencies, 99):17.0f}{1000 * max(health_latencies):8.0f}"
                )
                is_fair &= p99 <= MAX_LATENCY_RATIO * baseline and max(health_latencies) <= MAX_HEALTH_SECONDS
    if not is_fair:
        sys.exit(1)


VALID_REQUEST_TYPES = ("chat", "stream", "schema", "completion", "echo", "classify")
INVALID_REQUEST_STATUSES = {"not JSON": 400, "unknown model": 404, "too long": 400, "extreme alpha": 400}
DISCONNECT_TYPES = ("disconnect at once", "disconnect in the stream", "disconnect in the body")


def create_soak_request(request_type: str, rng: random.Random) -> tuple[str, bytes]:
    text = " ".join(rng.choices(["the", "sky", "is", "blue", "why", "12", "é"], k=rng.randint(1, 12)))
    body = {"model": rng.choice(["base", "expert"]), "max_tokens": rng.randint(1, 16), "seed": rng.randrange(99)}
    chat_body = body | {"messages": [{"role": "user", "content": text}]}
    requests = {
        "chat": (CHAT_PATH, chat_body | {"n": rng.randint(1, 3)}),
        "stream": (CHAT_PATH, chat_body | {"stream": True}),
        "schema": (CHAT_PATH, chat_body | {"json_schema": make_schema(rng.randrange(200))}),
        "completion": (COMPLETION_PATH, body | {"prompt": [text, text[::-1]], "stop": ["e"]}),
        "echo": (COMPLETION_PATH, body | {"prompt": text, "echo": True, "logprobs": 2}),
        "classify": (CLASSIFY_PATH, {"input": [text] * rng.randint(1, 4)}),
        "unknown model": (CHAT_PATH, chat_body | {"model": "other"}),
        "too long": (COMPLETION_PATH, body | {"prompt": [5] * CACHE_TOKENS}),
        "extreme alpha": (CHAT_PATH, chat_body | {"model": "expert", "alpha": 1e39}),
    }
    long_stream = (CHAT_PATH, chat_body | {"stream": True, "max_tokens": 64, "min_tokens": 64})
    path, fields = requests.get(request_type, long_stream)
    content = json.dumps(fields).encode()
    return path, content[:-1] if request_type == "not JSON" else content


def send_soak_request(port: int, seed: int) -> tuple[str, bool]:
    """Return the request's type, and whether its response was the expected one."""
    rng = random.Random(seed)
    request_type = rng.choice([*VALID_REQUEST_TYPES * 3, *INVALID_REQUEST_STATUSES, *DISCONNECT_TYPES])
    path, body = create_soak_request(request_type, rng)
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        sent_body = body[:9] if request_type == "disconnect in the body" else body
        connection.request("POST", path, sent_body, {"Content-Length": len(body)})
        if request_type in DISCONNECT_TYPES:
            return request_type, request_type != "disconnect in the stream" or bool(connection.getresponse().readline())
        response = connection.getresponse()
        content = response.read()
    if request_type == "stream":
        is_complete = content.endswith(b"[DONE]\n\n") and b'"error"' not in content
    else:
        is_complete = ("error" in json.loads(content)) == (request_type in INVALID_REQUEST_STATUSES)
    return request_type, is_complete and response.status == INVALID_REQUEST_STATUSES.get(request_type, 200)


def run_soak(arguments: argparse.Namespace) -> None:
    """The server's memory under a seeded mix of valid requests, invalid ones and disconnects, with random models.

    The exit status is 1 if any request gets an unexpected response.
    """
    outcomes = Counter()
    chunk_size = arguments.requests // 10
    with serve_random_models() as (process, port), ThreadPoolExecutor(arguments.clients) as pool:
        for end in range(chunk_size, 10 * chunk_size + 1, chunk_size):
            outcomes.update(pool.map(partial(send_soak_request, port), range(end - chunk_size, end)))
            print(f"{end:6} requests  {process.memory_info().rss / 1e6:.1f} MB")
    for request_type in (*VALID_REQUEST_TYPES, *INVALID_REQUEST_STATUSES, *DISCONNECT_TYPES):
        print(
            f"{request_type:<26}{outcomes[request_type, True]:5} expected{outcomes[request_type, False]:5} unexpected"
        )
    if not all(is_expected for _, is_expected in outcomes):
        sys.exit(1)


def run_grammar(arguments: argparse.Namespace) -> None:
    """The CPU time of answers under random JSON schemas, beside unconstrained answers of the same lengths.

    Drafting is off, so both run the same number of passes. Compiling the schemas is included.
    """
    model = ProxyModel.from_pretrained(*arguments.models, dtype=arguments.dtype, device="cpu")
    model.chat("Hi", max_new_tokens=2, regex="Hi")  # indexes the vocabulary, as a server does when it starts
    cpu_seconds = Counter()

    def add_timer(label: str, function: Callable) -> Callable:
        def run_timed(*args: object, **kwargs: object) -> object:
            start_time = time.process_time()
            result = function(*args, **kwargs)
            cpu_seconds[label] += time.process_time() - start_time
            return result

        return run_timed

    GrammarProcessor.apply = add_timer("grammar", GrammarProcessor.apply)
    GrammarProcessor.accept_token = add_timer("grammar", GrammarProcessor.accept_token)
    GrammarCompiler.create_matcher = add_timer("grammar", GrammarCompiler.create_matcher)
    token_count = 0
    finished_count = 0
    for seed in range(arguments.schemas):
        schema = make_schema(seed)
        options = {"temperature": 0.7, "seed": seed, "draft": False}
        # The prompts differ, so that neither finds more than the chat template in the prefix cache.
        constrained = add_timer("constrained", model.chat)(
            f"A {seed}: write an example in JSON.", json_schema=schema, max_new_tokens=arguments.tokens, **options
        )
        step_count = len(constrained.token_ids) + (constrained.finish_reason == "stop")
        add_timer("unconstrained", model.chat)(
            f"B {seed}: write an example in JSON.", max_new_tokens=step_count, min_new_tokens=step_count, **options
        )
        token_count += step_count
        if constrained.finish_reason == "stop":
            jsonschema.validate(json.loads(constrained.text), schema, format_checker=jsonschema.FormatChecker())
            finished_count += 1
    print(f"{finished_count} of {arguments.schemas} answers ended normally, and all of those are valid")
    for label in ("unconstrained", "constrained", "grammar"):
        fraction = cpu_seconds[label] / cpu_seconds["unconstrained"]
        print(f"{label:<14}{1000 * cpu_seconds[label] / token_count:8.2f} CPU ms a token{fraction:8.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)

    throughput = add_subcommand(subparsers, "throughput", run_throughput)
    throughput.add_argument("prompts")
    add_models_argument(throughput)
    throughput.add_argument("--clients", type=int, default=32)
    throughput.add_argument("--tokens", type=int, default=64)
    throughput.add_argument("--dtype", default="bfloat16")
    throughput.add_argument("--peers", nargs="*", choices=PEER_FLAGS, default=list(PEER_FLAGS))

    fairness = add_subcommand(subparsers, "fairness", run_fairness)
    fairness.add_argument("--clients", type=int, default=32, help="Ordinary chat clients in each scenario.")
    fairness.add_argument("--seconds", type=float, default=12, help="Duration of each of the nine scenarios.")
    fairness.add_argument("--hidden-size", type=int, default=32, help="Of the random language models.")

    soak = add_subcommand(subparsers, "soak", run_soak)
    soak.add_argument("--requests", type=int, default=2000)
    soak.add_argument("--clients", type=int, default=32)

    grammar = add_subcommand(subparsers, "grammar", run_grammar)
    add_models_argument(grammar)
    grammar.add_argument("--schemas", type=int, default=20)
    grammar.add_argument("--tokens", type=int, default=64)
    grammar.add_argument("--dtype", default="float32")
    run_subcommand(parser)


if __name__ == "__main__":
    main()

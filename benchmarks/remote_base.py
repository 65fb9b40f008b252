"""What a remote base costs: the loss with only its top k tokens, and the calls that scoring drafts saves.

python benchmarks/remote_base.py test.jsonl --base BASE --expert EXPERT
"""

import argparse
import json
import threading
import time
from collections import Counter
from functools import cache

import torch
import torch.nn.functional as F

from regraft import ProxyModel
from regraft.proxy.dataset import read_examples
from regraft.proxy.evaluation.task import encode_target
from regraft.proxy.model import get_runtime
from regraft.runners.remote.runner import fill_omitted_logprobs
from regraft.server.app import create_app, split_runtime
from regraft.server.launcher import bind_socket, create_server


def measure_losses(model, examples):
    """Print the teacher-forced loss of the base alone, and steered with all its logits or only its top k."""
    runtime = get_runtime(model)
    loss_sums = Counter()

    def observe_logits(model_logits, _, targets):
        base, expert, anti_expert = (logits.log_softmax(1) for logits in model_logits)
        loss_sums["base"] += float(F.cross_entropy(base, targets, reduction="sum"))
        for top_k in (5, 20, 100, base.shape[1]):
            top = base.topk(top_k)
            logprobs = torch.full_like(base, -torch.inf).scatter_(1, top.indices, top.values)
            fill_omitted_logprobs(logprobs, anti_expert)
            for alpha in (0.5, 1.0):
                logits = logprobs + alpha * (expert - anti_expert)
                loss_sums[f"alpha {alpha}, k {top_k}"] += float(F.cross_entropy(logits, targets, reduction="sum"))

    targets = [encode_target(example, runtime.ensemble.protocol, runtime.ensemble) for example in examples]
    runtime.engine.run_requests([runtime.create_scoring_request(*target, 1.0, observe_logits) for target in targets])
    token_count = sum(len(target.token_ids) for target in targets)
    for name, loss_sum in sorted(loss_sums.items()):
        print(f"{name}: loss {loss_sum / token_count:.4f} over {token_count} tokens", flush=True)


def measure_drafting(url, expert, examples, latency_seconds):
    """Print calls and time with and without drafts. Responses are replayed, so that each takes `latency_seconds`."""
    model = ProxyModel.from_pretrained(url, expert, base_top_k=20, device="cpu")
    connection = get_runtime(model).ensemble.base.protocol.connection
    fetch_json = connection.fetch_json
    fetch_once = cache(lambda route, body: fetch_json(route, json.loads(body)))

    def replay_response(route, body):
        time.sleep(latency_seconds)
        return fetch_once(route, json.dumps(body))

    def generate_answers(draft):
        answers = [model.chat(example.messages, alpha=1, max_new_tokens=24, draft=draft) for example in examples]
        return sum(len(answer.token_ids) for answer in answers)

    connection.fetch_json = replay_response
    for draft in (False, True):
        generate_answers(draft)
        initial_call_count = model.base_usage.call_count
        start_time = time.perf_counter()
        start_cpu_time = time.thread_time()
        token_count = generate_answers(draft)
        print(
            f"draft={draft}: {token_count} tokens, {model.base_usage.call_count - initial_call_count} calls, "
            f"{time.perf_counter() - start_time:.1f} s, {time.thread_time() - start_cpu_time:.1f} s of local CPU time",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--base", required=True)
    parser.add_argument("--expert", required=True)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rows", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=3)
    parser.add_argument("--latency", type=float, default=0.05)
    arguments = parser.parse_args()
    examples = read_examples(arguments.data, "test")
    examples = examples[:: max(1, len(examples) // arguments.rows)][: arguments.rows]
    model = ProxyModel.from_pretrained(arguments.base, arguments.expert, dtype=arguments.dtype, device="cpu")
    measure_losses(model, examples)
    with bind_socket("127.0.0.1", 0, None) as listener:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        server = create_server(create_app(split_runtime(get_runtime(model), "base", [])))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        measure_drafting(url, arguments.expert, examples[: arguments.prompts], arguments.latency)
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    main()

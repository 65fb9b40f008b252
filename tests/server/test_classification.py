"""/classify and /overlays."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from fixtures.loopback_server import run_server

from regraft.data.columns import TextPair
from regraft.server.classification import WindowScheduler
from regraft.server.errors import APIError


def get_probabilities(response):
    return [row["probabilities"]["LABEL_1"] for row in response.json()["data"]]


def test_concurrent_requests_use_their_own_overlays(server, classifier, overlays):
    bodies = [{"input": [f"w{index} good", "bad"], "overlay": "shop" if index % 2 else None} for index in range(10)]
    with ThreadPoolExecutor(len(bodies)) as pool:
        responses = list(pool.map(lambda body: server.request("/classify", body), bodies))
    for body, response in zip(bodies, responses, strict=True):
        expected = classifier.predict_proba(body["input"], overlays.get(body["overlay"]))
        assert get_probabilities(response) == pytest.approx(expected[:, 1], abs=1e-5)


def test_long_repeated_and_paired_texts_keep_their_order(server, classifier):
    texts = ["good w1 bad " * 900, "bad", "w2 " * 50, "bad", ""]
    response = server.request("/classify", {"input": [*texts, {"text": "good", "text_pair": "bad w1"}]})
    expected = classifier.predict_proba([*texts, TextPair("good", "bad w1")])
    assert get_probabilities(response) == pytest.approx(expected[:, 1], abs=1e-5)
    assert server.request("/classify", {"input": []}).json()["data"] == []


@pytest.mark.parametrize(
    ("body", "status_code", "message"),
    [
        ({"input": "a", "overlay": "other"}, 404, "['shop']"),
        ({"input": ["a"] * 1025}, 400, "the limit is 1,024"),
        ({"input": [1]}, 400, "`input`"),
        ({"input": "\ud800"}, 400, "nicode"),
    ],
    ids=["overlay", "count", "type", "surrogate"],
)
def test_invalid_request_is_refused(body, status_code, message, server):
    response = server.request("/classify", body)
    assert response.status_code == status_code
    assert message in response.json()["error"]["message"]


def test_classifier_only_server_lists_its_overlays(classifier, overlays):
    with run_server({}, classifier, overlays) as server:
        assert [card.id for card in server.openai.models.list()] == ["shop"]
        assert server.request("/overlays").json() == {"labels": classifier.labels, "overlays": ["shop"]}


@pytest.fixture
def batches(classifier, monkeypatch):
    """The windows of each batch. A batch fails if it has an empty window."""
    recorded_batches = []
    compute_window_logits = classifier.compute_window_logits

    def record_batch(windows, overlays):
        recorded_batches.append(windows)
        if not all(windows):
            raise IndexError
        return compute_window_logits(windows, overlays)

    monkeypatch.setattr(classifier, "compute_window_logits", record_batch)
    return recorded_batches


def test_short_text_waits_for_one_batch_of_huge_texts(classifier, batches):
    huge_windows = [[5] * 32] * 1000
    short_window = [6] * 3

    async def classify():
        scheduler = WindowScheduler(classifier)
        worker = asyncio.create_task(scheduler.run_batches())
        huge_tasks = [asyncio.create_task(scheduler.compute_logits(huge_windows, None)) for _ in range(4)]
        await scheduler.compute_logits(huge_windows[:32], None)
        first_batch_index = len(batches)
        await scheduler.compute_logits([short_window], None)
        assert any(short_window in batch for batch in batches[first_batch_index : first_batch_index + 2])

        for task in huge_tasks:
            task.cancel()
        await scheduler.compute_logits(huge_windows[:2], None)
        assert len(batches[-1]) == 2  # the cancelled requests have left the queue
        worker.cancel()

    asyncio.run(classify())


def test_failing_request_does_not_fail_its_batch(classifier, batches):
    async def classify():
        scheduler = WindowScheduler(classifier)
        tasks = [asyncio.create_task(scheduler.compute_logits([window], None)) for window in ([], [5, 6])]
        worker = asyncio.create_task(scheduler.run_batches())
        results = await asyncio.gather(*tasks, return_exceptions=True)
        worker.cancel()
        return results

    error, logits = asyncio.run(classify())
    assert len(batches[0]) == 2
    assert isinstance(error, APIError)
    assert logits.shape == (1, 2)

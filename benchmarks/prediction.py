"""Times a classifier against the transformers pipeline and ONNX Runtime, on the same texts, including tokenization.

Agreement is with the pipeline's labels. Both peers truncate a long text, and regraft reads all of it. ONNX Runtime
runs float32 batches that are sorted by length, as regraft's are. It needs `pip install onnx onnxruntime`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice

import torch
from harness import CLASSIFIER_MODEL, Timer, create_work_directory, describe_machine, run_in_subprocess, sample_texts
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline
lazy import onnxruntime

from regraft import Classifier, Overlay
from regraft.training.batching import make_sorted_batches

OVERLAY_COUNT = 20
ONNX_BATCH_TOKENS = 1024

type Predictor = Callable[[list[str]], list[str]]


def load_pipeline_predictor(name: str) -> Predictor:
    classify = pipeline("text-classification", name, device="cpu")
    return lambda texts: [result["label"] for result in classify(texts, truncation=True)]


def load_onnx_predictor(name: str) -> Predictor:
    model = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    input_names = ["input_ids", "attention_mask"]
    example = tokenizer(["a", "a b c"], padding=True, return_tensors="pt")
    example_inputs = tuple(example[input_name] for input_name in input_names)
    dynamic_axes = {input_name: {0: "rows", 1: "length"} for input_name in input_names}
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = torch.get_num_threads()
    with create_work_directory() as directory:
        path = directory / "model.onnx"
        torch.onnx.export(model, example_inputs, path, input_names=input_names, dynamic_axes=dynamic_axes, dynamo=False)
        session = onnxruntime.InferenceSession(path, session_options)

    def predict_labels(texts: list[str]) -> list[str]:
        token_ids = tokenizer(texts, truncation=True)["input_ids"]
        labels = [""] * len(texts)
        for batch in make_sorted_batches(range(len(texts)), list(map(len, token_ids)), ONNX_BATCH_TOKENS):
            inputs = tokenizer.pad({"input_ids": [token_ids[index] for index in batch]}, return_tensors="np")
            logits = session.run(None, dict(inputs))[0]
            for index, class_index in zip(batch, logits.argmax(-1), strict=True):
                labels[index] = model.config.id2label[class_index]
        return labels

    return predict_labels


def load_regraft_predictor(name: str, quantize: str | None = None, overlay_path: str | None = None) -> Predictor:
    """With `overlay_path`, consecutive texts get different copies of that overlay."""
    classifier = Classifier.from_pretrained(name, device="cpu", quantize=quantize)
    if not overlay_path:
        return classifier.predict
    overlays = [Overlay.from_pretrained(overlay_path) for _ in range(OVERLAY_COUNT)]
    for overlay in overlays:
        classifier.prepare_overlay(overlay)
    return lambda texts: classifier.predict(texts, list(islice(cycle(overlays), len(texts))))


def time_predictor(load_predictor: Callable[[str], Predictor], name: str, texts: list[str]) -> tuple[float, list[str]]:
    """Return the seconds for `texts` after a warm-up, and their labels."""
    predict_labels = load_predictor(name)
    predict_labels(texts[:2])
    with Timer() as timer:
        labels = predict_labels(texts)
    return timer.seconds, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts")
    parser.add_argument("--classifier", default=CLASSIFIER_MODEL)
    parser.add_argument("--overlay", help=f"also time {OVERLAY_COUNT} copies of this overlay, mixed in each batch")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--onnx", action="store_true", help="also time ONNX Runtime")
    arguments = parser.parse_args()
    texts = sample_texts(arguments.texts, arguments.rows)
    loaders = {
        "pipeline": load_pipeline_predictor,
        "regraft": load_regraft_predictor,
        "regraft, int8": partial(load_regraft_predictor, quantize="int8"),
    }
    if arguments.overlay:
        loaders[f"regraft, {OVERLAY_COUNT} overlays"] = partial(load_regraft_predictor, overlay_path=arguments.overlay)
    if arguments.onnx:
        loaders["ONNX Runtime"] = load_onnx_predictor

    print(describe_machine())
    results = {}
    for name, load_predictor in loaders.items():
        results[name] = run_in_subprocess(time_predictor, load_predictor, arguments.classifier, texts)
        seconds, labels = results[name]
        pipeline_seconds, pipeline_labels = results["pipeline"]
        agreement = sum(actual == expected for actual, expected in zip(labels, pipeline_labels, strict=True)) / len(
            texts
        )
        speedup = pipeline_seconds / seconds
        print(f"{name:<22}{len(texts) / seconds:7.1f} texts/s  {speedup:5.2f}x  agreement {agreement:.1%}", flush=True)


if __name__ == "__main__":
    main()

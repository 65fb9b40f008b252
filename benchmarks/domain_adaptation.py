"""Measures what `adapt` gains with its defaults, where it must do no harm, and what it costs.

DATA holds sentiment140/sample20k.csv, reviews/DOMAIN/, tweeteval_sentiment/, tweeteval_emotion/, goemotions/,
ag_news/ and nl2bash/. Classifiers, model outputs and results are kept in --work, so an interrupted run resumes, and
each pool's logits and embeddings are computed once. Times are CPU seconds of this process.
"""

import argparse
import codecs
import csv
import json
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import torch
from harness import describe_machine
from transformers import pipeline

from regraft import Classifier, Overlay, adapt, train_classifier
from regraft.data.texts import read_texts
from regraft.devices.capabilities import supports_int8
from regraft.domain.self_training.config import DEFAULT_TEACHER
from regraft.domain.teachers.base import Precision, Teacher, TeacherOutputs
from regraft.domain.teachers.feature_cache import FeatureCache
from regraft.domain.teachers.loading import load_teacher
from regraft.storage.result_cache import open_result_cache

DISTILBERT = "distilbert/distilbert-base-uncased"
SST2 = f"{DISTILBERT}-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_OPTIONS = {"learning_rate": 1e-4, "epochs": 2}
REVIEW_DOMAINS = ("electronics", "kitchen", "music", "toys", "video")
LABELED_ROW_COUNT = 50
NLI_POOL_SIZE = 600
NLI_TEST_SIZE = 500

type Rows = list[tuple[str, str]]  # text and label


@dataclass(frozen=True)
class Case:
    """A classifier, the rows whose texts it adapts to, and the test rows.

    With `class_prior`, the pool is sampled to it, and accuracy is each class's recall weighted by it. It is not passed
    to `adapt`. `baseline` returns the results of another method on the same case.
    """

    classifier: str
    pool: Rows
    test: Rows
    class_prior: dict[str, float] | None = None
    options: dict[str, object] = field(default_factory=dict)
    baseline: Callable[[Case], dict[str, float]] | None = None
    is_timed: bool = False


class NoiseTeacher(Teacher):
    """Returns random scores and features."""

    name = "noise"

    def compute_outputs(self, texts, class_descriptions, cache):
        rng = np.random.default_rng(0)
        return TeacherOutputs(
            rng.normal(size=(len(texts), len(class_descriptions))), rng.normal(size=(len(texts), 384))
        )


class CipherTeacher(Teacher):
    """The default encoder on ROT13 texts, which stand for a language that it doesn't know."""

    name = "cipher"

    def compute_outputs(self, texts, class_descriptions, cache):
        device = torch.device("cpu")
        encoder = load_teacher(DEFAULT_TEACHER, Precision(device, torch.float32, supports_int8(device)))
        return encoder.compute_outputs([codecs.encode(text, "rot13") for text in texts], class_descriptions, cache)


class CaseBuilder:
    """Builds the cases, and trains each source classifier when a case first needs it."""

    def __init__(self, data_directory: Path, work_directory: Path, nli_model: str) -> None:
        self._data_directory = data_directory
        self._work_directory = work_directory
        self._nli_model = nli_model

    def list_cases(self) -> dict[str, Callable[[], Case]]:
        """Return a function that builds each case, by the case's name."""
        tweeteval = self.build_tweeteval_case
        emotion = self.build_emotion_case
        news = self.build_news_case
        cases = {f"reviews/{domain}": partial(self.build_review_case, domain) for domain in REVIEW_DOMAINS}
        return cases | {
            "shift/tweeteval": lambda: replace(tweeteval(), is_timed=True),
            "shift/sentiment140": self.build_sentiment140_case,
            "shift/emotion": emotion,
            "shift/news": news,
            "harm/85-negative": lambda: replace(tweeteval(), class_prior={"negative": 0.85, "positive": 0.15}),
            "harm/85-positive": lambda: replace(tweeteval(), class_prior={"negative": 0.15, "positive": 0.85}),
            "harm/85-one-topic": lambda: replace(
                news(), class_prior={"Sci/Tech": 17, "Business": 1, "Sports": 1, "World": 1}
            ),
            "harm/missing-class": lambda: replace(news(), class_prior={"Sci/Tech": 1, "Business": 1, "World": 1}),
            "harm/no-shift": partial(news, use_titles=True),
            "harm/in-domain": self.build_in_domain_case,
            "harm/many-classes": self.build_many_class_case,
            "harm/noise-teacher": lambda: replace(tweeteval(), options={"teacher": NoiseTeacher()}),
            "harm/cipher-teacher": lambda: replace(emotion(), options={"teacher": CipherTeacher()}),
            "labeled/emotion": lambda: self.add_labeled_rows(emotion()),
            "labeled/tweeteval": lambda: self.add_labeled_rows(tweeteval()),
            "labeled/tweeteval-no-teacher": lambda: self.add_labeled_rows(tweeteval(), teacher="none"),
            "nli/tweeteval": lambda: self.add_nli_teacher(tweeteval()),
            "nli/sentiment140": lambda: self.add_nli_teacher(self.build_sentiment140_case()),
            "no-teacher/kitchen": lambda: replace(self.build_review_case("kitchen"), options={"teacher": "none"}),
        }

    def build_review_case(self, domain: str) -> Case:
        """DistilBERT after one epoch on 20,000 tweets, on one domain's Amazon reviews."""
        tweets = self.read_rows("sentiment140/sample20k.csv")
        classifier = self.get_classifier("tweets", tweets, DISTILBERT, learning_rate=5e-5, epochs=1)
        return Case(
            classifier, self.read_rows(f"reviews/{domain}/train.csv"), self.read_rows(f"reviews/{domain}/test.csv")
        )

    def build_tweeteval_case(self) -> Case:
        """The public SST-2 classifier on TweetEval sentiment."""
        return Case(
            SST2, self.read_rows("tweeteval_sentiment/train.csv"), self.read_rows("tweeteval_sentiment/test.csv")
        )

    def build_sentiment140_case(self) -> Case:
        """The public SST-2 classifier on 2,000 tweets of Sentiment140, tested on 1,000 others."""
        tweets = self.read_rows("sentiment140/sample20k.csv")
        return Case(SST2, tweets[:2000], tweets[2000:3000])

    def build_emotion_case(self) -> Case:
        """MiniLM trained on GoEmotions, on TweetEval emotion."""
        classifier = self.get_classifier("goemotions", self.read_rows("goemotions/train.csv"), MINILM, **MINILM_OPTIONS)
        return Case(
            classifier, self.read_rows("tweeteval_emotion/train.csv"), self.read_rows("tweeteval_emotion/test.csv")
        )

    def build_news_case(self, use_titles: bool = False) -> Case:
        """MiniLM trained on 3,000 AG News titles, on the descriptions of 1,500 other items, tested on 1,000 more."""
        class_names = (self._data_directory / "ag_news/classes.txt").read_text().split()
        with (self._data_directory / "ag_news/test.csv").open(encoding="utf-8") as file:
            items = list(csv.reader(file))
        random.Random(0).shuffle(items)
        titles = [(title, class_names[int(number) - 1]) for number, title, _ in items]
        descriptions = [(description, class_names[int(number) - 1]) for number, _, description in items]
        target_rows = titles if use_titles else descriptions
        classifier = self.get_classifier("titles", titles[:3000], MINILM, **MINILM_OPTIONS)
        return Case(classifier, target_rows[3000:4500], target_rows[4500:5500])

    def build_in_domain_case(self) -> Case:
        """MiniLM trained on half of TweetEval emotion's training rows, on the other half."""
        rows = self.read_rows("tweeteval_emotion/train.csv")
        classifier = self.get_classifier("emotion", rows[:1000], MINILM, learning_rate=2e-4, epochs=3)
        return Case(classifier, rows[1000:], self.read_rows("tweeteval_emotion/test.csv"))

    def build_many_class_case(self) -> Case:
        """MiniLM trained to name the first utility of an NL2Bash request, among 30, on other requests."""
        lines = [line for name in ("train", "test") for line in (self._data_directory / f"nl2bash/{name}.jsonl").open()]
        rows = [(record["question"], record["answer"].split()[0]) for record in map(json.loads, lines)]
        utility_counts = Counter(utility for _, utility in rows if utility != "find")  # find is most of the rows
        utilities = {utility for utility, _ in utility_counts.most_common(30)}
        rows = [row for row in rows if row[1] in utilities]
        third = len(rows) // 3
        classifier = self.get_classifier("utilities", rows[:third], MINILM, learning_rate=4e-4, epochs=8, batch_rows=16)
        return Case(classifier, rows[third : 2 * third], rows[2 * third :])

    def add_labeled_rows(self, case: Case, **options: object) -> Case:
        """Give `adapt` the labels of 50 random rows of the pool, and compare it with fine-tuning on those."""
        rows = random.Random(0).sample(case.pool, LABELED_ROW_COUNT)

        def measure_fine_tuning(case: Case) -> dict[str, float]:
            name = f"{Path(case.classifier).name}-fine-tuned"
            directory = self.get_classifier(name, rows, case.classifier, validation=0, epochs=8, learning_rate=5e-5)
            classifier = Classifier.from_pretrained(directory)
            predictions = predict_cached(classifier, case.test, self._work_directory)
            return {"fine_tuned_accuracy": compute_accuracy(case, predictions)}

        return replace(case, options={"labeled": to_records(rows), **options}, baseline=measure_fine_tuning)

    def add_nli_teacher(self, case: Case) -> Case:
        """Use only the NLI model as the teacher, and compare with the transformers zero-shot pipeline on it."""

        def measure_zero_shot(case: Case) -> dict[str, float]:
            zero_shot = pipeline("zero-shot-classification", self._nli_model, device="cpu", dtype="float32")
            texts = [text for text, _ in case.test]
            order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
            class_names = sorted({label for _, label in case.test})
            start_time = time.process_time()
            outputs = zero_shot([texts[index] for index in order], class_names, batch_size=16)
            seconds = time.process_time() - start_time
            predictions = [output["labels"][0] for _, output in sorted(zip(order, outputs, strict=True))]
            return {
                "zero_shot_accuracy": compute_accuracy(case, predictions),
                "zero_shot_texts_per_second": len(texts) / seconds,
            }

        return replace(
            case,
            pool=case.pool[:NLI_POOL_SIZE],
            test=case.test[:NLI_TEST_SIZE],
            options={"teacher": self._nli_model},
            baseline=measure_zero_shot,
        )

    def read_rows(self, name: str) -> Rows:
        return [tuple(record.values) for record in read_texts(self._data_directory / name, "train", labeled=True)]

    def get_classifier(self, name: str, rows: Rows, model: str, **options: object) -> str:
        directory = self._work_directory / "classifiers" / name
        if not directory.exists():
            train_classifier(to_records(rows), model, directory, **options)
        return str(directory)


def to_records(rows: Rows) -> list[dict[str, str]]:
    return [{"text": text, "label": label} for text, label in rows]


def sample_pool(case: Case) -> list[str]:
    """Return the pool's texts: all, or the largest seeded sample that has the case's class prior."""
    if case.class_prior is None:
        return [text for text, _ in case.pool]
    rows = random.Random(0).sample(case.pool, len(case.pool))
    texts_by_label = {label: [text for text, row_label in rows if row_label == label] for label in case.class_prior}
    scale = min(len(texts_by_label[label]) / weight for label, weight in case.class_prior.items())
    return [text for label, weight in case.class_prior.items() for text in texts_by_label[label][: int(scale * weight)]]


def compute_accuracy(case: Case, predictions: Sequence[str]) -> float:
    labels = [label for _, label in case.test]
    label_counts = Counter(labels)
    pairs = zip(labels, predictions, strict=True)
    correct_counts = Counter(label for label, prediction in pairs if prediction.lower() == label.lower())
    weights = case.class_prior or label_counts
    weighted_recall = sum(weight * correct_counts[label] / label_counts[label] for label, weight in weights.items())
    return weighted_recall / sum(weights.values())


def predict_cached(classifier: Classifier, rows: Rows, work_directory: Path) -> list[str]:
    with open_result_cache(work_directory / "test-logits.sqlite") as result_cache:
        texts = [text for text, _ in rows]
        logits = FeatureCache(result_cache).get_rows(classifier.fingerprint, texts, classifier.logits, "Predicting")
    return [classifier.labels[index] for index in logits.argmax(1)]


def time_prediction(classifier: Classifier, texts: list[str], overlay: Overlay | None) -> tuple[list[str], float]:
    start_time = time.process_time()
    predictions = classifier.predict(texts, overlay)
    return predictions, time.process_time() - start_time


def measure_case(case: Case, work_directory: Path, overlay_directory: Path) -> dict[str, object]:
    """Adapt, and return the results. A timed case uses no cached outputs."""
    classifier = Classifier.from_pretrained(case.classifier)
    texts = sample_pool(case)
    test_texts = [text for text, _ in case.test]
    feature_cache = None if case.is_timed else work_directory / "features.sqlite"
    start_time = time.process_time()
    overlay = adapt(classifier, texts, feature_cache=feature_cache, **case.options)
    adaptation_seconds = time.process_time() - start_time
    overlay.save_pretrained(overlay_directory, overwrite=True)

    accuracy = compute_accuracy(case, predict_cached(classifier, case.test, work_directory))
    result = overlay.teaching.to_dict() | {"before": accuracy, "after": accuracy}
    if not overlay.teaching.declined:
        predictions, seconds = time_prediction(classifier, test_texts, overlay)
        result["after"] = compute_accuracy(case, predictions)
        result["texts_per_second"] = len(test_texts) / seconds
        result["overlay_megabytes"] = sum(file.stat().st_size for file in overlay_directory.iterdir()) / 1e6
    if case.is_timed:
        _, pass_seconds = time_prediction(classifier, texts, None)
        result["adaptation_seconds"] = adaptation_seconds
        result["adaptation_passes"] = adaptation_seconds / pass_seconds
        result["texts_per_second_without_overlay"] = len(texts) / pass_seconds
    return result | (case.baseline(case) if case.baseline else {})


def format_result(name: str, result: dict[str, object]) -> str:
    gain = 100 * (result["after"] - result["before"])
    line = f"{name:<30}{result['texts']:5} texts  {result['before']:.3f} to {result['after']:.3f}  {gain:+5.1f} points"
    if result["declined"]:
        return f"{line}  skipped: {result['declined']}"
    hidden_keys = {"texts", "before", "after", "declined", "shares", "by_sentences", "teachers"}
    details = {key: value for key, value in result.items() if key not in hidden_keys} | result["teachers"]
    return f"{line}  " + ", ".join(f"{key} {value:.3g}" for key, value in details.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("cases", nargs="*", default=["*"], help="name patterns, such as 'reviews/*'; by default all")
    parser.add_argument("--work", type=Path, default=Path("runs/domain-adaptation"))
    parser.add_argument("--nli-model", default="MoritzLaurer/deberta-v3-xsmall-zeroshot-v1.1-all-33")
    arguments = parser.parse_args()
    cases = CaseBuilder(arguments.data, arguments.work, arguments.nli_model).list_cases()
    names = dict.fromkeys(name for pattern in arguments.cases for name in cases if fnmatch(name, pattern))
    if not names:
        parser.error(f"no case matches; the cases are {', '.join(cases)}")

    print(describe_machine())
    review_gains = []
    for name in names:
        result_path = arguments.work / "results" / f"{name}.json"
        if not result_path.exists():
            result_path.parent.mkdir(parents=True, exist_ok=True)
            result = measure_case(cases[name](), arguments.work, arguments.work / "overlays" / name)
            result_path.write_text(json.dumps(result))
        result = json.loads(result_path.read_text())
        print(format_result(name, result), flush=True)
        if name.startswith("reviews/"):
            review_gains.append(100 * (result["after"] - result["before"]))
    if len(review_gains) == len(REVIEW_DOMAINS):
        print(f"Mean gain on the review domains: {np.mean(review_gains):.1f} points")


if __name__ == "__main__":
    main()

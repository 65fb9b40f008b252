"""Adapt a model without retraining it: train a small piece apart, then graft it on."""

from regraft.errors import RegraftError

# Lazy, so that the command line starts without torch.
lazy from regraft.data.source import Source
lazy from regraft.domain.adapt import adapt, adapt_all
lazy from regraft.domain.audit import Audit, AuditResult, audit_overlay
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.domain.classifier.training import (
    ClassifierTrainingConfig,
    ClassifierTrainingOptions,
    ClassifierTrainResult,
    train_classifier,
)
lazy from regraft.domain.evaluation import ClassifierEvaluation, evaluate_classifier
lazy from regraft.domain.explanation import OverlayExplanation, explain_overlay
lazy from regraft.domain.overlay.merge import merge
lazy from regraft.domain.overlay.model import Overlay
lazy from regraft.domain.self_training.config import AdaptConfig, AdaptOptions
lazy from regraft.domain.self_training.report import SelfTrainingReport
lazy from regraft.domain.teachers.base import Teacher, TeacherOutputs
lazy from regraft.engine.config import EngineConfig
lazy from regraft.engine.outputs import Completion, RequestOutput, Score
lazy from regraft.engine.sampling_params import SamplingOptions, SamplingParams
lazy from regraft.engine.stream import CompletionStream
lazy from regraft.proxy.ensemble import Ensemble
lazy from regraft.proxy.evaluation.calibration import Calibration, calibrate
lazy from regraft.proxy.evaluation.config import (
    CalibrationConfig,
    CalibrationOptions,
    EvalConfig,
    EvalOptions,
    MetricFunction,
)
lazy from regraft.proxy.evaluation.evaluate import Evaluation, evaluate
lazy from regraft.proxy.explanation import Explanation, explain
lazy from regraft.proxy.model import ChatOptions, ProxyModel, ScoreOptions
lazy from regraft.proxy.recipe import Recipe
lazy from regraft.proxy.training.config import ExpertTrainingConfig, ExpertTrainingOptions
lazy from regraft.proxy.training.expert import ExpertTrainResult, train_expert
lazy from regraft.training.config import TrainingConfig
lazy from regraft.training.trainer import TrainResult

__all__ = [
    "AdaptConfig",
    "AdaptOptions",
    "Audit",
    "AuditResult",
    "Calibration",
    "CalibrationConfig",
    "CalibrationOptions",
    "ChatOptions",
    "Classifier",
    "ClassifierEvaluation",
    "ClassifierTrainResult",
    "ClassifierTrainingConfig",
    "ClassifierTrainingOptions",
    "Completion",
    "CompletionStream",
    "EngineConfig",
    "Ensemble",
    "EvalConfig",
    "EvalOptions",
    "Evaluation",
    "ExpertTrainResult",
    "ExpertTrainingConfig",
    "ExpertTrainingOptions",
    "Explanation",
    "MetricFunction",
    "Overlay",
    "OverlayExplanation",
    "ProxyModel",
    "Recipe",
    "RegraftError",
    "RequestOutput",
    "SamplingOptions",
    "SamplingParams",
    "Score",
    "ScoreOptions",
    "SelfTrainingReport",
    "Source",
    "Teacher",
    "TeacherOutputs",
    "TrainResult",
    "TrainingConfig",
    "adapt",
    "adapt_all",
    "audit_overlay",
    "calibrate",
    "evaluate",
    "evaluate_classifier",
    "explain",
    "explain_overlay",
    "merge",
    "train_classifier",
    "train_expert",
]

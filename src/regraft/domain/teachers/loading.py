"""Creates the teacher for a model name or a URL."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from huggingface_hub import try_to_load_from_cache

from regraft.domain.self_training.config import DEFAULT_TEACHER, DEFAULT_TEACHER_MEGABYTES, NO_TEACHER
from regraft.domain.teachers.base import Precision, Teacher
from regraft.domain.teachers.encoder import EncoderTeacher
from regraft.domain.teachers.language_model import LanguageModelTeacher
from regraft.domain.teachers.nli import NLITeacher
from regraft.domain.teachers.remote import RemoteTeacher
from regraft.errors import RegraftError
from regraft.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def load_teachers(
    teachers: Sequence[str | Teacher] | None, precision: Precision, remote_model_name: str | None = None
) -> list[Teacher]:
    """Load `teachers`, or the default teacher for None. Only the default teacher may fail without an error."""
    if teachers is None:
        return _load_default_teacher(precision)
    return [
        teacher if isinstance(teacher, Teacher) else load_teacher(teacher, precision, remote_model_name)
        for teacher in teachers
        if teacher != NO_TEACHER
    ]


def load_teacher(name: str, precision: Precision, remote_model_name: str | None = None) -> Teacher:
    """Return the teacher for an OpenAI-compatible URL, a hub name or a directory. Its files determine its type."""
    if name.lower().startswith(("http://", "https://")):
        return RemoteTeacher(name, remote_model_name)
    checkpoint = Checkpoint(name)
    if (checkpoint.directory / "modules.json").exists():  # sentence-transformers, whatever the architecture
        return EncoderTeacher(checkpoint, precision)
    architectures = checkpoint.config.architectures or []
    if any(architecture.endswith("ForSequenceClassification") for architecture in architectures):
        return NLITeacher(checkpoint, precision)
    if any(
        architecture.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
        for architecture in architectures
    ):
        return LanguageModelTeacher(checkpoint, replace(precision, int8=False))
    return EncoderTeacher(checkpoint, precision)


def _load_default_teacher(precision: Precision) -> list[Teacher]:
    if not isinstance(try_to_load_from_cache(DEFAULT_TEACHER, "model.safetensors"), str):
        log.warning(
            'Downloading the default teacher, %s (%d MB). `teacher="none"` adapts without it.',
            DEFAULT_TEACHER,
            DEFAULT_TEACHER_MEGABYTES,
        )
    try:
        return [load_teacher(DEFAULT_TEACHER, precision)]
    except RegraftError as error:
        log.warning("Continuing without the default teacher, which can't be loaded. %s", error)
        return []

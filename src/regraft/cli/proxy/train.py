"""`regraft proxy train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli.groups import ConfigFlags
from regraft.cli.options import TRAINING_FLAG_NAMES, FileOptions, Json, Overwrite, unescape_text
from regraft.cli.printing import print_json, print_report
from regraft.cli.proxy.options import (
    AnswerColumn,
    BaseModelName,
    BaseTokenizer,
    BaseTopK,
    PromptColumn,
    parse_template_kwargs,
)
from regraft.proxy.training.config import ExpertTrainingConfig, ExpertTrainingOptions
lazy from regraft.proxy.training.expert import train_expert
lazy from regraft.report.calibration import describe_calibration
lazy from regraft.report.training import describe_training

ExpertTrainingFlags = Annotated[
    ExpertTrainingOptions,
    ConfigFlags(
        ExpertTrainingConfig,
        flag_names=TRAINING_FLAG_NAMES,
        metavars={"lora": "RANK", "chat_template_kwargs": "JSON"},
        types={"chat_template_kwargs": str},
        converters={"template": unescape_text, "chat_template_kwargs": parse_template_kwargs},
    ),
]


def run(
    options: ExpertTrainingFlags,
    file_options: FileOptions,
    data: Annotated[str, Argument(help="Prompts with answers, or conversations: a file or a hub data set.")],
    model: Annotated[str, Option(help="The small model to fine-tune.")],
    output: Annotated[Path, Option(help="The expert's directory. An interrupted run resumes.")],
    base: Annotated[
        str | None, Option(help="Train against this large model's logits, and then calibrate for it.")
    ] = None,
    base_model: BaseModelName = None,
    base_tokenizer: BaseTokenizer = None,
    base_top_k: BaseTopK = None,
    revision: Annotated[str | None, Option(help="The hub revision of --model.")] = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Fine-tune a small model into an expert."""
    source = file_options.to_source(data, prompt=prompt_column, answer=answer_column)
    result = train_expert(
        source,
        model,
        output,
        base=base,
        base_model=base_model,
        base_tokenizer=base_tokenizer,
        base_top_k=base_top_k,
        revision=revision,
        overwrite=overwrite,
        **options,
    )
    calibration = result.calibration
    if as_json:
        print_json({"output": str(output), **result.to_dict(), "calibration": calibration and calibration.to_dict()})
        return
    print_report(describe_training(result))
    if calibration:
        print_report("", *describe_calibration(calibration, is_saved=True), "")
    print_report(f"Saved. Use it with --expert {output}")

"""`regraft domain study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from regraft.cli.options import Device, Dtype, Json, Overwrite
from regraft.cli.printing import print_json, print_report
lazy from regraft.data.writer import to_json
lazy from regraft.domain.study import Study
lazy from regraft.domain.study_config import StudyConfig
lazy from regraft.report.study import describe_study, render_study_markdown, render_study_page
lazy from regraft.storage.outputs import OutputFile


def run(
    config: Annotated[Path, Argument(help="A TOML file.")],
    data: Annotated[
        Path | None, Option(help="The base directory of the paths in CONFIG. Default: the directory of CONFIG.")
    ] = None,
    output: Annotated[
        Path | None, Option(help="The directory for reports and cached work. Default: runs/CONFIG.")
    ] = None,
    overwrite: Overwrite = False,
    dtype: Dtype = "auto",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Evaluate three classifiers with each method on each target domain. An interrupted run resumes."""
    output_directory = output or Path("runs", config.stem)
    study_config = StudyConfig.from_file(config)
    study = Study(study_config, data or config.parent, output_directory / "work", dtype, device)
    inputs = [config, *study.sources]
    json_output = OutputFile(output_directory / "results.json", overwrite=overwrite, inputs=inputs)
    table_output = OutputFile(output_directory / "table.md", overwrite=overwrite, inputs=inputs)
    page_output = OutputFile(output_directory / "report.html", overwrite=overwrite, inputs=inputs)
    with json_output:  # its lock excludes a second run on the same work directory
        result = study.run()
        json_output.write_text(to_json(result.to_dict()))
        table_output.write_text(render_study_markdown(result))
        page_output.write_text(render_study_page(result))
    if as_json:
        print_json(result.to_dict())
    else:
        print_report(describe_study(result))

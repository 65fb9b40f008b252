"""`regraft domain merge`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from regraft.cli.domain.options import OverlayOptions
from regraft.cli.options import Overwrite
from regraft.errors import RegraftError
lazy from regraft.domain.overlay.merge import merge


def run(
    overlay_options: OverlayOptions,
    output: Annotated[Path, Option(help="The directory for the merged classifier.")],
    overwrite: Overwrite = False,
) -> None:
    """Merge an overlay into its classifier's weights, and save a standard transformers model."""
    overlay = overlay_options.load_overlay()
    if overlay is None:
        raise RegraftError("domain merge requires --overlay.")
    merge(overlay_options.classifier, overlay, output, overwrite)
    print(f"Saved {output}. It loads in transformers, without regraft.")

"""`regraft proxy generate`."""

import logging
from typing import Annotated

from typer import Argument

from regraft.cli.proxy.completion import CompletionOptions
from regraft.cli.proxy.options import EngineOptions, ModelOptions, load_model
from regraft.errors import RegraftError
lazy from regraft.proxy.batch_inference import PromptTable

logger = logging.getLogger(__name__)


def run(
    model_options: ModelOptions,
    options: CompletionOptions,
    engine_options: EngineOptions,
    prompt: Annotated[str | None, Argument(help="The text to continue.")] = None,
) -> None:
    """Continue a text, or every prompt in a file."""
    options.check_arguments(prompt)
    if prompt is None and options.input is None:
        raise RegraftError("Give a prompt, or a file of prompts with --input.")
    ensemble = model_options.create_ensemble()
    is_chat = bool(model_options.template or model_options.chat_template_kwargs)
    if prompt is None:
        table = PromptTable(options.get_source(), is_chat=is_chat or any(ensemble.encoder.get_explicit_templates()))
        options.complete_file(table, ensemble, engine_options.to_config())
        return
    model_input = [{"role": "user", "content": prompt}] if is_chat else prompt
    ensemble.encoder.encode(model_input)  # an invalid prompt fails before the weights load
    model = load_model(ensemble, engine_options)
    completion = options.print_stream(model.stream(model_input, **options.sampling_options))
    if not completion.text.strip() and ensemble.experts and not is_chat:
        logger.info("The completion is empty. An expert tuned on questions needs its prompt format: use `proxy chat`.")

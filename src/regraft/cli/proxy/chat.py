"""`regraft proxy chat`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Annotated

from typer import Argument, Option

from regraft.cli.messages import print_message
from regraft.cli.options import unescape_text
from regraft.cli.proxy.completion import CompletionOptions
from regraft.cli.proxy.options import EngineOptions, ModelOptions, ToolsOption, load_model, parse_tools
from regraft.errors import RegraftError
from regraft.tokenization.conversation import Conversation, Message
lazy from regraft.proxy.batch_inference import PromptTable

_EXIT_COMMANDS = ("/exit", "/quit")


def run(
    model_options: ModelOptions,
    options: CompletionOptions,
    engine_options: EngineOptions,
    question: Annotated[str | None, Argument(help="Answer this and exit. Without it, a conversation starts.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    prefill: Annotated[str | None, Option(help="Begin each reply with this text, and print its continuation.")] = None,
    tools: ToolsOption = None,
) -> None:
    """Chat with the steered model. Each model receives the prompt format that it was trained on."""
    options.check_arguments(question)
    tool_definitions = parse_tools(tools)
    prefill = unescape_text(prefill or "")
    ensemble = model_options.create_ensemble()
    if options.input is not None:
        table = PromptTable(options.get_source(), is_chat=True, system=system, tools=tool_definitions, prefill=prefill)
        options.complete_file(table, ensemble, engine_options.to_config())
        return
    if question is None and engine_options.to_config().tensor_parallel:
        raise RegraftError("With --tensor-parallel, give a question or --input: the ranks can't share stdin.")
    system_messages = [{"role": "system", "content": system}] if system else []
    prefill_messages = [{"role": "assistant", "content": prefill}] if prefill else []
    first_messages = [*system_messages, {"role": "user", "content": "Hello" if question is None else question}]
    ensemble.encoder.encode_chat([*first_messages, *prefill_messages], tools=tool_definitions)  # fails before loading
    model = load_model(ensemble, engine_options)

    def print_reply(messages: Conversation) -> Message:
        stream = model.stream([*messages, *prefill_messages], tools=tool_definitions, **options.sampling_options)
        with closing(stream):
            completion = options.print_stream(stream)
        content = completion.text if completion.reasoning_content else prefill + completion.text
        return {"role": "assistant", "content": content, "reasoning_content": completion.reasoning_content}

    if question is None:
        _run_conversation(system_messages, print_reply)
    else:
        print_reply(first_messages)


def _run_conversation(system_messages: Conversation, print_reply: Callable[[Conversation], Message]) -> None:
    """Reply to each line of stdin. Earlier turns are in the prefix cache, so they are not computed again."""
    history = system_messages
    for line in _iter_input_lines():
        if line == "/reset":
            history = system_messages
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            history = [*messages, print_reply(messages)]
        except (RegraftError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            print_message(f"\n{str(error) or 'Interrupted.'} That turn is discarded; /reset clears the history.")


def _iter_input_lines() -> Iterator[str]:
    """Yield the nonempty lines of stdin, until its end or an exit command."""
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (adds line editing and a history to input())
        print_message("Ctrl-C interrupts a reply, /reset clears the history, and /exit or Ctrl-D exits.")
    input_prompt = "\n> " if is_interactive and sys.stdout.isatty() else ""
    while True:
        try:
            line = input(input_prompt).strip()
        except EOFError:
            return
        if line in _EXIT_COMMANDS:
            return
        if line:
            yield line

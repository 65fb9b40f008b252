"""`regraft demo`: one example of proxy tuning and one of domain adaptation."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from typer import Argument, Option

from regraft.cli.demo import domain, proxy
from regraft.cli.options import Json
from regraft.cli.printing import print_json, print_report
from regraft.cli.proxy.options import EngineOptions


def run(
    engine_options: EngineOptions,
    question: Annotated[str | None, Argument(help="Run only the proxy example, with this question.")] = None,
    only: Annotated[Literal["proxy", "domain"] | None, Option(help="Run only one of the examples.")] = None,
    base: Annotated[str, Option(help="The large untuned model.")] = proxy.BASE,
    expert: Annotated[str, Option(help="The small tuned model. It must record its parent.")] = proxy.EXPERT,
    max_new_tokens: Annotated[int | None, Option(help="Maximum number of tokens in each answer.")] = None,
    classifier: Annotated[str, Option(help="A classifier with the labels negative and positive.")] = domain.CLASSIFIER,
    as_json: Json = False,
) -> None:
    """Answer a question with and without proxy tuning, then adapt a classifier to a new domain."""
    if only is None and (question is not None or (base, expert) != (proxy.BASE, proxy.EXPERT)):
        only = "proxy"
    prompt = proxy.QUESTION if question is None else question
    examples: dict[str, Callable[[], tuple[dict[str, object], Sequence[object]]]] = {
        "proxy": lambda: proxy.run_demo(prompt, base, expert, max_new_tokens, engine_options),
        "domain": lambda: domain.run_demo(classifier, engine_options),
    }
    all_fields: dict[str, object] = {}
    for name in [only] if only else examples:
        fields, report = examples[name]()
        all_fields |= fields
        if not as_json:
            print_report(*report)
    if as_json:
        print_json(all_fields)

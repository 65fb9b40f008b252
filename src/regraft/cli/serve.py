"""`regraft serve`."""

import gc
import logging
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from regraft.api_client import is_url
from regraft.cli.options import unescape_text
from regraft.cli.proxy.options import (
    Alphas,
    AntiExperts,
    BaseModelName,
    BaseTokenizer,
    BaseTopK,
    ChatTemplateKwargs,
    EngineOptions,
    TemplateOption,
    parse_template_kwargs,
)
from regraft.errors import RegraftError, import_extra
lazy from regraft.devices.allocator import limit_kernel_caches
lazy from regraft.domain.classifier.model import Classifier
lazy from regraft.domain.overlay.model import Overlay
lazy from regraft.proxy.ensemble import Ensemble
lazy from regraft.proxy.runtime import ProxyRuntime
lazy from regraft.runners.remote.checkpoint import RemoteOptions
lazy from regraft.server.app import create_app, split_runtime
lazy from regraft.server.launcher import bind_socket, create_server

logger = logging.getLogger(__name__)

# The event loop waits this long for the GIL after each socket call while a worker is busy. The default is 5 ms.
_GIL_SWITCH_SECONDS = 0.0005


def run(
    engine_options: EngineOptions,
    base: Annotated[str | None, Option(help="The base model or its URL. It is also served alone, unsteered.")] = None,
    expert: Annotated[
        list[str] | None, Option(help="An expert, or NAME=EXPERT, to serve as a model. May be repeated.")
    ] = None,
    anti_expert: AntiExperts = None,
    alpha: Alphas = None,
    template: TemplateOption = None,
    chat_template_kwargs: ChatTemplateKwargs = None,
    base_model: BaseModelName = None,
    base_tokenizer: BaseTokenizer = None,
    base_top_k: BaseTopK = None,
    classifier: Annotated[str | None, Option(help="A sequence classifier, for /classify.")] = None,
    overlay: Annotated[
        list[str] | None, Option(help="An overlay's directory, or NAME=DIRECTORY. May be repeated.")
    ] = None,
    host: Annotated[str, Option(help="The address to listen on. Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on; 0 selects a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="REGRAFT_API_KEY", help="The bearer token that clients must send.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, Option(help="An origin whose pages may call the API from a browser. May be repeated.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, help="Maximum number of waiting and running sequences. More get status 429.")
    ] = 1024,
) -> None:
    """Serve proxy-tuned models through OpenAI's API, a classifier with its overlays, and a playground."""
    if (expert and not base) or (overlay and not classifier) or not (base or classifier):
        raise RegraftError("Give --base with any experts, or --classifier with any overlays, or both.")
    config = engine_options.to_config()
    if config.tensor_parallel:
        raise RegraftError("serve does not support --tensor-parallel. Use a --device such as base=cuda:0+cuda:1.")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "server")
    template_kwargs = parse_template_kwargs(chat_template_kwargs)
    cors_origins = [parse_origin(origin) for origin in cors_origin or []]

    limit_kernel_caches()
    with bind_socket(host, port, api_key) as listener:
        overlay_directories = parse_named_locations(overlay or [])
        overlays = {name: Overlay.from_pretrained(directory) for name, directory in overlay_directories.items()}
        loaded_classifier = None
        if classifier:
            loaded_classifier = Classifier.from_pretrained(
                classifier,
                dtype=config.dtype,
                device=engine_options.get_classifier_device(),
                quantize=config.quantize,
            )
        runtimes = {}
        if base:
            [(base_name, base_location)] = parse_named_locations([base]).items()
            expert_locations = parse_named_locations(expert or [], reserved_names=[base_name])
            template = template and unescape_text(template)
            ensemble = Ensemble.from_names(
                base_location,
                list(expert_locations.values()),
                anti_expert,
                alpha or None,
                template,
                chat_template_kwargs=template_kwargs,
                remote_options=RemoteOptions(base_model, base_tokenizer, base_top_k),
            )
            runtime = ProxyRuntime.load(ensemble, config)
            runtimes = split_runtime(runtime, base_name, list(expert_locations))
        app = create_app(
            runtimes, loaded_classifier, overlays, api_key=api_key, cors_origins=cors_origins, max_queue=max_queue
        )
        gc.freeze()  # a full collection over the objects of torch and transformers would stall every request
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)

        listener.listen()
        served_names = [*runtimes, "/classify"] if classifier else list(runtimes)
        url_host = f"[{host}]" if ":" in host else host
        logger.info("Serving %s at http://%s:%d", ", ".join(served_names), url_host, listener.getsockname()[1])
        create_server(app).run([listener])


def parse_named_locations(entries: Sequence[str], reserved_names: Collection[str] = ()) -> dict[str, str]:
    """Return locations by name. An entry is NAME=LOCATION, or a location named for its hub name or its directory."""
    locations: dict[str, str] = {}
    for entry in entries:
        directory = Path(entry).expanduser()
        name = entry
        location = entry
        if is_url(entry):
            name = "base"  # clients must not learn the URL
        elif directory.is_dir():
            name = directory.resolve().name
        elif re.match(r"[\w./-]+=", entry):
            name, location = entry.split("=", 1)
        if name in locations or name in reserved_names:
            raise RegraftError(f"Two models would be named {name!r}. Name one of them, as in other={location}.")
        locations[name] = location
    return locations


def parse_origin(origin: str) -> str:
    """Return `origin` as a browser sends it: in lower case, with no final slash."""
    origin = origin.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
        raise RegraftError(f"`cors_origin` is {origin!r}. Give a scheme and a host, as in https://app.example.com.")
    return origin

"""/v1/models."""

import time
from collections.abc import Iterable, Mapping

from fastapi import APIRouter

from regraft.proxy.ensemble import Ensemble
from regraft.proxy.runtime import ProxyRuntime
from regraft.server.errors import APIError
from regraft.server.protocol import ModelCard, ModelList


def create_models_router(runtimes: Mapping[str, ProxyRuntime], overlay_names: Iterable[str]) -> APIRouter:
    """List `runtimes` or, if there are none, the overlays. Chat clients offer every listed id as a language model."""
    created = int(time.time())
    cards = {name: _create_card(name, runtime.ensemble, created) for name, runtime in runtimes.items()}
    if not runtimes:
        cards = {name: _create_card(name, None, created) for name in overlay_names}
    router = APIRouter(prefix="/v1")

    @router.get("/models")
    async def list_models() -> ModelList:
        """List each expert and the base. A server that has only a classifier lists its overlays."""
        return ModelList(object="list", data=list(cards.values()))

    @router.get("/models/{name:path}")
    async def retrieve_model(name: str) -> ModelCard:
        """Describe one model."""
        if name not in cards:
            raise APIError(f"The model {name!r} isn't loaded. Loaded models: {list(cards)}.", 404, "model_not_found")
        return cards[name]

    return router


def _create_card(name: str, ensemble: Ensemble | None, created: int) -> ModelCard:
    """`ensemble` is None for an overlay."""
    card = ModelCard(id=name, object="model", created=created, owned_by="regraft", type="overlay")
    if ensemble:
        card["type"] = "expert" if ensemble.pairs else "base"
        if ensemble.pairs and ensemble.recipe is None:
            card["alpha"] = ensemble.alpha[0]
    return card

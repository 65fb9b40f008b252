"""Locates the embedding block of a model of any architecture."""

from torch import nn

from regraft.models.checkpoint import Model

INPUT_EMBEDDINGS = "words"


def get_input_embedding_modules(model: Model) -> list[nn.Module]:
    """Return the modules that look up input embeddings. An encoder and a decoder each have one, with a tied weight."""
    input_embeddings = model.get_input_embeddings()
    if not model.config.is_encoder_decoder:
        return [input_embeddings]
    return [
        module
        for module in model.modules()
        if isinstance(module, nn.Embedding) and module.weight is input_embeddings.weight
    ]


def get_embedding_block(model: Model) -> dict[str, nn.Parameter]:
    """Return the weights of the embedding block, under names that a classifier shares with its parent.

    The input embeddings have the key `INPUT_EMBEDDINGS`. The block is the module that contains them. If that module
    also contains the transformer layers, as in GPT-2, the block is only its embedding tables.
    """
    base_model = model.base_model
    input_embeddings = model.get_input_embeddings()
    embeddings_name = next(name for name, module in base_model.named_modules() if module is input_embeddings)
    container = base_model.get_submodule(embeddings_name.rpartition(".")[0])
    contains_layers = any(isinstance(module, nn.ModuleList) for module in container.modules())

    weights = {INPUT_EMBEDDINGS: input_embeddings.weight}
    for child_name, child in container.named_children():
        if contains_layers and not isinstance(child, nn.Embedding):
            continue
        for name, weight in child.named_parameters(prefix=child_name):
            if weight is not input_embeddings.weight:
                weights[name] = weight
    return weights

"""How an engine's models are loaded and how much they may run at once."""

from typing import Literal

from pydantic import Field

from regraft.config import BaseConfig

BackendName = Literal["auto", "triton", "varlen", "sdpa", "hf_cache"]


class EngineConfig(BaseConfig):
    """Precision, devices and limits of an engine. The fields are keyword options of `ProxyModel.from_pretrained`."""

    dtype: str = Field("auto", description="auto, float32, bfloat16 or float16.")
    device: str = Field(
        "auto", description="auto, cpu, cuda:N or mps; or by role, as in base=cuda:0+cuda:1,expert=cuda:2."
    )
    quantize: Literal["int8"] | None = Field(None, description="Quantize the base: faster on a CPU, and less exact.")
    cache_gb: float | None = Field(None, gt=0, description="Maximum KV cache size; by default half the free memory.")
    max_batch: int | None = Field(None, ge=1, le=4096, description="Maximum number of sequences that run at once.")
    tensor_parallel: bool = Field(False, description="Under torchrun, shard the base's layers across all ranks.")
    backend: BackendName = Field("auto", description="Force an attention backend; by default the fastest that works.")

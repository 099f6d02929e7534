"""What the stock constructor gives no way to set."""

from typing import Any

import llama_cpp

from pykls.exact.device import ExactDevice

# With any other values, llama.cpp would keep some nodes for other devices. Fused attention shows
# us the mask, and so which cells count.
EXACT_ARGUMENTS = {
    "n_gpu_layers": -1,
    "split_mode": llama_cpp.LLAMA_SPLIT_MODE_LAYER,
    "tensor_split": None,
    "offload_kqv": True,
    "flash_attn": True,
}


class ConstructorHooks(llama_cpp.Llama):
    """Steps into the stock constructor, which has no hooks, as it sets three attributes."""

    _avoid_amx = False
    _device: ExactDevice | None = None  # exact mode's

    @property
    def model_params(self) -> llama_cpp.llama_model_params:
        return self._model_params

    @model_params.setter
    def model_params(self, params: llama_cpp.llama_model_params) -> None:
        if self._avoid_amx:
            params.use_extra_bufts = False
        if self._device:
            self._device.claim_model(params)
        self._model_params = params

    @property
    def context_params(self) -> llama_cpp.llama_context_params:
        return self._context_params

    @context_params.setter
    def context_params(self, params: llama_cpp.llama_context_params) -> None:
        if self._device:
            self._device.claim_context(params)
        self._context_params = params

    @property
    def _lora_adapter(self) -> Any:
        return self._adapter

    @_lora_adapter.setter
    def _lora_adapter(self, adapter: Any) -> None:
        # The stock check misses a null pointer, and goes on to use it.
        if adapter is not None and not adapter:
            raise ValueError(f"{self.lora_path} is not a LoRA adapter for this model")
        self._adapter = adapter

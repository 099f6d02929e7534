"""A model for `chat` and `serve`: its engine, its template, and what its answers have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pykls.backend.adapters import Adapter
from pykls.backend.devices import arithmetic_of
from pykls.backend.hparams import check_hparams
from pykls.backend.limits import (
    CACHE_TYPES,
    check_cache_types,
    position_limit,
    reads_both_ways,
    trained_context,
)
from pykls.backend.model import MEAN_POOLING, Model, Placement
from pykls.chat.adapters import active_adapters
from pykls.chat.assembly import assemble
from pykls.chat.defaults import CONTEXT, FLASH_ATTN
from pykls.chat.template import (
    ChatTemplate,
    Prompt,
    template_of,
    template_variables,
    thinking_switch,
    tool_template_of,
)
from pykls.engine.drafter import NgramDrafter
from pykls.engine.engine import CACHE_MIB, Engine
from pykls.engine.guard_config import GuardConfig
from pykls.engine.request import Request
from pykls.engine.side_questions import SideQuestions
from pykls.engine.slot import Slot
from pykls.exact.coverage import check_covered
from pykls.exact.device import choose_device
from pykls.gguf.header import is_quantized
from pykls.gguf.shards import ModelFile
from pykls.guard.early_exit import Budget, ReasoningBudget
from pykls.guard.settings import Guard
from pykls.sampling.params import SamplingParams

# No vocabulary packs ordinary text this tightly, so a longer message is refused untokenized.
MOST_CHARS_PER_TOKEN = 32

BATCH, CACHE_TYPE = 512, "f16"
# A CPU is hardly faster with more prompt tokens in a step, and everyone waits for that step.
_CPU_PREFILL_TOKENS = (128, 32)


@dataclass(frozen=True)
class ModelSettings:
    n_ctx: int | None = None  # 0 for the model's own
    n_gpu_layers: int | None = None  # as many as fit
    rpc: Sequence[str] = ()
    devices: Sequence[str] = ()  # by default, llama.cpp's choice
    tensor_split: tuple[float, ...] = ()
    n_cpu_moe: int = 0
    placement: Placement = field(default_factory=Placement)  # which `load` derives
    n_batch: int | None = None
    n_ubatch: int = BATCH
    type_k: str = CACHE_TYPE
    type_v: str = CACHE_TYPE
    n_threads: int | None = None
    n_parallel: int = 1
    cache_mib: int = CACHE_MIB
    flash_attn: str = FLASH_ATTN
    exact: bool | None = False  # with None, `load` chooses
    speculate: bool | None = None  # in exact mode
    embeddings: bool = False
    kls: bool = True
    guard: Guard = field(default_factory=Guard)
    budget: ReasoningBudget = field(default_factory=ReasoningBudget)
    template: tuple[str, str] | None = None  # its source and its name, in place of the file's
    chat_template_kwargs: Mapping[str, Any] | None = None
    adapters: Sequence[Adapter] = ()

    def context_for(self, file: ModelFile) -> int:
        """Or 0, if the file does not tell its own."""
        return min(CONTEXT, trained_context(file)) if self.n_ctx is None else self.n_ctx

    @property
    def cache_types(self) -> dict[str, Any]:
        return {"type_k": CACHE_TYPES[self.type_k], "type_v": CACHE_TYPES[self.type_v]}

    def chat_context(self, file: ModelFile, n_ctx: int, sequences: int) -> dict[str, Any]:
        """Arguments of `Model.new_context`."""
        check_cache_types(self.cache_types, file)
        batch = self.n_batch or max(BATCH, self.n_ubatch)
        at_once = min(batch, self.n_ubatch)
        if reads_both_ways({}, file):  # llama.cpp can neither split such a batch nor bound it
            batch = at_once = max(min(at_once, n_ctx or BATCH), sequences)
        batch = max(batch, sequences)  # llama.cpp aborts unless each has room for one output
        sizes = {"n_ctx": n_ctx, "n_batch": batch, "n_ubatch": at_once, "n_seq_max": sequences}
        # Checkpoints stand in for the full cache of a sliding window.
        return sizes | self.cache_types | {"kv_unified": True, "swa_full": False}

    def embedding_context(self, file: ModelFile) -> dict[str, Any] | None:
        if not self.embeddings:
            return None
        batch = min(self.n_ctx or CONTEXT, trained_context(file), position_limit(file))
        pooling = file.setting("pooling_type") or MEAN_POOLING  # which needs a text in one batch
        pooled = {"n_ctx": batch, "n_batch": batch, "embeddings": True, "pooling_type": pooling}
        return pooled | self.cache_types


class ChatModel:
    def __init__(self, file: ModelFile, settings: ModelSettings) -> None:
        self.file, self.settings = file, settings
        self.is_exact = bool(settings.exact)
        self.variables = template_variables(settings.chat_template_kwargs)
        self.adapters = active_adapters(file, settings.adapters, self.is_exact)
        check_hparams(file)
        if self.is_exact:
            check_covered(file, {"embedding": settings.embeddings} | settings.cache_types)
        layers = settings.n_gpu_layers or 0
        device = choose_device(layers, file) if self.is_exact else None
        self._model = Model(file.path, layers, device, settings.placement)
        try:
            self._set_up(on_gpu=layers != 0)
        except BaseException:
            self.close()
            raise

    def _set_up(self, on_gpu: bool) -> None:
        file, settings, model = self.file, self.settings, self._model
        self.vocab = model.vocab
        for adapter in self.adapters:
            model.add_adapter(adapter)
        source, origin = settings.template or (template_of(file), f"of {file.path}")
        tool_source = "" if settings.template else tool_template_of(file)
        self.template = ChatTemplate(source, self.vocab, origin, tool_source)
        asker = SideQuestions(self.template.side_question) if source else None
        guard = GuardConfig(settings.guard, self.template.delimiters, settings.budget, asker)
        obstacle = None if self.is_exact else "needs exact mode, which --exact turns on"
        if self.adapters:
            obstacle = "cannot vouch for a LoRA adapter, which is no part of the model's file"
        in_use = arithmetic_of(on_gpu, self.is_exact)
        self.kls, self.guard, self.receipts = assemble(
            file, self.vocab.n_tokens, in_use, settings.kls, guard, bool(self.adapters), obstacle
        )

        n_ctx = settings.context_for(file) or model.n_ctx_train
        n_slots, flash_attn = settings.n_parallel, settings.flash_attn
        # Without it, a hybrid model's slots are too costly to park, and values cannot be quantized.
        type_v = CACHE_TYPES[settings.type_v]
        needs_it = (model.is_recurrent and n_slots > 1) or is_quantized(type_v)
        if flash_attn == "auto" and not on_gpu and not needs_it:
            flash_attn = "off"  # with which a CPU decodes faster
        shared: dict[str, Any] = {"n_threads": settings.n_threads, "flash_attn": flash_attn}
        has_spare = n_slots > 1 and not model.is_recurrent
        context = model.new_context(
            **settings.chat_context(file, n_ctx, n_slots + has_spare), **shared
        )
        context.spare_sequence = n_slots if has_spare else None
        self.n_ctx = context.n_ctx = min(context.n_ctx, position_limit(file))
        slots = [Slot(context, seq_id) for seq_id in range(n_slots)]
        prefill = None if on_gpu or n_slots == 1 else _CPU_PREFILL_TOKENS
        self.engine = Engine(context, slots, settings.cache_mib, prefill)
        pooled = settings.embedding_context(file)
        self.embedder = model.new_context(**pooled, **shared) if pooled else None

    def try_out(self) -> None:
        """Before any request. Exact mode refuses some graphs only as they run."""
        if (context := self.engine.context).can_generate:
            context.decode([(0, 0, 0, True)])
            context.clear()
        if self.embedder:
            self.embedder.embed([0])

    @property
    def kernels(self) -> str:
        """In words, for the user."""
        return "exact mode" if self.is_exact else "stock kernels"

    @property
    def is_guarded(self) -> bool:
        return bool(self.guard.guard)

    @is_guarded.setter
    def is_guarded(self, is_on: bool) -> None:
        self.guard = replace(self.guard, guard=is_on and self.settings.guard)

    def think(self, tokens: Budget) -> None:
        """For so many tokens from now on, whatever the template would do."""
        self.variables |= thinking_switch(tokens != 0)
        self.guard = replace(self.guard, budget=replace(self.guard.budget, tokens=tokens))

    def chat_prompt(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] = {},
        **options: bool,
    ) -> Prompt:
        """Control tokens in the messages, tools and variables are read as text."""
        messages, tools, given = self.template.as_text([[*messages], [*tools], {**variables}])
        return self.template.for_request(messages, tools, self.variables | given, **options)

    def request(self, prompt: Sequence[int], sampling: SamplingParams, **others: Any) -> Request:
        if suppressed := dict.fromkeys(self.vocab.suppressed, -math.inf):
            sampling = replace(sampling, logit_bias={**sampling.logit_bias, **suppressed})
        speculate = others.pop("speculate", self.settings.speculate)
        if self.is_exact if speculate is None else speculate:
            others["drafter"] = NgramDrafter(self.vocab.is_eog)
        request = Request(prompt, sampling, others.pop("guard", self.guard), self.kls, **others)
        if request.receipt:
            self.receipts.check(request, self.n_ctx)
        return request

    def close(self) -> None:
        self._model.close()

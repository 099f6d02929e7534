"""A call's sampling settings, and llama.cpp's own samplers for them."""

import ctypes
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import llama_cpp
from llama_cpp.llama_grammar import LlamaGrammar

from pykls._checks import INT32_MAX, check_integer, check_number
from pykls._native import Handle, ffi, lib
from pykls.backend import binding as _upstream

_MIROSTAT_SAMPLE = 100
_KEEP_AT_LEAST = 1


class Sampler:
    """Owns one llama_sampler."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer
        address = ctypes.cast(pointer, ctypes.c_void_p).value
        self.handle: Handle = ffi.cast("pykls_llama_sampler *", address)
        weakref.finalize(self, llama_cpp.llama_sampler_free, pointer).atexit = False

    @classmethod
    def of_ours(cls, handle: Handle) -> "Sampler":
        if handle == ffi.NULL:
            raise MemoryError("pykls could not allocate its sampler")
        return cls(
            ctypes.cast(int(ffi.cast("uintptr_t", handle)), llama_cpp.llama_sampler_p_ctypes)
        )

    def clone(self) -> "Sampler":
        return Sampler(llama_cpp.llama_sampler_clone(self.pointer))


def new_chain(members: Sequence[Any] = ()) -> Any:
    """A llama.cpp chain, which owns its members."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for member in members:
        llama_cpp.llama_sampler_chain_add(chain, member)
    return chain


@dataclass(frozen=True)
class SamplingParams:
    """How one token is picked from the candidates. The names are those of `Llama.generate`."""

    temp: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float = 1.0
    mirostat_mode: int = 0
    mirostat_tau: float = 0.0
    mirostat_eta: float = 0.0

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "SamplingParams":
        values = {each.name: arguments[each.name] for each in fields(cls)}
        # llama-cpp-python lets any value through where it does not use it.
        unused = set(values) - {"temp"}
        if _not_nan("temperature", values["temp"]) > 0:
            if values["mirostat_mode"] in (1, 2):
                unused -= {"mirostat_mode", "mirostat_tau", "mirostat_eta"}
            else:
                unused -= {"top_k", "top_p", "min_p", "typical_p"}
                check_integer("top_k", values["top_k"], -INT32_MAX)
        for name in values.keys() - unused:
            _not_nan(name, values[name])
        return cls(**values | dict.fromkeys(unused, 0))

    @property
    def is_greedy(self) -> bool:
        return self.temp == 0

    @property
    def candidates_needed(self) -> int:
        """How many of the best candidates decide the pick, or 0 if all may."""
        if self.is_greedy:
            return 1
        return 0 if self.temp < 0 or self.mirostat_mode else max(self.top_k, 0)

    def build(self, seed: int, n_vocab: int, exact: bool = False) -> Sampler:
        """The same samplers, in the same order, as llama-cpp-python's; or ours for exact mode."""
        if exact and not self.is_greedy:
            integers = {"top_k": int(self.top_k), "mirostat_mode": int(self.mirostat_mode)}
            settings = ffi.new("pykls_picking *", asdict(self) | integers)
            return Sampler.of_ours(lib.pykls_picker_new(_upstream.HOST, settings, seed))
        tau, eta = self.mirostat_tau, self.mirostat_eta
        if self.is_greedy:
            members = [llama_cpp.llama_sampler_init_greedy()]
        elif self.temp < 0:
            members = [llama_cpp.llama_sampler_init_dist(seed)]
        elif self.mirostat_mode == 1:
            members = [
                llama_cpp.llama_sampler_init_mirostat(n_vocab, seed, tau, eta, _MIROSTAT_SAMPLE)
            ]
        elif self.mirostat_mode == 2:
            members = [llama_cpp.llama_sampler_init_mirostat_v2(seed, tau, eta)]
        else:
            members = [
                llama_cpp.llama_sampler_init_top_k(self.top_k),
                llama_cpp.llama_sampler_init_typical(self.typical_p, _KEEP_AT_LEAST),
                llama_cpp.llama_sampler_init_top_p(self.top_p, _KEEP_AT_LEAST),
                llama_cpp.llama_sampler_init_min_p(self.min_p, _KEEP_AT_LEAST),
                llama_cpp.llama_sampler_init_temp(self.temp),
                llama_cpp.llama_sampler_init_dist(seed),
            ]
        return Sampler(new_chain(members))


@dataclass(frozen=True)
class Constraints:
    """What changes logits before the pick. All of its state follows from the accepted tokens."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    penalty_window: int = 0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    grammar: LlamaGrammar | None = None

    def build(self, n_vocab: int, vocab: Any, exact: bool = False) -> list[Sampler]:
        """Only the samplers that have an effect."""
        samplers = []
        if self.logit_bias:
            samplers.append(self._bias(n_vocab))
        repeat, frequency, presence = (
            _not_nan(name, getattr(self, name))
            for name in ("repeat_penalty", "frequency_penalty", "presence_penalty")
        )
        # Applied apart, the last two leave a compiler no sum of products to fuse.
        apart = [(repeat, frequency, 0.0), (1.0, 0.0, presence)]
        samplers += [
            Sampler(llama_cpp.llama_sampler_init_penalties(n_vocab, self.penalty_window, *each))
            for each in (apart if exact else [(repeat, frequency, presence)])
            if self.penalty_window > 0 and each != (1, 0, 0)
        ]
        if self.grammar is not None:
            samplers.append(grammar_sampler(self.grammar, vocab))
        return samplers

    def _bias(self, n_vocab: int) -> Sampler:
        biases = {
            check_integer("a token in logit_bias", int(token), 0, n_vocab - 1): _not_nan(
                f"logit_bias[{token}]", float(bias)
            )
            for token, bias in self.logit_bias.items()
        }
        entries: Any = (llama_cpp.llama_logit_bias * len(biases))(
            *(llama_cpp.llama_logit_bias(*entry) for entry in biases.items())
        )
        return Sampler(llama_cpp.llama_sampler_init_logit_bias(n_vocab, len(biases), entries))


def grammar_sampler(grammar: LlamaGrammar, vocab: Any) -> Sampler:
    with _upstream.quiet_log():
        pointer = llama_cpp.llama_sampler_init_grammar(vocab, *_upstream.grammar_source(grammar))
    if not pointer:
        raise ValueError(f"the grammar is not valid{_upstream.logged_cause()}")
    return Sampler(pointer)


def _not_nan(name: str, value: object) -> float:
    return check_number(name, value, -math.inf, math.inf)

"""llama.cpp's samplers and grammars."""

import ctypes
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import llama_cpp

from pykls._native import Handle, ffi
from pykls.backend.log import logged_cause, quiet_log
from pykls.backend.vocab import Vocab

RANDOM_SEED = llama_cpp.LLAMA_DEFAULT_SEED  # llama.cpp's sign for none


def _handle(pointer: Any) -> Handle:
    return ffi.cast("pykls_llama_sampler *", ctypes.cast(pointer, ctypes.c_void_p).value)


def _new_chain(members: Sequence[Any]) -> Any:
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for member in members:
        llama_cpp.llama_sampler_chain_add(chain, member)
    return chain


class Sampler:
    """Owns one llama_sampler."""

    def __init__(self, pointer: Any) -> None:
        self.pointer, self.handle = pointer, _handle(pointer)
        weakref.finalize(self, llama_cpp.llama_sampler_free, pointer).atexit = False

    @classmethod
    def builtin(cls, **members: tuple[Any, ...]) -> "Sampler":
        """A chain, of the arguments for each llama_sampler_init_NAME."""
        made = (getattr(llama_cpp, f"llama_sampler_init_{name}") for name in members)
        return cls(
            _new_chain([new(*each) for new, each in zip(made, members.values(), strict=True)])
        )

    @classmethod
    def logit_bias(cls, n_vocab: int, biases: Mapping[int, float]) -> "Sampler":
        entries = (llama_cpp.llama_logit_bias(*entry) for entry in biases.items())
        array = (llama_cpp.llama_logit_bias * len(biases))(*entries)
        return cls.builtin(logit_bias=(n_vocab, len(biases), array))

    @classmethod
    def dry(cls, vocab: Vocab, numbers: Sequence[float], breakers: Sequence[str]) -> "Sampler":
        breakers = [each for each in breakers if each]
        texts = (ctypes.c_char_p * len(breakers))(*(each.encode() for each in breakers))
        return cls.builtin(dry=(vocab.pointer, *numbers, texts, len(breakers)))

    @classmethod
    def grammar(cls, vocab: Vocab, text: str, root: str) -> "Sampler":
        with quiet_log():
            pointer = llama_cpp.llama_sampler_init_grammar(
                vocab.pointer, text.encode(), root.encode()
            )
        if not pointer:
            raise ValueError(f"the grammar is not valid{logged_cause()}")
        return cls(pointer)

    @classmethod
    def of_ours(cls, handle: Handle) -> "Sampler":
        if handle == ffi.NULL:
            raise MemoryError("pykls could not allocate its sampler")
        return cls(
            ctypes.cast(int(ffi.cast("uintptr_t", handle)), llama_cpp.llama_sampler_p_ctypes)
        )

    def clone(self) -> "Sampler":
        return Sampler(llama_cpp.llama_sampler_clone(self.pointer))

    def reset(self) -> None:
        llama_cpp.llama_sampler_reset(self.pointer)


class SamplerChain:
    """A llama.cpp chain that only borrows its members, so that they can be replaced."""

    def __init__(self, members: Sequence[Sampler]) -> None:
        self._members = list(members)
        self.pointer: Any = _new_chain([member.pointer for member in members])
        self.handle = _handle(self.pointer)
        weakref.finalize(self, self._free, self.pointer, self._members).atexit = False

    def replace_last(self, member: Sampler) -> None:
        llama_cpp.llama_sampler_chain_remove(self.pointer, len(self._members) - 1)
        self._members[-1] = member
        llama_cpp.llama_sampler_chain_add(self.pointer, member.pointer)

    @staticmethod
    def _free(pointer: Any, _members_kept_alive: object) -> None:
        while llama_cpp.llama_sampler_chain_n(pointer):
            llama_cpp.llama_sampler_chain_remove(pointer, 0)
        llama_cpp.llama_sampler_free(pointer)

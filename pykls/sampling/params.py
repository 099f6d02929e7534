"""How an answer's tokens are picked, and llama.cpp's own samplers for that."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pykls._checks import INT32_MAX, check_integer, check_number
from pykls._native import ffi, lib
from pykls.backend.arrays import Logits, Tokens
from pykls.backend.binding import HOST
from pykls.backend.grammar_host import GrammarSource
from pykls.backend.samplers import Sampler
from pykls.backend.vocab import Vocab

Processor = Callable[[Tokens, Logits], Logits]

_MIROSTAT_SAMPLE = 100
_KEEP_AT_LEAST = 1
_TRUNCATION = ("top_k", "top_p", "min_p", "typical_p")
_MIROSTAT = ("mirostat_mode", "mirostat_tau", "mirostat_eta")
_FURTHER = (
    *("top_n_sigma", "xtc_probability", "xtc_threshold"),
    *("dynatemp_range", "dynatemp_exponent"),
)
_PENALTIES = ("repeat_penalty", "frequency_penalty", "presence_penalty")


@dataclass(frozen=True)
class SamplingParams:
    """The names and the defaults are llama-cpp-python's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    mirostat_mode: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    seed: int = 0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    last_n_tokens_size: int = 64
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logits_processor: Sequence[Processor] = ()
    grammar: GrammarSource | None = None
    # These are llama-server's, and off unless they are asked for.
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        _not_nan("temperature", self.temperature)
        if "top_k" in self._used:
            check_integer("top_k", self.top_k, -INT32_MAX)
        for name in (*self._used, *_FURTHER, *_PENALTIES, "dry_multiplier", "dry_base"):
            _not_nan(name, getattr(self, name))

    def within(self, n_ctx: int) -> "SamplingParams":
        """With no window longer than the context."""
        return replace(
            self,
            last_n_tokens_size=min(self.last_n_tokens_size, n_ctx),
            dry_penalty_last_n=min(self.dry_penalty_last_n, n_ctx),
        )

    def forbidding_end(self, vocab: Vocab, n_prompt: int, min_tokens: int) -> "SamplingParams":
        """Until the answer has so many tokens."""

        def forbid_end(tokens: Tokens, logits: Logits) -> Logits:
            if len(tokens) - n_prompt < min_tokens:
                logits[vocab.end_tokens] = -math.inf
            return logits

        if not min_tokens:
            return self
        return replace(self, logits_processor=[*self.logits_processor, forbid_end])

    def tidied(self) -> "SamplingParams":
        """With the default for each way of picking that is not used, and so was not checked."""
        usual = SamplingParams()
        unused = {*_TRUNCATION, *_MIROSTAT} - {*self._used}
        return replace(self, **{name: getattr(usual, name) for name in unused})

    @property
    def _used(self) -> tuple[str, ...]:
        """llama-cpp-python lets any value through where it does not use it."""
        if self.temperature <= 0:
            return ()
        return _MIROSTAT if self.mirostat_mode in (1, 2) else _TRUNCATION

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    @property
    def candidates_needed(self) -> int:
        """How many of the best candidates decide the pick, or 0 if all may."""
        is_top_k_first = "top_k" in self._used and self.top_n_sigma <= 0
        return 1 if self.is_greedy else max(self.top_k, 0) if is_top_k_first else 0

    def picker(self, n_vocab: int, exact: bool = False) -> Sampler:
        """The same samplers, in the same order, as llama-cpp-python's; or ours for exact mode."""
        if self.is_greedy:
            return Sampler.builtin(greedy=())
        if exact:
            used = {name: getattr(self, name) for name in (*self._used, *_FURTHER)}
            used |= {name: int(used[name]) for name in used.keys() & {"top_k", "mirostat_mode"}}
            settings = ffi.new("pykls_sampling_params *", used | {"temp": self.temperature})
            return Sampler.of_ours(lib.pykls_picker_new(HOST, settings, self.seed))
        if self.temperature < 0:
            return Sampler.builtin(dist=(self.seed,))
        mirostat = (self.seed, self.mirostat_tau, self.mirostat_eta)
        if self.mirostat_mode == 1:
            return Sampler.builtin(mirostat=(n_vocab, *mirostat, _MIROSTAT_SAMPLE))
        if self.mirostat_mode == 2:
            return Sampler.builtin(mirostat_v2=mirostat)
        sigma = {"top_n_sigma": (self.top_n_sigma,)} if self.top_n_sigma > 0 else {}
        xtc = (self.xtc_probability, self.xtc_threshold, _KEEP_AT_LEAST, self.seed)
        dynamic = (self.temperature, self.dynatemp_range, self.dynatemp_exponent)
        return Sampler.builtin(
            **sigma,
            top_k=(self.top_k,),
            typical=(self.typical_p, _KEEP_AT_LEAST),
            top_p=(self.top_p, _KEEP_AT_LEAST),
            min_p=(self.min_p, _KEEP_AT_LEAST),
            **({"xtc": xtc} if self.xtc_probability > 0 else {}),
            **({"temp_ext": dynamic} if self.dynatemp_range > 0 else {"temp": dynamic[:1]}),
            dist=(self.seed,),
        )

    def constraints(self, n_vocab: int, exact: bool) -> list[Sampler]:
        """What changes logits before the pick. All its state follows from the accepted tokens."""
        biases = {
            check_integer("a token in logit_bias", int(token), 0, n_vocab - 1): _not_nan(
                f"logit_bias[{token}]", float(bias)
            )
            for token, bias in self.logit_bias.items()
        }
        samplers = [Sampler.logit_bias(n_vocab, biases)] if biases else []
        repeat, frequency, presence = (float(getattr(self, name)) for name in _PENALTIES)
        # Applied apart, the last two leave a compiler no sum of products to fuse.
        apart = [(repeat, frequency, 0.0), (1.0, 0.0, presence)]
        samplers += [
            Sampler.builtin(penalties=(n_vocab, self.last_n_tokens_size, *each))
            for each in (apart if exact else [(repeat, frequency, presence)])
            if self.last_n_tokens_size > 0 and each != (1, 0, 0)
        ]
        return samplers

    def dry_samplers(self, vocab: Vocab | None, exact: bool) -> list[Sampler]:
        """They are constraints too, and must have accepted the prompt."""
        if not self.dry_multiplier or self.dry_base < 1 or self.dry_penalty_last_n <= 0:
            return []
        if vocab is None:
            raise ValueError("DRY needs the model's vocabulary, for its sequence breakers")
        price = (self.dry_multiplier, self.dry_base)
        lengths = (self.dry_allowed_length, self.dry_penalty_last_n)
        breakers = self.dry_sequence_breakers
        if not exact:
            return [Sampler.dry(vocab, (*price, *lengths), breakers)]
        return [
            Sampler.of_ours(lib.pykls_dry_begin_new(HOST)),
            Sampler.dry(vocab, (1, lib.pykls_dry_counting_base(), *lengths), breakers),
            Sampler.of_ours(lib.pykls_dry_end_new(HOST, *price)),
        ]


def _not_nan(name: str, value: object) -> float:
    return check_number(name, value, -math.inf, math.inf)

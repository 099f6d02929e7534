"""Runs one model under either kind of arithmetic, whatever the build."""

import warnings
from contextlib import ExitStack, closing, suppress
from functools import cached_property

from pykls.backend import devices
from pykls.calibration.dequantize import dequantized
from pykls.evaluation.runner import Runner, RuntimeOptions
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile

_BELOW_BLAS = 16  # it takes batches of 32 tokens or more


class Runners(ExitStack):
    """Leaving it removes the model's F16 copy, if one was needed."""

    def __init__(self, model: ModelFile, machine: RuntimeOptions) -> None:
        super().__init__()
        self.model, self._machine = model, machine
        # What the machine's flags ask for, if it is not the CPU's own kernels.
        self.requested: Arithmetic | None = None
        if machine.exact or (machine.gpu_layers and devices.has_gpu()):
            self.requested = devices.arithmetic_of(True, machine.exact)

    @property
    def kinds(self) -> tuple[Arithmetic, ...]:
        """Float and int8, or with a warning int8 alone."""
        return (Arithmetic.FLOAT, Arithmetic.INT8) if self._float else (Arithmetic.INT8,)

    def open(self, kind: Arithmetic) -> "closing[Runner]":
        if kind is Arithmetic.INT8:
            ubatch = _BELOW_BLAS if devices.has_accelerator() else None
            return closing(Runner(self.model, RuntimeOptions(self._machine.threads, ubatch=ubatch)))
        if kind is self.requested:
            return closing(Runner(self.model, self._machine))
        if not self._float:
            raise ValueError(f"{self.model.path} cannot be run under {kind.value} arithmetic")
        return closing(Runner(self.model, *self._float))

    @cached_property
    def _float(self) -> tuple[RuntimeOptions, ModelFile] | None:
        """The cheapest way to leave activations unrounded, and the weights to load for it."""
        model, threads = self.model, self._machine.threads
        if self._machine.exact or not model.quantized_tensors:
            return self._machine, model
        exact = RuntimeOptions(threads, exact=True)
        # Exact mode refuses some models only when it sees their graph.
        with suppress(ValueError), closing(Runner(model, exact)) as runner, runner.context(1):
            return exact, model
        try:
            return RuntimeOptions(threads), self.enter_context(dequantized(model))
        except (OSError, ValueError) as error:
            name = model.path.name
            warnings.warn(f"{name} is not run under float arithmetic: {error}", stacklevel=2)
            return None

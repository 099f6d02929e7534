"""The kinds of arithmetic that a filter table is fitted and judged under."""

from enum import Enum


class Arithmetic(Enum):
    """How matmuls treat activations. Much of what a table corrects can be their rounding."""

    INT8 = "int8"
    FLOAT = "float"
    MIXED = "mixed"  # either, by kernel and by batch size

    @property
    def kinds(self) -> "tuple[Arithmetic, ...]":
        """Those under which a table must have helped, to run under this one."""
        return (Arithmetic.INT8, Arithmetic.FLOAT) if self is Arithmetic.MIXED else (self,)

    @property
    def users(self) -> str:
        return _USERS[self.value]


_USERS = {"int8": "a plain CPU build", "float": "exact mode", "mixed": "a GPU or BLAS"}

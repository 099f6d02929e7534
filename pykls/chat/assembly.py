"""What pykls adds to a loaded model, whichever interface loaded it."""

import warnings
from dataclasses import replace

from pykls._native import Handle
from pykls.engine.guard_config import GuardConfig
from pykls.gguf.arithmetic import Arithmetic
from pykls.gguf.shards import ModelFile
from pykls.gguf.thresholds import read_thresholds
from pykls.receipts.issuer import ReceiptIssuer
from pykls.sampling.filter import Filter, fresh_state, stored_filter, suited_filter, table_index


def assemble(
    file: ModelFile,
    n_vocab: int,
    in_use: Arithmetic,
    kls: bool | Filter,
    guard: GuardConfig,
    has_adapter: bool,
    receipt_obstacle: str | None,
) -> tuple[Handle, GuardConfig, ReceiptIssuer]:
    """The C filter if one applies, the guard with the file's thresholds, and the receipts."""
    chosen = None
    if isinstance(kls, Filter):
        chosen = suited_filter(kls, in_use)
    elif kls and (chosen := stored_filter(file, in_use)) and has_adapter:
        warnings.warn("the filter was fitted without a LoRA adapter, so it is off", stacklevel=3)
        chosen = None
    try:
        if stored := read_thresholds(file):
            channels = guard.channels.calibrated(stored.plain, stored.reasoning)
            guard = replace(guard, channels=channels)
    except ValueError as error:
        warnings.warn(f"{error}. Using the defaults.", stacklevel=3)
    receipts = ReceiptIssuer(file, table_index(chosen), receipt_obstacle)
    return fresh_state(chosen, n_vocab) if chosen else None, guard, receipts

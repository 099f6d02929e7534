"""Models as `chat` and `serve` load them, and a look inside."""

import llama_cpp
import numpy as np

from pykls.chat.model import ChatModel, ModelSettings
from pykls.gguf.shards import open_model


def chat_model(path, **settings):
    return ChatModel(open_model(path), ModelSettings(**{"n_ctx": 2048, "n_threads": 1} | settings))


def last_read(model):
    """The tokens in the slot that was used last."""
    return model.engine._scheduler._idle[-1].tokens.tolist()


def last_logits(llm):
    return np.ctypeslib.as_array(
        llama_cpp.llama_get_logits_ith(llm.ctx, -1), [llm.n_vocab()]
    ).copy()

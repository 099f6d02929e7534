"""A sidecar for llama.cpp that makes small quantized models finish their answers.

The names in `__all__` are public. All else may change.
"""

from pykls.decoding.events import Alarm, Done, Report, Retract, Text
from pykls.decoding.filter import Filter
from pykls.decoding.guard import Guard
from pykls.files.resolve import resolve
from pykls.llama import Llama

__all__ = ["Alarm", "Done", "Filter", "Guard", "Llama", "Report", "Retract", "Text", "resolve"]

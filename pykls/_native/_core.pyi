from typing import Any

# csrc/pykls.h declares what these hold.
ffi: Any
lib: Any

import sysconfig

from setuptools import setup

# One wheel serves Python 3.10 and later. Free-threaded builds have no stable ABI.
_WHEEL = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp310"}

setup(cffi_modules=["pykls/_native/build.py:ffibuilder"], options={"bdist_wheel": _WHEEL})

import runpy
import sysconfig
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext

# One wheel serves Python 3.10 and later. Free-threaded builds have no stable ABI.
_WHEEL = {} if sysconfig.get_config_var("Py_GIL_DISABLED") else {"py_limited_api": "cp310"}


class BuildWithCuda(build_ext):
    def run(self) -> None:
        super().run()
        folder = Path(self.get_ext_fullpath("pykls._native._core")).parent
        runpy.run_path("pykls/_native/build_cuda.py")["build"](folder)


setup(
    cffi_modules=["pykls/_native/build.py:ffibuilder"],
    cmdclass={"build_ext": BuildWithCuda},
    options={"bdist_wheel": _WHEEL},
)

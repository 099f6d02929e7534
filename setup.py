from setuptools import setup

setup(cffi_modules=["pykls/_native/build.py:ffibuilder"])

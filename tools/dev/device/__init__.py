"""Tests on a device that is not the CPU: a GPU, or a stand-in for one."""

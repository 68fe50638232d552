"""Late access to the compiled loops: declaring a sampler should not cost Numba's import."""

from functools import cache
from importlib import import_module
from types import ModuleType


@cache
def kernels() -> ModuleType:
    """The module `workbench.sampling.kernels`."""
    return import_module("workbench.sampling.kernels")

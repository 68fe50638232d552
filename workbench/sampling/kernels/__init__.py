"""The sampler's compiled routines, loaded late: declaring a sampler should not import Numba."""

from functools import cache
from types import SimpleNamespace
from typing import Any


@cache
def kernels() -> SimpleNamespace:
    """The members of `routines`, for calling from Python."""
    from workbench.sampling.kernels import routines

    return SimpleNamespace(**{name: _interruptible(each) for name, each in vars(routines).items()})


def _interruptible(kernel: Any) -> Any:
    """`kernel`, made to raise a Ctrl-C as KeyboardInterrupt.

    Numba runs Python code to return an array. If a signal handler raises there, the call ends in
    a SystemError, which callers would take for a failure of the stage.
    """
    signatures = getattr(kernel, "nopython_signatures", ())
    if not any("array" in str(signature.return_type) for signature in signatures):
        return kernel

    def call(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None

    return call

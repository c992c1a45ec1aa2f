"""For Harbor: `--env aenv.harbor:Environment`, and `--verifier aenv.harbor:Grader`."""

from ._environment import Environment, RuntimeRequestError
from ._grader import Grader

__all__ = ["Environment", "Grader", "RuntimeRequestError"]

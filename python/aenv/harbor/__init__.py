"""For Harbor: `--env aenv.harbor:Environment`, and `--verifier aenv.harbor:Grader`.

`python -m aenv.harbor FOLDER` checks a set of tasks with the oracle agent and the no-op agent.
"""

from ._environment import Environment, RuntimeRequestError
from ._grader import Grader

__all__ = ["Environment", "Grader", "RuntimeRequestError"]

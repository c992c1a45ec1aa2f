"""For Harbor: `--env aenv.harbor:Environment`, and `--verifier aenv.harbor:Grader`.

`python -m aenv.harbor FOLDER` checks a set of tasks with the oracle agent and the no-op agent.
"""

from ._environment import Environment
from ._grader import Grader
from ._referee import RuntimeRequestError

__all__ = ["Environment", "Grader", "RuntimeRequestError"]

"""For Inspect: `sandbox="aenv"`. Inspect finds it by itself once this package is installed."""

from ._environment import Environment

__all__ = ["Environment"]

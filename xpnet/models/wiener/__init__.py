"""The optimal linear unit, and the error surface on which it lies."""

from xpnet.models.wiener.solution import WienerSolution
from xpnet.models.wiener.solving import wiener

__all__ = ["WienerSolution", "wiener"]

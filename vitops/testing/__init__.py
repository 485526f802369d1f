"""Checks for ops and backends: `opcheck`, and the conformance cases."""

from vitops.testing._opcheck import opcheck
from vitops.testing.cases import CASES

__all__ = ["CASES", "opcheck"]

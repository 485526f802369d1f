"""Checks for ops and backends: `opcheck`, and the conformance cases."""

from vitops.testing._cases import CASES
from vitops.testing._opcheck import opcheck

__all__ = ["CASES", "opcheck"]

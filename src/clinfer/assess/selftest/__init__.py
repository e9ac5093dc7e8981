"""Checks every kernel variant on a device against numpy."""

from clinfer.assess.selftest.report import SelfTest
from clinfer.assess.selftest.run import selftest

__all__ = ["SelfTest", "selftest"]

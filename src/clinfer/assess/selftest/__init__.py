"""Checks every kernel variant on a device against numpy."""

from clinfer.assess.selftest.run import SelfTest, selftest

__all__ = ["SelfTest", "selftest"]

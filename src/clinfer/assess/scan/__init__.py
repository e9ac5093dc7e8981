"""What ties a code base to one vendor, and the way out of each tie."""

from clinfer.assess.scan.result import Finding, Scan
from clinfer.assess.scan.walk import scan

__all__ = ["Finding", "Scan", "scan"]

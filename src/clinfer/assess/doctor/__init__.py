"""Does OpenCL work here, is it as fast as it should be, and what mends it?"""

from clinfer.assess.doctor.diagnosis import DeviceReport, Diagnosis, diagnose
from clinfer.assess.doctor.evidence import Finding
from clinfer.assess.doctor.speed import Ceilings, ceilings_of

__all__ = ["Ceilings", "DeviceReport", "Diagnosis", "Finding", "ceilings_of", "diagnose"]

"""One decision from a profile, a scan, benchmark records and a description of the fleet."""

from clinfer.assess.advice.decision import advise
from clinfer.assess.advice.inputs import advise_files
from clinfer.assess.advice.result import Advice
from clinfer.assess.advice.settings import Assumptions, Settings, Target, read_settings, write_template

__all__ = [
    "Advice",
    "Assumptions",
    "Settings",
    "Target",
    "advise",
    "advise_files",
    "read_settings",
    "write_template",
]

"""Where a Python program's time goes, and whether a device could help."""

from clinfer.assess.profile.result import Profile
from clinfer.assess.profile.run import profile_file, profile_process, profile_program, profiling

__all__ = ["Profile", "profile_file", "profile_process", "profile_program", "profiling"]

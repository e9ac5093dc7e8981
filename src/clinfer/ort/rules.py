"""Where and how each model runs: from the launcher's options, then from the provider's."""

import fnmatch
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from clinfer.errors import ClinferError

VARIABLE = "CLINFER_ORT_RULES"
_VERSION = 1
CHOICES = {
    "device": (),
    "precision": ("fp32", "fp16"),
    "fallback": ("warn", "error", "allow"),
    "engine": ("auto", "clinfer", "onnxruntime", "fastest"),
}

Rule = tuple[str, str, str]  # a pattern of model names ("" for all), a setting and its value


@dataclass(frozen=True)
class Placement:
    device: str = "auto"
    precision: str = ""  # a bundle's own, or else fp32
    fallback: str = "warn"
    engine: str = "auto"


def parse_rule(setting: str, text: str) -> Rule:
    pattern, _, value = text.rpartition("=")
    return pattern, setting, _checked(setting, value)


def encode_rules(rules: Iterable[Rule]) -> str:
    return json.dumps({"version": _VERSION, "rules": list(rules)})


def placement_of(label: str, provider_options: Mapping[str, object]) -> Placement:
    """A rule with a pattern beats one without, a later one an earlier, and the program's own options all."""
    settings = {
        setting: value
        for pattern, setting, value in sorted(_launcher_rules(), key=lambda rule: bool(rule[0]))
        if not pattern or fnmatch.fnmatch(label, pattern) or fnmatch.fnmatch(os.path.basename(label), pattern)
    }
    settings |= {setting: _checked(setting, str(value)) for setting, value in provider_options.items()}
    return Placement(**settings)


def _launcher_rules() -> list[Rule]:
    if VARIABLE not in os.environ:
        return []
    try:
        record = json.loads(os.environ[VARIABLE])
        if record["version"] != _VERSION:
            raise ValueError(f"version {record['version']}")
        return [(pattern, setting, _checked(setting, value)) for pattern, setting, value in record["rules"]]
    except (ValueError, KeyError, TypeError) as error:
        raise ClinferError(
            f"{VARIABLE} was not set by this version of `python -m clinfer.ort` ({error}). Unset it."
        ) from error


def _checked(setting: str, value: str) -> str:
    if setting not in CHOICES:
        raise ClinferError(f"The OpenCL provider has no option {setting!r}. It takes {', '.join(CHOICES)}.")
    if not value or (CHOICES[setting] and value not in CHOICES[setting]):
        allowed = ", ".join(CHOICES[setting]) or "auto, gpu, cpu, an index or part of a name"
        raise ClinferError(f"{value!r} is not a valid {setting}. Choose from {allowed}.")
    return value

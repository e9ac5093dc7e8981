"""Every measurement of the tuner, stored as it comes, so that a search goes on where it stopped."""

import json

from clinfer.device import cache

_FORMAT, _VERSION = "clinfer-tuning-journal", 1

Verdict = float | str  # a choice's time as a share of the default's, or why it was rejected


class Journal:
    def __init__(self, *setting: str) -> None:
        """Measurements hold for one setting: a device, its record, and a version of the kernels."""
        self._key = cache.cache_key(_FORMAT, str(_VERSION), *setting)
        self._verdicts = self._stored()

    def verdicts(self, job: str) -> dict[str, Verdict]:
        return self._verdicts.get(job, {})

    def note(self, job: str, choice: str, verdict: Verdict) -> None:
        verdicts = self.verdicts(job) | {choice: verdict}
        self._verdicts |= self._stored() | {job: verdicts}  # another process may be tuning another model
        document = {"format": _FORMAT, "version": _VERSION, "verdicts": self._verdicts}
        cache.write(cache.KEPT_KIND, self._key, [json.dumps(document).encode()])

    def _stored(self) -> dict[str, dict[str, Verdict]]:
        data = cache.read(cache.KEPT_KIND, self._key)
        return {} if data is None else json.loads(bytes(data))["verdicts"]

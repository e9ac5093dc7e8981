"""The kernel variants that the self-test found wrong on a device and driver.

Unlike the rest of the cache these decide what is right, so nothing clears or evicts them, and the user's
state folder takes them when the cache can't.
"""

import json
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from clinfer.device import cache
from clinfer.errors import ClinferError


def load(identity: str) -> tuple[str, ...]:
    return tuple(sorted({variant for root in _roots() for variant in _stored(root, identity)}))


def store(identity: str, variants: Iterable[str]) -> None:
    """Replace the earlier ones, wherever they can be written. Raises if these can't be kept anywhere."""
    wrong = set(variants)
    kept: set[str] = set()
    record = cache.VERDICT_START + json.dumps(sorted(wrong)).encode() + b"}"
    for root in _roots():
        if _stored(root, identity) or not wrong <= kept:
            cache.write(cache.KEPT_KIND, _key(identity), [record], root)
            kept |= _stored(root, identity)
    if not wrong <= kept:
        raise ClinferError(
            f"These variants failed and will still be used: {', '.join(sorted(wrong - kept))}. Neither "
            f"{' nor '.join(map(str, _roots()))} can be written. Set CLINFER_CACHE_DIR to a folder that can, "
            "and test again."
        )


def _roots() -> tuple[Path, Path]:
    return cache.cache_dir(), platformdirs.user_state_path("clinfer")


def _key(identity: str) -> str:
    return cache.cache_key("avoided", identity)


def _stored(root: Path, identity: str) -> set[str]:
    record = cache.read(cache.KEPT_KIND, _key(identity), root)
    return set() if record is None else set(json.loads(bytes(record))["variants"])

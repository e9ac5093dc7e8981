"""An answer's text, as its tokens come."""

from collections.abc import Sequence

from clinfer.errors import ClinferError
from clinfer.generation.vocabulary import Vocabulary

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Transcript:
    """Gives text once it is certain: a character may take several tokens, and so may a stop string."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        """`after` is the text that it continues, since some tokenizers drop the space before a first word."""
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise ClinferError("Each stop must be a string that is not empty.")
        self.tokens: list[int] = []  # without a stop token
        self.stopped = False
        self._decode = vocabulary.tokenizer.decode
        self._stops = (*vocabulary.stop_strings, *stops)
        special = vocabulary.special_tokens  # which leave no text to be found
        self._stop_tokens = vocabulary.stops | {special[stop] for stop in stops if stop in special}
        tails = (list(after[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._before = next((tail for tail in tails if _BROKEN not in self._decode(tail)), [])
        self._unwritten: list[int] = []
        self._held = ""  # it may be the start of a stop

    def add(self, token: int) -> str:
        """The text that this token settles."""
        if token in self._stop_tokens:
            text, self.stopped = self.finish(), True
            return text
        self.tokens.append(token)
        self._unwritten.append(token)
        text = self._unwritten_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._before, self._unwritten = self._unwritten, []
        return self._release(text)

    def finish(self) -> str:
        """What was held back, now that no more tokens come."""
        if self.stopped:
            return ""
        text = self._release(self._unwritten_text()) + self._held
        self._unwritten, self._held = [], ""
        return text

    def _unwritten_text(self) -> str:
        return self._decode(self._before + self._unwritten)[len(self._decode(self._before)) :]

    def _release(self, text: str) -> str:
        held = self._held + text
        if places := [held.index(stop) for stop in self._stops if stop in held]:
            self._held, self.stopped = "", True
            return held[: min(places)]
        starts = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        certain = next(starts, len(held))
        self._held = held[certain:]
        return held[:certain]

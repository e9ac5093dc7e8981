"""What a served model can do with text, given the files beside it. Without them it still serves tensors."""

import warnings
from collections.abc import Sequence

from clinfer.errors import ClinferError, ClinferWarning
from clinfer.generation.embedding import Embedder, is_encoder
from clinfer.generation.vocabulary import NoTokenizer, Vocabulary, load_vocabulary
from clinfer.models.folders import ENCODER_AND_DECODER
from clinfer.serving.worker import Language, Loaded


class ServedText:
    """The files are read once, at the start, so that later changes to them don't show."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._vocabulary: Vocabulary | None = None
        self._embedder: Embedder | None = None
        self._problem: ClinferError | None = None  # with the files
        self._why_no_chats: str | None = None
        self._is_encoder = False
        self.context = 0  # the most tokens of a chat, if it can chat

    @property
    def language(self) -> Language | None:
        return Language(self._vocabulary.architecture, self._vocabulary.stops) if self._vocabulary else None

    @property
    def description(self) -> str | None:
        """None if it takes no text."""
        if self._embedder:
            return f"embeddings, {self._embedder.description}"
        return f"chats of up to {self.context:,} tokens" if self.context else None

    def read_files(self, model: str, tokenizer: str | None) -> None:
        try:
            self._vocabulary = load_vocabulary(model, tokenizer)
        except ClinferError as error:
            if tokenizer:
                raise
            self._problem = error

    def fit_to(self, reports: Sequence[Loaded]) -> None:
        """Once each worker has said what the model takes."""
        loaded = min(reports, key=lambda report: report.context)
        self.context, self._why_no_chats = loaded.context, loaded.why_no_chats
        self._is_encoder = is_encoder(loaded.inputs, loaded.outputs)
        if self._vocabulary and self._is_encoder:
            try:
                self._embedder = Embedder(self._vocabulary, loaded.inputs, loaded.outputs)
            except ClinferError as error:
                self._problem = error
        has_cache = any(spec.name.startswith("past") for spec in loaded.inputs)
        if (has_cache or self._is_encoder) and not (
            self.description or isinstance(self._problem, NoTokenizer)
        ):
            message = f"'{self._name}' is served only as tensors. {self._problem or self._why_no_chats}"
            warnings.warn(message, ClinferWarning, stacklevel=1)

    def for_chats(self) -> Vocabulary:
        if self._vocabulary and self.context:
            return self._vocabulary
        reason = self._why_no_chats or ""
        if ENCODER_AND_DECODER in reason or (self._vocabulary and self._vocabulary.architecture.has_encoder):
            reason = ENCODER_AND_DECODER
        elif self._is_encoder:
            reason = "It is a text encoder, for /v1/embeddings."
        elif self._problem:
            reason = str(self._problem)
        raise ClinferError(f"Model '{self._name}' can't generate text. {reason}")

    def for_embeddings(self) -> Embedder:
        if self._embedder:
            return self._embedder
        reason = self._problem if self._is_encoder else "It is no text encoder."
        raise ClinferError(f"Model '{self._name}' gives no embeddings. {reason}")

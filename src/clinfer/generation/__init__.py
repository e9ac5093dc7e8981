"""Text from a language model that was exported with past keys and values."""

from clinfer.generation.decoder import Decoder
from clinfer.generation.sampling import Sampling
from clinfer.generation.text import TextModel

__all__ = ["Decoder", "Sampling", "TextModel"]

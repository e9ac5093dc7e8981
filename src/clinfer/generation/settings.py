"""What a model's published settings say of its shape, in transformers' form or the model builder's."""

from dataclasses import dataclass
from typing import Any

from clinfer.files import read_json_object
from clinfer.models.folders import BUILDER_SETTINGS, Finder, section


@dataclass(frozen=True)
class Architecture:
    context: int | None  # the most tokens that the model was made for
    heads: tuple[int, int] | None  # how many the cache has, and the size of each
    ends: Any  # the tokens that end a text, as the settings give them
    has_encoder: bool  # besides its decoder


def settings_in(find: Finder, name: str) -> dict[str, Any]:
    return read_json_object(file) if (file := find(name)) else {}


def read_architecture(find: Finder) -> Architecture:
    """The builder describes the export itself, so it has the last word."""
    config, built = settings_in(find, "config.json"), section(settings_in(find, BUILDER_SETTINGS), "model")
    model = section(config, "text_config") | config | built | section(built, "decoder")
    return Architecture(
        whole(model, "context_length", "max_position_embeddings", "n_positions"),
        _heads(model),
        model.get("eos_token_id"),
        config.get("is_encoder_decoder") is True or bool(section(built, "encoder")),
    )


def whole(settings: dict[str, Any], *keys: str) -> int | None:
    """The first of these that is a positive whole number."""
    return next((settings[key] for key in keys if type(settings.get(key)) is int and settings[key] > 0), None)


def _heads(model: dict[str, Any]) -> tuple[int, int] | None:
    queries, width = whole(model, "num_attention_heads", "n_head"), whole(model, "hidden_size", "n_embd")
    count = whole(model, "num_key_value_heads") or queries
    size = whole(model, "head_size", "head_dim") or (queries and width and width // queries)
    return (count, size) if count and size else None

"""A Hugging Face config.json, as the MaxText settings that would train it."""

from pathlib import Path

from shardctl.core import limits
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.core.wording import listed
from shardctl.io import fields
from shardctl.io.documents import Table
from shardctl.maxtext.launch import ForeignModel, load_launch
from shardctl.sources.config import built_in
from shardctl.sources.huggingface.config import Config
from shardctl.sources.huggingface.model_types import MODEL_TYPES, MULTIMODAL
from shardctl.sources.source import Found, Given


def read(given: Given) -> Found:
    document = given.documents[0]
    model_type = fields.name(document["model_type"], document.origin("model_type"))
    translator = MODEL_TYPES.get(model_type)
    if model_type in MULTIMODAL:
        translator = MODEL_TYPES[MULTIMODAL[model_type].text]
    if translator is None:
        raise _not_built_in(model_type, document)
    table = _language_model(model_type, document)
    if table.get("add_cross_attention"):
        message = f"{model_type} with add_cross_attention is not built in"
        raise ShardctlError(message, at=document.origin())

    config = Config(table, translator.defaults)
    limits.require_within(config.layers, limits.LAYERS, "layers", table.origin("num_hidden_layers"))
    model = translator(config)
    foreign = ForeignModel(Table(document.file, model.settings()), model.adjust)
    loaded = load_launch(None, given.request, given.rules, foreign)
    notes = [*_left_out(model_type, document), *model.notes()]
    dump = loaded.launch.dump._replace(model=_name(model_type, document)).noting(*notes)
    return built_in(loaded._replace(launch=loaded.launch._replace(dump=dump)), None, given.request)


def _not_built_in(model_type: str, document: Table) -> ShardctlError:
    supported = listed([name.removesuffix("_text") for name in MODEL_TYPES], most=len(MODEL_TYPES))
    return ShardctlError(
        f"model_type {model_type} is not built in",
        at=document.origin("model_type"),
        help=f"the built-in ones are {supported}; for any other, give its code as file.py:NAME",
    )


def _language_model(model_type: str, document: Table) -> Table:
    if model_type not in MULTIMODAL:
        return document
    inner = document.get("text_config")
    table = Table(document.file, inner if isinstance(inner, dict) else ())
    is_tied = MULTIMODAL[model_type].is_tied
    if is_tied is not None:
        table["tie_word_embeddings"] = document.get("tie_word_embeddings", is_tied)
    return table


def _left_out(model_type: str, document: Table) -> list[Diagnostic]:
    messages = []
    if model_type in MULTIMODAL:
        messages.append(f"{model_type} is multimodal; only its language model is shown")
    if document.get("quantization_config"):
        messages.append("quantization_config is left aside: this is the state for training")
    return [Diagnostic.note(message) for message in messages]


def _name(model_type: str, document: Table) -> str:
    """Not the folder's name, which would make the dump depend on where the file is."""
    name = Path(str(document.get("_name_or_path") or "")).name
    if name and name.isprintable():
        return name
    return model_type

"""A Hugging Face config.json, from a file or the Hub, as the MaxText settings that train it."""

import logging
from pathlib import Path

from shardctl.core import limits
from shardctl.core.diagnostics import Diagnostic, Origin, ShardctlError
from shardctl.core.wording import listed, nearest
from shardctl.io import fields
from shardctl.io.documents import Table, read_table
from shardctl.maxtext import presets
from shardctl.maxtext.load import ForeignModel, load_launch
from shardctl.sources import kinds
from shardctl.sources.config import built_in
from shardctl.sources.huggingface.model_types import MODEL_TYPES, MULTIMODAL
from shardctl.sources.huggingface.translator import Config, Translator
from shardctl.sources.source import Found, Given

_CONFIG = "config.json"
_SECONDS = 5
_NO_NETWORK = "the Hub cannot be reached"


def read(given: Given) -> Found:
    document = given.documents[0]
    model_type = fields.name(document["model_type"], document.origin("model_type"))
    translator, table = _language_model(model_type, document)
    if table.get("add_cross_attention"):
        message = f"{model_type} with add_cross_attention is not built in"
        raise ShardctlError(message, at=document.origin())

    config = Config(table, translator.defaults)
    limits.require_within(config.layers, limits.LAYERS, "layers", table.origin("num_hidden_layers"))
    model = translator(config)
    foreign = ForeignModel(Table(document.file, model.settings()), model.adjust)
    loaded = load_launch(None, given.request, given.rules, foreign)
    notes = [*_omission_notes(model_type, document), *model.notes()]
    dump = loaded.launch.dump._replace(model=_model_name(model_type, document)).noting(*notes)
    return built_in(loaded._replace(launch=loaded.launch._replace(dump=dump)), None, given.request)


def _language_model(model_type: str, document: Table) -> tuple[type[Translator], Table]:
    """Find the part of a config that describes the language model, and its translator."""
    if model_type in MULTIMODAL:
        text_type, is_tied = MULTIMODAL[model_type]
        inner = document.get("text_config")
        table = Table(document.file, inner if isinstance(inner, dict) else ())
        if is_tied is not None:
            table["tie_word_embeddings"] = document.get("tie_word_embeddings", is_tied)
        return MODEL_TYPES[text_type], table
    if model_type in MODEL_TYPES:
        return MODEL_TYPES[model_type], document
    supported = listed([name.removesuffix("_text") for name in MODEL_TYPES], most=len(MODEL_TYPES))
    raise ShardctlError(
        f"model_type {model_type} is not built in",
        at=document.origin("model_type"),
        help=f"the built-in ones are {supported}; for any other, give its code as file.py:NAME",
    )


def _omission_notes(model_type: str, document: Table) -> list[Diagnostic]:
    messages = []
    if model_type in MULTIMODAL:
        messages.append(f"{model_type} is multimodal; only its language model is shown")
    if document.get("quantization_config"):
        messages.append("quantization_config is left aside: this is the state for training")
    return [Diagnostic.note(message) for message in messages]


def _model_name(model_type: str, document: Table) -> str:
    """Name the model from its config alone, so that a dump does not depend on the file's path."""
    name = Path(str(document.get("_name_or_path") or "")).name
    if name and name.isprintable():
        return name
    return model_type


def read_repository(given: Given) -> Found:
    name = given.request.model
    document = read_table(_download_config(name), "a config")
    if not kinds.is_huggingface(document):
        raise ShardctlError(
            f"its {_CONFIG} has no model_type", at=Origin(name), help=_alternatives(name)
        )
    document["_name_or_path"] = name
    return read(given._replace(documents=[document]))


def _download_config(name: str) -> str:
    """Fetch a repository's config into huggingface_hub's cache, and return its path there."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    at = Origin(name)
    try:
        if not constants.HF_HUB_OFFLINE:
            # One try, since a download tries again and again where there is no network.
            get_hf_file_metadata(hf_hub_url(name, _CONFIG), timeout=_SECONDS)
        return str(hf_hub_download(name, _CONFIG, etag_timeout=_SECONDS))
    except errors.GatedRepoError:
        advice = f"accept its terms on the Hub, and run `hf auth login`; or {_alternatives(name)}"
        raise ShardctlError("this repository on the Hub is gated", at=at, help=advice) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = "there is no such file here, and no such repository on the Hub"
        advice = f"for a private one, run `hf auth login`; or {_alternatives(name)}"
        raise ShardctlError(message, at=at, help=advice) from None
    except errors.LocalEntryNotFoundError:
        return _cached_config(
            name, "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _NO_NETWORK
        )
    except errors.EntryNotFoundError:
        message = f"this repository on the Hub has no {_CONFIG}"
        raise ShardctlError(message, at=at, help=_alternatives(name)) from None
    except errors.HfHubHTTPError as error:
        return _cached_config(name, f"the Hub answers with status {error.response.status_code}")
    except Exception:  # its HTTP library, and so the class of this, differs between releases
        return _cached_config(name, _NO_NETWORK)


def _cached_config(name: str, reason: str) -> str:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, _CONFIG)
    if not isinstance(path, str):
        message = f"there is no such file here, {reason}, and its {_CONFIG} is not in the cache"
        raise ShardctlError(message, at=Origin(name), help=_alternatives(name))
    return path


def _alternatives(name: str) -> str:
    advice = f"give the path of a {_CONFIG}"
    for preset in nearest(name.partition("/")[2].lower(), presets.built_in(), count=1):
        advice += f", or try {preset}"
    return advice

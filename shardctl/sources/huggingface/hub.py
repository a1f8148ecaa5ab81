"""A repository on the Hugging Face Hub, of which only config.json is fetched."""

import logging

from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.wording import nearest
from shardctl.io.documents import read_table
from shardctl.maxtext import presets
from shardctl.sources import huggingface, kinds
from shardctl.sources.source import Found, Given

_CONFIG = "config.json"
_SECONDS = 5
_NO_NETWORK = "the Hub cannot be reached"


def read(given: Given) -> Found:
    name = given.request.model
    document = read_table(_fetched(name), "a config")
    if not kinds.is_huggingface(document):
        raise ShardctlError(
            f"its {_CONFIG} has no model_type", at=Origin(name), help=_otherwise(name)
        )
    document["_name_or_path"] = name
    return huggingface.read(given._replace(documents=[document]))


def _fetched(name: str) -> str:
    """The path of its config in huggingface_hub's cache."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    at = Origin(name)
    try:
        if not constants.HF_HUB_OFFLINE:
            # One try, since a download tries again and again where there is no network.
            get_hf_file_metadata(hf_hub_url(name, _CONFIG), timeout=_SECONDS)
        return str(hf_hub_download(name, _CONFIG, etag_timeout=_SECONDS))
    except errors.GatedRepoError:
        advice = f"accept its terms on the Hub, and run `hf auth login`; or {_otherwise(name)}"
        raise ShardctlError("this repository on the Hub is gated", at=at, help=advice) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = "there is no such file here, and no such repository on the Hub"
        advice = f"for a private one, run `hf auth login`; or {_otherwise(name)}"
        raise ShardctlError(message, at=at, help=advice) from None
    except errors.LocalEntryNotFoundError:
        return _cached(name, "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _NO_NETWORK)
    except errors.EntryNotFoundError:
        message = f"this repository on the Hub has no {_CONFIG}"
        raise ShardctlError(message, at=at, help=_otherwise(name)) from None
    except errors.HfHubHTTPError as error:
        return _cached(name, f"the Hub answers with status {error.response.status_code}")
    except Exception:  # its HTTP library, and so the class of this, differs between releases
        return _cached(name, _NO_NETWORK)


def _cached(name: str, reason: str) -> str:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, _CONFIG)
    if not isinstance(path, str):
        message = f"there is no such file here, {reason}, and its {_CONFIG} is not in the cache"
        raise ShardctlError(message, at=Origin(name), help=_otherwise(name))
    return path


def _otherwise(name: str) -> str:
    advice = f"give the path of a {_CONFIG}"
    for preset in nearest(name.partition("/")[2].lower(), presets.built_in(), count=1):
        advice += f", or try {preset}"
    return advice

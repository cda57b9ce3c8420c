"""Fetches one file of a model from the hub, and says in one line why not."""

import errno
import re
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from ray_omni.common.errors import ConfigError


class MissingFile(ConfigError):
    """The model has no such file, as opposed to one that cannot be had just now."""


def is_cached(name: str, filename: str, revision: str | None) -> bool:
    return isinstance(try_to_load_from_cache(name, filename, revision=revision), str)


def fetch_file(name: str, filename: str, revision: str | None) -> Path:
    """At a commit, what the cache knows needs no hub: neither a file, nor that there is none."""
    missing = MissingFile(f"model: {name} has no {filename}")
    try:
        is_known_missing = not isinstance(try_to_load_from_cache(name, filename, revision=revision), str | None)
        if not (is_known_missing and re.fullmatch(r"[0-9a-f]{40}", revision or "")):
            return Path(hf_hub_download(name, filename, revision=revision))
    except GatedRepoError as error:
        cure = "Accept its terms on the hub, and set HF_TOKEN on every node."
        raise ConfigError(f"model: {name} is gated, so {filename} cannot be fetched. {cure}") from error
    except RevisionNotFoundError as error:
        raise ConfigError(f"revision: {name} has no revision {revision}") from error
    except LocalEntryNotFoundError as error:
        # A mirror answers with a bare 404. Whoever turns the hub off says that the cache is all there is.
        is_not_found = isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404
        if not (is_known_missing or is_not_found or constants.HF_HUB_OFFLINE):
            cure = "Check its spelling and try again, or set HF_HUB_OFFLINE=1 if the cache has the whole model."
            raise ConfigError(
                f"model: {filename} of {name} is not cached, and the hub did not give it. {cure}"
            ) from error
        raise missing from error
    except EntryNotFoundError as error:
        raise missing from error
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            cure = "Free some, or point HF_HOME at a larger disk."
            raise ConfigError(f"model: no room for {filename} of {name} in {constants.HF_HUB_CACHE}. {cure}") from error
        raise ConfigError(
            f"model: {name} is neither a folder nor a model that the hub gives us. Check its spelling."
        ) from error
    raise missing


def fetch_folder(name: str, folder: str, revision: str | None) -> Path:
    """If the hub cannot be reached, the folder has what the cache has."""
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=f"{folder}/*"), folder)
    except (OSError, ValueError) as error:
        raise ConfigError(f"model: the hub did not give the folder {folder} of {name}. Try again.") from error

"""Downloads from the Hugging Face hub."""

import io
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    list_repo_files,
    snapshot_download,
)
from huggingface_hub.errors import GatedRepoError, HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import disable_progress_bars
from tqdm import tqdm

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.telemetry.progress import SECONDS_BETWEEN_LINES, log_progress

logger = logging.getLogger(__name__)
# A repository of GGUF files has none of the small files, and is none the worse for it.
logging.getLogger(snapshot_download.__module__).addFilter(
    lambda record: not record.getMessage().startswith("No files matched")
)


def download_snapshot(hub_id: str, revision: str | None, files: list[str]) -> Path:
    """Those of the files that exist. The folder is named for its commit."""
    disable_progress_bars()
    # Usually this is over at once, and a refusal should then be the only line.
    notice = threading.Timer(SECONDS_BETWEEN_LINES, logger.info, ["Fetching %s", hub_id])
    notice.start()
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except HFValidationError:
        raise StartupError(f"{hub_id} is neither a folder nor a hub id. Check the name.") from None
    except BUGS:
        raise
    except Exception as error:
        at = f" at revision {revision}" if revision else ""
        problem = f"{hub_id} is not a folder, and the hub did not supply it{at}"
        raise _explain(error, hub_id, problem) from None
    finally:
        notice.cancel()


def download_file(hub_id: str, commit: str, name: str) -> None:
    """If the repository has it."""
    with _fetching(hub_id, name), suppress(RemoteEntryNotFoundError):
        hf_hub_download(hub_id, name, revision=commit, tqdm_class=_LoggedBar)


def file_size(hub_id: str, commit: str, name: str) -> int:
    with _fetching(hub_id, name):
        return get_hf_file_metadata(hf_hub_url(hub_id, name, revision=commit)).size or 0


def read_range(hub_id: str, commit: str, name: str, span: Span) -> bytes:
    """A mirror that ignores the range is cut off at its end."""
    url, data = hf_hub_url(hub_id, name, revision=commit), bytearray()
    asked = {"Range": f"bytes={span.start}-{span.stop - 1}", "Accept-Encoding": "identity"}
    headers, timeout = build_hf_headers() | asked, constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        _fetching(hub_id, name),
        get_session().stream("GET", url, headers=headers, timeout=timeout) as response,
    ):
        hf_raise_for_status(response)
        at = span.start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in response.iter_bytes():
            data += chunk[max(0, span.start - at) : span.stop - at]
            if (at := at + len(chunk)) >= span.stop:
                return bytes(data)
        raise OSError(f"it ends after {at} bytes")


def list_files(hub_id: str, commit: str) -> list[str]:
    """Empty if the hub is out of reach: a model in the cache must still start."""
    try:
        return list_repo_files(hub_id, revision=commit)
    except BUGS:
        raise
    except Exception:
        logger.debug("Cannot list %s", hub_id, exc_info=True)
        return []


@contextmanager
def _fetching(hub_id: str, name: str) -> Iterator[None]:
    try:
        yield
    except BUGS:
        raise
    except Exception as error:
        raise _explain(error, hub_id, f"cannot download {name} of {hub_id}") from None


def _explain(error: Exception, hub_id: str, problem: str) -> StartupError:
    """The hub's client raises its own errors, its HTTP library's and the file system's."""
    if isinstance(error, GatedRepoError):
        return StartupError(f"{hub_id} is gated. Accept its terms on the hub, and set HF_TOKEN.")
    cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
    return StartupError(
        f"{problem} ({cause}). Check the name and the network, and set HF_TOKEN for a private "
        "model."
    )


class _LoggedBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # older clients pass it, and only their own bar takes it
        options.update(file=io.StringIO(), disable=False, mininterval=SECONDS_BETWEEN_LINES)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.total:
            log_progress(f"Downloading {self.desc.rpartition('/')[2]}", self.n, self.total)

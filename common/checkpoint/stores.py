"""Lists and reads objects with each cloud's own client, which needs no torch.

They honour the streamer's variables too, so that both reach the same server in the same way.
"""

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol

from splitserve.common.base.errors import StartupError
from splitserve.common.base.extras import require_extra

_CONNECT_SECONDS = 10
_READ_SECONDS = 60
_ATTEMPTS = 3
_GCS_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class StoredObject:
    url: str
    size: int
    version: str  # changes when its contents do

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Store(Protocol):
    def list(self, folder_url: str) -> list[StoredObject]:
        """Those directly in the folder."""

    def open(self, stored: StoredObject) -> AbstractContextManager[Readable]:
        """That version of it, from its start."""


def is_url(model: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", model) is not None


def store_for(url: str) -> Store:
    scheme, _, rest = url.partition("://")
    if scheme not in _STORES or not rest.partition("/")[0]:
        raise StartupError(f"{url} is no bucket. Give s3://BUCKET/FOLDER or gs://BUCKET/FOLDER.")
    return _store(scheme)


class S3:
    def __init__(self) -> None:
        require_extra("s3", "a model at s3://")

    @property
    def own_endpoint(self) -> str | None:
        """Unless it is Amazon's."""
        endpoint: str = self._client.meta.endpoint_url
        return None if ".amazonaws.com" in endpoint else endpoint

    def list(self, folder_url: str) -> list[StoredObject]:
        bucket, prefix = _split(folder_url + "/")
        with self._explaining(folder_url):
            pages = self._client.get_paginator("list_objects_v2")
            return [
                StoredObject(f"s3://{bucket}/{entry['Key']}", entry["Size"], entry["ETag"])
                for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
                for entry in page.get("Contents", ())
            ]

    @contextmanager
    def open(self, stored: StoredObject) -> Iterator[Readable]:
        bucket, key = _split(stored.url)
        with self._explaining(stored.url):
            response = self._client.get_object(Bucket=bucket, Key=key, IfMatch=stored.version)
            with closing(response["Body"]) as body:
                yield body

    @cached_property
    def _client(self) -> Any:
        import boto3
        import botocore.config

        unsigned = os.environ.get("RUNAI_STREAMER_S3_UNSIGNED") == "1"
        config = botocore.config.Config(
            connect_timeout=_CONNECT_SECONDS,
            read_timeout=_READ_SECONDS,
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
            signature_version=botocore.UNSIGNED if unsigned else None,
        )
        return boto3.Session().client("s3", config=config)

    @contextmanager
    def _explaining(self, url: str) -> Iterator[None]:
        from botocore import exceptions

        keys = (
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or "
            "RUNAI_STREAMER_S3_UNSIGNED=1 for a public bucket."
        )
        try:
            yield
        except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
            raise StartupError(f"there are no credentials for {url}. {keys}") from None
        except exceptions.ClientError as error:
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            raise _refusal(url, status, error.response["Error"].get("Code", status), keys) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise _failure(url, error, "Check it, AWS_ENDPOINT_URL and the network.") from None


class Gcs:
    def __init__(self) -> None:
        require_extra("gcs", "a model at gs://")

    def list(self, folder_url: str) -> list[StoredObject]:
        bucket, prefix = _split(folder_url + "/")
        with self._explaining(folder_url):
            blobs = self._client.list_blobs(bucket, prefix=prefix, delimiter="/", **self._timeouts)
            return [
                StoredObject(f"gs://{bucket}/{b.name}", b.size, str(b.generation)) for b in blobs
            ]

    @contextmanager
    def open(self, stored: StoredObject) -> Iterator[Readable]:
        bucket, key = _split(stored.url)
        with self._explaining(stored.url):
            blob = self._client.bucket(bucket).blob(key)
            same = int(stored.version)
            with blob.open("rb", _GCS_CHUNK_BYTES, if_generation_match=same, **self._timeouts) as f:
                yield f

    @property
    def _timeouts(self) -> dict[str, Any]:
        from google.cloud.storage.retry import DEFAULT_RETRY

        retry = DEFAULT_RETRY.with_timeout(_CONNECT_SECONDS)
        return {"timeout": (_CONNECT_SECONDS, _READ_SECONDS), "retry": retry}

    @cached_property
    def _client(self) -> Any:
        from google.cloud.storage import Client
        from runai_model_streamer_gcs.credentials.credentials import get_credentials

        endpoint = os.environ.get("CLOUD_STORAGE_EMULATOR_ENDPOINT")
        options = {"api_endpoint": endpoint} if endpoint else None
        return Client(None, get_credentials().gcp_credentials(), client_options=options)

    @contextmanager
    def _explaining(self, url: str) -> Iterator[None]:
        from google.api_core.exceptions import GoogleAPICallError, GoogleAPIError
        from google.auth.exceptions import GoogleAuthError

        keys = (
            "Set GOOGLE_APPLICATION_CREDENTIALS, or "
            "RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS=1 for a public bucket."
        )
        try:
            yield
        except GoogleAuthError:
            raise StartupError(f"there are no usable credentials for {url}. {keys}") from None
        except GoogleAPICallError as error:
            raise _refusal(url, error.code, type(error).__name__, keys) from None
        except (GoogleAPIError, OSError, ValueError) as error:
            raise _failure(url, error, "Check it and the network.") from None


_STORES: dict[str, type[Store]] = {"s3": S3, "gs": Gcs}


@cache
def _store(scheme: str) -> Store:
    return _STORES[scheme]()


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.partition("://")[2].partition("/")
    return bucket, key


def _refusal(url: str, status: int, code: str, keys: str) -> StartupError:
    if status in (401, 403):
        return StartupError(f"access to {url} is refused ({code}). {keys}")
    if status == 404:
        return StartupError(f"{url} does not exist ({code}). Check the name.")
    if status == 412:
        return StartupError(f"{url} has changed since it was listed. Start again.")
    return StartupError(f"cannot read {url} ({code}). Check the name and the region.")


def _failure(url: str, error: Exception, fix: str) -> StartupError:
    cause = str(error).strip().partition("\n")[0].rstrip(".:")
    return StartupError(f"cannot read {url} ({cause:.200}). {fix}")

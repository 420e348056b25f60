"""Object stores on loopback, and the variables that keep their clients there."""

import contextlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.processes import Process, free_port, patiently
from tests.support.programs import require_extra, require_program

_KEY, _SECRET = "tester", "not-a-real-secret"


def isolate_from_the_cloud(patch):
    """None of the user's credentials, and no metadata service."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "GOOGLE_", "RUNAI_")):
            patch.delenv(name)
    nowhere = f"127.0.0.1:{free_port()}"
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{nowhere}",
        "AWS_REGION": "us-east-1",
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": f"http://{nowhere}",
        "NO_GCE_CHECK": "true",
        "no_proxy": "127.0.0.1",
    }
    variables |= dict.fromkeys(
        ["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], nowhere
    )
    files = ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG"]
    for name, value in (variables | dict.fromkeys(files, os.devnull)).items():
        patch.setenv(name, value)


class SeaweedS3:
    def __init__(self):
        import boto3
        import botocore.config

        once = botocore.config.Config(retries={"total_max_attempts": 1})
        self.client = boto3.Session().client("s3", config=once)

    def upload(self, folder, name):
        for path in folder.iterdir():
            self.put(f"{name}/{path.name}", path.read_bytes())
        return f"s3://models/{name}"

    def put(self, key, content):
        self.client.put_object(Bucket="models", Key=key, Body=content)

    def is_ready(self):
        import botocore.exceptions

        with contextlib.suppress(
            botocore.exceptions.ClientError, botocore.exceptions.BotoCoreError
        ):
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="models")
            self.put("ready", b"." * 10_000)
            return True
        return False


@contextlib.contextmanager
def seaweed(folder, patch):
    """A real S3 server with the bucket `models`, which wants credentials."""
    require_extra("s3")
    credentials = [{"accessKey": _KEY, "secretKey": _SECRET}]
    identity = {"name": _KEY, "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ("master", "volume", "filer", "s3")
    ports = {f"-{name}.port{kind}": free_port() for name in services for kind in ("", ".grpc")}
    flags = [f"{flag}={port}" for flag, port in ports.items()]
    flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=20"]
    flags += ["-master.peers=none", "-volume.minFreeSpace=0", "-volume.preStopSeconds=0"]
    flags += ["-s3", f"-s3.config={folder / 's3.json'}", f"-dir={folder}"]
    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['-s3.port']}")
    patch.setenv("AWS_ACCESS_KEY_ID", _KEY)
    patch.setenv("AWS_SECRET_ACCESS_KEY", _SECRET)
    with Process("server", *flags, command=[require_program("weed")], cwd=folder) as process:
        try:
            patiently((server := SeaweedS3()).is_ready)
            yield server
        finally:
            process.popen.kill()  # it takes many seconds to stop by itself


class _Gcs(BaseHTTPRequestHandler):
    """The listing and the download of Cloud Storage's JSON API. Buckets are folders."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        bucket, key = re.search(r"/b/([^/]+)(?:/o/?(.*))?", url.path).groups()
        root = self.server.root / bucket
        path = root / unquote(key or "")
        if not path.exists():
            self._answer(404, json.dumps({"error": {"code": 404, "message": "None"}}).encode())
        elif not key:
            files = root.glob(query.get("prefix", "") + "*")
            items = [self._describe(root, file) for file in files if file.is_file()]
            self._answer(200, json.dumps({"items": items}).encode())
        elif query.get("alt") != "media":
            self._answer(200, json.dumps(self._describe(root, path)).encode())
        else:
            content = path.read_bytes()
            first, last = re.findall(r"(\d+)-(\d*)", self.headers.get("Range", "0-"))[0]
            part = content[int(first) : int(last) + 1 if last else None]
            extent = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
            self._answer(206 if "Range" in self.headers else 200, part, {"Content-Range": extent})

    def _describe(self, root, path):
        return {
            "name": str(path.relative_to(root)),
            "bucket": root.name,
            "size": str(path.stat().st_size),
            "generation": "1",
        }

    def _answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def imitation_gcs(root, patch):
    require_extra("gcs")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Gcs) as server:
        server.root = root
        patch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS", "1")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()

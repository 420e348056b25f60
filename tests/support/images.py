"""Builds the project's images, and removes them with all their layers."""

import contextlib
import functools
import os
import re
import shutil
import ssl
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support.containers import docker, require_root, succeeds, unique_name
from tests.support.cpu_torch import torch_index
from tests.support.programs import REPOSITORY, require_program

_RUN = unique_name()
_PREBUILT = os.environ.get("SPLITSERVE_TEST_IMAGES")
IMAGE_REPOSITORY = _PREBUILT or _RUN

# Every layer inherits the base's label, those of untagged stages too.
_BASE, _LABEL = f"{_RUN}:base", f"{_RUN}=base"
_SUITE = "bookworm"
_PACKAGES = "ca-certificates,libpython3-dev,python3,python3-venv"
# Some storage drivers look at every file after each step of a build.
_UNREAD = [f"usr/share/{name}/*" for name in ("doc", "info", "locale", "man", "zoneinfo")]
_UNNEEDED = [*_UNREAD, "dev/*", "var/cache/apt/archives/*.deb", "var/lib/apt/lists/*_*"]
_DPKG_SETTINGS = "force-unsafe-io\n" + "".join(f"path-exclude /{path}\n" for path in _UNREAD)


def image_name(variant):
    return f"{IMAGE_REPOSITORY}:{version('splitserve')}-{variant}"


@contextlib.contextmanager
def built_images(scratch):
    """The router and the CPU worker. Its end also removes what `build` has made since."""
    try:
        if not _PREBUILT:
            build(image_name("router"), "router")
            if _make_base() == "pulled":
                build(image_name("cpu"), "worker")
            else:  # with no registry in reach, torch's own index will not be either
                with torch_index(scratch) as url:
                    build(image_name("cpu"), "worker", TORCH_INDEX=url)
        yield
    finally:
        docker("image", "prune", "--all", "--force", f"--filter=label={_LABEL}")
        _make_base.cache_clear()


def build(name, target, **arguments):
    """On the host's network, a build reaches the package indexes that the host does."""
    _make_base()
    options = [f"--build-arg={key}={value}" for key, value in arguments.items()]
    options += [f"--build-arg=BASE_IMAGE={_BASE}", f"--target={target}", f"--tag={name}"]
    docker("build", "--force-rm", "--network=host", *options, REPOSITORY, timeout=1800)


@functools.cache
def _make_base():
    """From the Dockerfile's default, if that can be pulled."""
    default = re.search(r"^ARG BASE_IMAGE=(.*)", (REPOSITORY / "Dockerfile").read_text(), re.M)[1]
    if succeeds("image", "inspect", default) or succeeds("pull", default):
        docker("build", f"--label={_LABEL}", f"--tag={_BASE}", "-", input=f"FROM {default}")
        return "pulled"
    _bootstrap()
    return "bootstrapped"


def _bootstrap():
    debootstrap = require_program("debootstrap")
    require_root("making a base image")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        options = ["--variant=minbase", f"--include={_PACKAGES}"]
        settings = root / "etc/dpkg/dpkg.cfg.d/quick"
        settings.parent.mkdir(parents=True)
        settings.write_text(_DPKG_SETTINGS)
        subprocess.run([debootstrap, *options, _SUITE, root, *_debian_mirror()], check=True)
        # Behind a private mirror, the image must trust and ask what the host does.
        trusted = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
        authorities = "/etc/ssl/certs/ca-certificates.crt"
        shutil.copy(trusted, f"{root}{authorities}")
        (root / "etc/apt/apt.conf.d/host").write_text(_apt_settings())
        pack = ["tar", "--create", "--directory", root, *(f"--exclude=./{p}" for p in _UNNEEDED)]
        subprocess.run([*pack, "--file", f"{root}.tar", "."], check=True)
        variables = (
            "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "
            f"SSL_CERT_FILE={authorities} PIP_CERT={authorities}"
        )
        changes = [f"--change=ENV {variables}", f"--change=LABEL {_LABEL}"]
        docker("import", *changes, f"{root}.tar", _BASE)


def _debian_mirror():
    """The host's, or none for debootstrap's default."""
    wanted = ["Origin: Debian", f"Release: {_SUITE}"]
    return _apt("apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted).split()[:1]


def _apt_settings():
    lines = _apt("apt-config", "dump").splitlines(keepends=True)
    return "".join(line for line in lines if re.match(r"Acquire::(Check-|https?::Proxy)", line))


def _apt(*command):
    if shutil.which(command[0]) is None:
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout

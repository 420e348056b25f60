"""Builds the project's images, and removes them with all their layers."""

import contextlib
import os
import re
import sys
import sysconfig
from importlib.metadata import version

from tests.support import base_images
from tests.support.containers import OPTIONS_OF_IMAGES, docker, succeeds, unique_name
from tests.support.cpu_torch import torch_index
from tests.support.programs import REPOSITORY

_RUN = unique_name()
_PREBUILT = os.environ.get("SPLITSERVE_TEST_IMAGES")
IMAGE_REPOSITORY = _PREBUILT or _RUN

# Every layer inherits the base's label, those of untagged stages too.
_BASE, _LABEL = f"{_RUN}:base", f"{_RUN}=base"


def image_name(variant):
    return f"{IMAGE_REPOSITORY}:{version('splitserve')}-{variant}"


@contextlib.contextmanager
def built_images(scratch, as_released):
    """The router and the CPU worker. Its end also removes what `build` has made since."""
    try:
        if as_released:
            _build_as_released(scratch)
        elif not _PREBUILT:
            _build_quickly()
        yield
    finally:
        docker("image", "prune", "--all", "--force", f"--filter=label={_LABEL}")


def build(name, target, **arguments):
    """On the host's network, a build reaches the package indexes that the host does."""
    options = [f"--build-arg={key}={value}" for key, value in arguments.items()]
    options += [f"--build-arg=BASE_IMAGE={_BASE}", f"--target={target}", f"--tag={name}"]
    docker("build", "--force-rm", "--network=host", *options, REPOSITORY, timeout=1800)


def _build_as_released(scratch):
    default = re.search(r"^ARG BASE_IMAGE=(.*)", (REPOSITORY / "Dockerfile").read_text(), re.M)[1]
    if not (has_registry := _pull_base(default)):
        base_images.bootstrap(_BASE, _LABEL)
    if _PREBUILT:
        return
    build(image_name("router"), "router")
    if has_registry:
        build(image_name("cpu"), "worker")
    else:  # torch's own index will not be in reach either
        with torch_index(scratch) as url:
            build(image_name("cpu"), "worker", TORCH_INDEX=url)


def _build_quickly():
    """Installing torch in an image takes minutes. So workers run in the router's image, which has
    all of our code, and find torch and NIXL in a mount of the tests' own packages.
    """
    release = f"3.{sys.version_info.minor}"
    if not _pull_base(f"python:{release}-slim-bookworm"):
        base_images.copy_from_host(_BASE, _LABEL)
    build(image_name("router"), "router")
    docker("tag", image_name("router"), image_name("cpu"))
    OPTIONS_OF_IMAGES[image_name("cpu")] = [
        f"--volume={sysconfig.get_path('platlib')}:/opt/borrowed:ro",
        f"--env=PYTHONPATH=/opt/splitserve/lib/python{release}/site-packages:/opt/borrowed",
    ]


def _pull_base(image):
    if not (succeeds("image", "inspect", image) or succeeds("pull", image)):
        return False
    docker("build", f"--label={_LABEL}", f"--tag={_BASE}", "-", input=f"FROM {image}")
    return True

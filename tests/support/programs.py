"""Programs that tests need beside the Python packages."""

import os
import shutil
from pathlib import Path

import pytest

from splitserve.common.base.extras import has_extra

REPOSITORY = Path(__file__).resolve().parents[2]


def require_program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def require_extra(name):
    if not has_extra(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the {name} extra is not installed")

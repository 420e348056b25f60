"""What compose.yaml does before it starts a service. This needs no engine."""

import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.programs import REPOSITORY

SERVICES = yaml.safe_load((REPOSITORY / "compose.yaml").read_text())["services"].values()


def tokens_of_services_started_together(folder, given=""):
    program = folder / "splitserve"
    program.write_text('#!/bin/sh\necho "$SPLITSERVE_SERVICE_TOKEN" "$@"')
    program.chmod(0o755)
    environment = {
        "PATH": os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.defpath]),
        "XDG_CACHE_HOME": str(folder),
        "SPLITSERVE_SERVICE_TOKEN": given,
    }
    started = [
        subprocess.Popen(
            [word.replace("$$", "$") for word in service["entrypoint"] + service["command"]],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for service in SERVICES
    ]
    printed = [process.communicate(timeout=60)[0].split() for process in started]
    assert [words[1:] for words in printed] == [service["command"] for service in SERVICES]
    return {words[0] for words in printed}


def test_the_services_share_a_private_random_token_that_outlasts_them(tmp_path_factory):
    ours, theirs = (tmp_path_factory.mktemp("volume") for _ in range(2))
    [token] = tokens_of_services_started_together(ours)
    assert tokens_of_services_started_together(ours) == {token}
    assert token not in tokens_of_services_started_together(theirs)
    [file] = ours.glob("service-token*")
    assert file.stat().st_mode & 0o077 == 0


def test_a_given_token_is_used_and_not_stored(tmp_path):
    assert tokens_of_services_started_together(tmp_path, "sesame") == {"sesame"}
    assert not list(tmp_path.glob("service-token*"))

"""Stand-ins for the Dockerfile's base image, for machines that reach no registry."""

import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.containers import docker, require_root
from tests.support.programs import require_program

_SUITE = "bookworm"
_PYTHON = ["libpython3-dev", "python3", "python3-venv"]
_TOOLS = ["coreutils", "dash", "gcc", "libc-bin", "libc6-dev", "libstdc++6"]
_AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"
# Some storage drivers look at every file after each step of a build.
_UNREAD = [f"usr/share/{name}/*" for name in ("doc", "info", "locale", "man", "zoneinfo")]
_UNNEEDED = [*_UNREAD, "dev/*", "var/cache/apt/archives/*.deb", "var/lib/apt/lists/*_*"]
_DPKG_SETTINGS = "force-unsafe-io\n" + "".join(f"path-exclude /{path}\n" for path in _UNREAD)
_NOT_COPIED = re.compile(
    r"/usr/share/(?!python-wheels)|.*/(lib(python.*|c|m-.*|mvec)\.a|lib[a-z]*san[._].*|.*lto(1|-dump.*))$"
)


def copy_from_host(name, label):
    """Python and a C compiler, from this machine's Debian packages. It takes seconds, and has no
    package manager.
    """
    require_program("dpkg-query")
    python = f"python3.{sys.version_info.minor}"
    listed = _output("dpkg-query", "--listfiles", *_with_dependencies([python, *_PYTHON, *_TOOLS]))
    paths = [Path(line) for line in listed.splitlines() if line.startswith("/")]
    # dpkg has /bin/sh for what is in /usr/bin.
    paths = {path.parent.resolve() / path.name for path in paths}
    paths |= {*Path("/usr/lib", python).rglob("__pycache__/*.pyc")}
    paths |= {*map(Path, ["/bin", "/lib", "/lib64", "/tmp", "/usr/bin/cc", "/etc/alternatives/cc"])}
    wanted = sorted(str(p) for p in paths if p.exists() and not _NOT_COPIED.match(str(p)))
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/root.tar"
        pack = ["tar", "--create", "--file", archive, "--no-recursion", "--files-from=-"]
        subprocess.run(pack, input="\n".join(wanted), text=True, check=True)
        _import(archive, name, label)


def bootstrap(name, label):
    """A whole Debian with Python and no compiler, as the Dockerfile's default is."""
    debootstrap = require_program("debootstrap")
    require_root("making a base image")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        options = ["--variant=minbase", f"--include=ca-certificates,{','.join(_PYTHON)}"]
        settings = root / "etc/dpkg/dpkg.cfg.d/quick"
        settings.parent.mkdir(parents=True)
        settings.write_text(_DPKG_SETTINGS)
        subprocess.run([debootstrap, *options, _SUITE, root, *_debian_mirror()], check=True)
        (root / "etc/apt/apt.conf.d/host").write_text(_apt_settings())
        # `_import` adds the host's, and Docker may refuse an archive that has a path twice.
        (root / _AUTHORITIES.lstrip("/")).unlink()
        pack = ["tar", "--create", "--directory", root, *(f"--exclude=./{p}" for p in _UNNEEDED)]
        subprocess.run([*pack, "--file", f"{root}.tar", "."], check=True)
        _import(f"{root}.tar", name, label)


def _import(archive, name, label):
    # Behind a private mirror, the image must trust what the host does.
    trusted = Path(ssl.get_default_verify_paths().cafile or _AUTHORITIES).resolve()
    rename = f"--transform=s|.*|.{_AUTHORITIES}|"
    subprocess.run(["tar", "--append", "--file", archive, rename, trusted], check=True)
    variables = (
        "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "
        f"SSL_CERT_FILE={_AUTHORITIES} PIP_CERT={_AUTHORITIES}"
    )
    docker("import", f"--change=ENV {variables}", f"--change=LABEL {label}", archive, name)


def _with_dependencies(packages):
    fields = "${db:Status-Status} ${Package} ${Pre-Depends}, ${Depends}\n"
    rows = (row.split(" ", 2) for row in _output("dpkg-query", "-W", "-f", fields).splitlines())
    needs = {name: rest for status, name, rest in rows if status == "installed"}
    assert needs.keys() >= set(packages), f"install {set(packages) - needs.keys()}"
    found, packages = set(), list(packages)
    while packages:
        if (package := packages.pop()) in needs and package not in found:
            found.add(package)
            packages += re.findall(r"(?:^|[,|] )([\w.+-]+)", needs[package])
    return found


def _debian_mirror():
    """The host's, or none for debootstrap's default."""
    wanted = ["Origin: Debian", f"Release: {_SUITE}"]
    return _output("apt-get", "indextargets", "--format", "$(REPO_URI)", *wanted).split()[:1]


def _apt_settings():
    lines = _output("apt-config", "dump").splitlines(keepends=True)
    return "".join(line for line in lines if re.match(r"Acquire::(Check-|https?::Proxy)", line))


def _output(*command):
    if shutil.which(command[0]) is None:
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout

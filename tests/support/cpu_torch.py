"""A package index with a stand-in for torch's CPU wheel, for machines that reach only PyPI.

PyPI's torch links to gigabytes of NVIDIA's libraries that a CPU never calls. The stand-in is the
installed torch, with each of them replaced by a tiny library of functions that abort.
"""

import contextlib
import functools
import http.server
import importlib.metadata
import re
import subprocess
import threading
import zipfile
from pathlib import Path

_UNUSED = re.compile(r"torch/(include|test|share)/|torch/bin/(?!torch_shm)|.*\.pyc$|\.\./")
_GPU_REQUIREMENT = re.compile(r"^Requires-Dist: (cuda|nvidia|triton).*\n", re.MULTILINE)
_RUNTIME = "libcudart"  # small, and torch asks it whether there is a GPU


@contextlib.contextmanager
def torch_index(folder):
    """Yields the URL of an index on loopback."""
    _write_wheel(folder / "torch", scratch=folder)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            for wheel in folder.glob("torch/*.whl"):
                wheel.unlink()


def _write_wheel(folder, scratch):
    torch = importlib.metadata.distribution("torch")
    files = {
        str(name): Path(name.locate())
        for name in torch.files
        if not _UNUSED.match(str(name)) and not name.parts[0].endswith(".dist-info")
    }
    libraries = [path for name, path in files.items() if re.match(r"torch/lib/.*\.so", name)]
    for path in _replacements(libraries, Path(torch.locate_file("")), scratch):
        files[f"torch/lib/{path.name}"] = path

    info, tags = f"torch-{torch.version}.dist-info", torch.read_text("WHEEL")
    tag = re.search(r"^Tag: (.*)", tags, re.MULTILINE)[1]
    folder.mkdir()
    with zipfile.ZipFile(folder / f"torch-{torch.version}-{tag}.whl", "w") as wheel:
        for name, path in files.items():
            wheel.write(path, name)
        wheel.writestr(f"{info}/WHEEL", tags)
        wheel.writestr(f"{info}/METADATA", _GPU_REQUIREMENT.sub("", torch.read_text("METADATA")))
        names = [*wheel.namelist(), f"{info}/RECORD"]
        wheel.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in names))


def _replacements(libraries, site_packages, scratch):
    """A file for each of NVIDIA's libraries that these link to."""
    linked = set(re.findall(r"NEEDED.*\[(.*)\]", _output("readelf", "--dynamic", *libraries)))
    wanted = _symbols("--undefined-only", *libraries)
    for original in site_packages.glob("nvidia/*/lib/*"):
        if original.name not in linked:
            continue
        if original.name.startswith(_RUNTIME):
            yield original
            continue
        defined = _symbols("--defined-only", original)
        names = sorted(wanted.keys() & defined.keys())
        source = "".join(f"void {name}(void) {{ __builtin_abort(); }}\n" for name in names)
        versions, replacement = scratch / "versions", scratch / original.name
        [version] = {defined[name] for name in names} or {""}
        versions.write_text(f"{version} {{ global: *; }};")
        link = f"-Wl,-soname,{original.name},--version-script,{versions}"
        command = ["cc", "-shared", "-fPIC", link, "-o", replacement, "-xc", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        yield replacement


def _symbols(which, *libraries):
    """With their versions."""
    listing = _output("nm", "--dynamic", "--just-symbols", which, *libraries)
    return dict(re.findall(r"^(\w+)@*(.*)", listing, re.MULTILINE))


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout

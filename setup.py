"""Maps the top-level folders into one `splitserve` package and builds the C kernels."""

from pathlib import Path

from setuptools import Extension, find_packages, setup

FOLDERS = ["protos", "kernels", "common", "router"]
FOLDERS += ["encode_service", "prefill_service", "decode_service"]

# splitserve/ also holds a symlink to each folder, for tools that do not read this file.
LINKED = [f"{folder}*" for folder in FOLDERS]

packages = ["splitserve", *(f"splitserve.{folder}" for folder in FOLDERS)]
for folder in FOLDERS:
    packages += [f"splitserve.{folder}.{name}" for name in find_packages(folder)]
packages += [f"splitserve.{name}" for name in find_packages("splitserve", exclude=LINKED)]

kernels = Extension(
    "splitserve.kernels._native",
    sources=sorted(map(str, Path("kernels/csrc").glob("*.c"))),
    depends=sorted(map(str, Path("kernels/csrc").glob("*.h"))),
    # No contraction: the compiler must not fuse a multiply and an add in one tile shape and
    # not in another, or a row's result would depend on its batch.
    extra_compile_args=["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-g0"],
    libraries=["m", "pthread"],
    # Without a compiler the install still succeeds, and the torch kernels take over.
    optional=True,
    py_limited_api=True,
)

setup(
    packages=packages,
    package_dir={"splitserve": "splitserve"} | {f"splitserve.{name}": name for name in FOLDERS},
    package_data={
        "": ["*.pyi", "py.typed"],
        "splitserve.protos": ["splitserve/v1/*.proto"],
        "splitserve.router.api.admin": ["static/*"],
    },
    include_package_data=False,
    ext_modules=[kernels],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

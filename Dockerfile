# docker build --target router --tag splitserve:0.1.0-router .
# docker build --target worker --tag splitserve:0.1.0-cpu .
# docker build --target worker --tag splitserve:0.1.0-cuda --build-arg DEVICE=cuda .

# Debian or Ubuntu, with Python 3.11 or later, its headers and its venv module.
ARG BASE_IMAGE=python:3.11-slim-bookworm


# What the router needs. The worker adds to it, so the images share this layer.
FROM ${BASE_IMAGE} AS common
# /cache and /tmp are all that is written. /usr/local/nvidia is where some clusters put the driver.
ENV PATH=/opt/splitserve/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HOME=/cache XDG_CACHE_HOME=/cache USER=splitserve \
    SPLITSERVE_HOST=0.0.0.0
ENTRYPOINT ["splitserve"]
COPY constraints.txt pyproject.toml scripts/install_in_image.sh /source/
# WHEELS is the URL of a folder from which everything is to come. EXTRAS is like "s3 gcs".
ARG WHEELS EXTRAS
RUN cd /source && install --directory --owner 65532 --group 65532 /cache \
    && python3 -m venv /opt/splitserve \
    && printf 'torch\nnixl\n' > excluded.txt \
    && sh install_in_image.sh --requirements pyproject.toml --excludes excluded.txt \
        ${EXTRAS:+$(printf -- '--extra=%s ' $EXTRAS)}


FROM common AS project
ARG WHEELS
RUN [ -n "$WHEELS" ] || command -v cc \
    || { apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev; }
COPY . /source
# The install would succeed without the C kernels, so look for them.
RUN cd /source && project=${WHEELS:+splitserve} \
    && sh install_in_image.sh --no-deps --prefix /project "${project:-.}" \
    && ls /project/lib/*/site-packages/splitserve/kernels/_native*.so


FROM common AS router
COPY --from=project /project /opt/splitserve
# A read-only container cannot keep bytecode. Importing compiles just the modules that are used.
RUN env -u PYTHONDONTWRITEBYTECODE python -c "import splitserve.cli, \
    splitserve.router.service, splitserve.common.checkpoint.hub"
USER 65532:65532


FROM common AS worker
# TORCH_INDEX is by default torch's own CPU index for cpu, and PyPI for cuda.
ARG DEVICE=cpu TORCH_INDEX WHEELS
# On a GPU, Triton compiles its launchers at run time, and NCCL reaches RDMA through libibverbs.
RUN cd /source && case "$DEVICE" in \
        cpu) index=${TORCH_INDEX:-https://download.pytorch.org/whl/cpu} \
            && echo nixl-cu12 > excluded.txt ;; \
        cuda) index=$TORCH_INDEX && : > excluded.txt \
            && { dpkg --status gcc libc6-dev ibverbs-providers >/dev/null 2>&1 || { apt-get update \
            && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers \
            && rm -r /var/lib/apt/lists/*; }; } ;; \
        *) echo "DEVICE is cpu or cuda, not $DEVICE" && exit 1 ;; \
    esac \
    && if [ -n "$index" ] && [ -z "$WHEELS" ]; then \
        sh install_in_image.sh --no-deps --default-index "$index" torch; \
    fi \
    && sh install_in_image.sh --requirements pyproject.toml --excludes excluded.txt \
    && cd /opt/splitserve/lib/*/site-packages && rm -rf nixl_ep* torch/include torch/test
COPY --from=project /project /opt/splitserve
RUN env -u PYTHONDONTWRITEBYTECODE python -c "import splitserve.cli, \
    splitserve.router.service, splitserve.common.checkpoint.hub, splitserve.common.worker.server, \
    splitserve.decode_service.service, splitserve.prefill_service.service, \
    splitserve.encode_service.service, splitserve.kernels.native, nixl"
USER 65532:65532

# From the repository's root:
#   docker build -f docker/Dockerfile -t keel:cpu .
#   docker build -f docker/Dockerfile -t keel:cuda --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/keel
ENV PATH=/opt/keel/bin:$PATH PIP_NO_CACHE_DIR=1
COPY requirements.lock /src/

FROM base AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" --constraint /src/requirements.lock torch

# PyPI's torch installs the CUDA libraries and Triton, which needs a C compiler at run time.
FROM base AS cuda
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
# With KEEL_DEVICE set, a container without a GPU fails at startup instead of using the CPU.
ENV KEEL_DEVICE=cuda:0 NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM $DEVICE
RUN pip install --requirement /src/requirements.lock
COPY . /src/
RUN pip install --no-deps /src \
    && groupadd --gid 10001 keel \
    && useradd --uid 10001 --gid keel --home-dir /cache --create-home keel
USER 10001:10001
WORKDIR /cache
ENV HF_HOME=/cache/huggingface TRITON_CACHE_DIR=/cache/triton KEEL_HOST=0.0.0.0 KEEL_PORT=8000
VOLUME /cache
EXPOSE 8000
# The first start downloads the models.
HEALTHCHECK --interval=10s --start-period=30m \
    CMD curl --fail --silent --max-time 5 --noproxy '*' "http://127.0.0.1:$KEEL_PORT/health" || exit 1
ENTRYPOINT ["keel"]
CMD ["serve"]

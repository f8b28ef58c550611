FROM python:3.11-slim AS build
WORKDIR /src
COPY constraints.txt ./
# This pip installs into the environment from outside, so the images carry no second copy.
RUN python -m pip install --no-cache-dir --constraint constraints.txt pip \
    && python -m venv --without-pip /opt/venv
ENV PIP_PYTHON=/opt/venv/bin/python \
    PIP_CONSTRAINT=constraints.txt \
    PIP_BUILD_CONSTRAINT=constraints.txt \
    PIP_NO_CACHE_DIR=1

FROM build AS build-server
COPY pyproject.toml README.md ./
COPY client client
COPY server server
RUN python -m pip install .

FROM build AS build-demo
# The demo uses no GPU, and the CUDA build would add several GB.
ARG PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
# Before the source, so that an edit does not fetch it again.
RUN python -m pip install torch
COPY pyproject.toml README.md ./
COPY client client
COPY server server
RUN python -m pip install ".[torch,gymnasium]"

FROM python:3.11-slim AS runtime
# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --user-group --create-home replayhub \
    && install -d -o replayhub -g replayhub /data /var/cache/numba
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    NUMBA_CACHE_DIR=/var/cache/numba
WORKDIR /app
USER 10001:10001

FROM runtime AS demo
COPY --from=build-demo /opt/venv /opt/venv
COPY examples examples
CMD ["python", "examples/apex_dqn.py"]

# Last, so that a plain `docker build` makes it.
FROM runtime AS server
COPY --from=build-server /opt/venv /opt/venv
COPY scripts/healthcheck.py scripts/
# Compiles the kernels. On another kind of CPU, Numba compiles them again into the same folder.
# Numba reads only a cache that it can write to, and the container may run as any user.
RUN python -c "import replayhub_server.api.server" && chmod -R a+rwX /var/cache/numba
ENV REPLAYHUB_HOST=0.0.0.0 \
    REPLAYHUB_PORT=8000 \
    REPLAYHUB_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
# The start period is for loading large buffers; the first success ends it.
HEALTHCHECK --interval=5s --timeout=10s --start-period=10m CMD ["python", "scripts/healthcheck.py"]
CMD ["replayhub", "serve"]

# Two images, built from the repository's root:
#   docker build -f docker/Dockerfile --target worker -t teletensor-worker .
#   docker build -f docker/Dockerfile --target client -t teletensor-client .
# For NVIDIA GPUs, build the worker with --build-arg EXTRA=server-gpu, as teletensor-worker-gpu.
# BASE_IMAGE needs Python 3.11 or later as python3, with venv.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/teletensor/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 10001 --user-group --create-home teletensor \
    && install -d -o teletensor -g teletensor /data /state


FROM base AS tools
WORKDIR /src
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
COPY docker/wheels /wheels
# After `make wheels`, the build uses those and no network.
RUN if ls /wheels/*.whl >/dev/null 2>&1; then \
        printf '[global]\nno-index = true\nfind-links = /wheels\n' >/etc/pip.conf; \
    fi \
    && python3 -m venv /opt/teletensor
COPY pyproject.toml docker/requirements.py ./
RUN python requirements.py >client.txt && pip install -r client.txt


FROM tools AS client-build
COPY README.md ./
COPY client client
COPY server server
RUN pip wheel --no-deps --wheel-dir /dist . && pip install --no-deps /dist/*.whl


FROM base AS client
COPY --from=client-build /opt/teletensor /opt/teletensor
USER 10001:10001
WORKDIR /home/teletensor
CMD ["python"]


FROM tools AS worker-build
# Empty takes the build that the extra chooses for this platform. requirements.py reads it.
ARG TENSORFLOW=""
ARG EXTRA=server
RUN python requirements.py "$EXTRA" >worker.txt \
    && pip install -r worker.txt \
    && rm -rf /opt/teletensor/lib/*/site-packages/tensorflow/include
COPY --from=client-build /dist /dist
RUN pip install --no-deps /dist/*.whl


FROM base AS worker
COPY --from=worker-build /opt/teletensor /opt/teletensor
COPY docker/health.py /opt/teletensor/health.py
# With no token and no client certificates, it refuses to start on these.
ENV TELETENSOR_LISTEN=0.0.0.0:7100 TELETENSOR_HTTP=0.0.0.0:7180
# For a GPU: what NVIDIA's runtime mounts, and a cache of compiled kernels that can be written.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility CUDA_CACHE_PATH=/tmp/cuda-cache
EXPOSE 7100 7180
USER 10001:10001
WORKDIR /home/teletensor
HEALTHCHECK --interval=5s --timeout=10s --start-period=120s --retries=6 \
    CMD ["python", "-I", "-S", "/opt/teletensor/health.py"]
ENTRYPOINT ["teletensor"]
CMD ["serve"]

# Build from the repository's root: docker build -f deploy/containers/Dockerfile -t dhbow .
FROM python:3.14-slim
COPY pyproject.toml README.md /source/
COPY dhbow /source/dhbow
RUN pip install --no-cache-dir "/source[dinov2,s3]" && useradd --create-home --uid 1000 dhbow
COPY deploy /deploy
# Kernels are compiled for the CPU that runs them, so their cache must be writable by any user.
ENV DASK_CONFIG=/deploy/dask.yaml NUMBA_CACHE_DIR=/tmp/numba
USER dhbow
WORKDIR /data
CMD ["dhbow", "--help"]

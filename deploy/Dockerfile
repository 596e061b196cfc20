# One image for the provider and the station. Build it from the repository's root:
#   docker build --file deploy/Dockerfile --tag chargefed .
FROM python:3.14-slim-trixie AS build

RUN python -m venv /opt/chargefed
ENV PATH=/opt/chargefed/bin:$PATH
WORKDIR /source

# Install the CPU build first, or pip would download several gigabytes of CUDA with the package.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch

COPY . ./
RUN pip install --no-cache-dir ".[postgres]"


FROM python:3.14-slim-trixie

# A new volume takes its owner and mode from its mount point.
RUN groupadd --gid 10001 chargefed \
    && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp chargefed \
    && install --directory --owner 10001 --group 10001 --mode 0700 \
        /srv/provider /srv/authority /srv/backups /srv/station \
        /srv/station-1 /srv/station-2 /srv/station-3 /srv/station-4

COPY --from=build /opt/chargefed /opt/chargefed
COPY --chmod=0644 deploy/provision.py /srv/provision.py
ENV PATH=/opt/chargefed/bin:$PATH

USER 10001:10001
EXPOSE 8470 8471
CMD ["csp-server", "run", "/srv/provider"]

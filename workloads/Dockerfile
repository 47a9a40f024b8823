# From the repository's root: docker build --platform linux/amd64 -f workloads/Dockerfile -t IMAGE .
ARG BASE=python:3.12-slim-bookworm
FROM ${BASE}

# The dependencies are a layer of their own, so a change to tpuctl rebuilds and pushes only the small one after it.
COPY workloads/requirements.txt /tmp/requirements.txt
RUN python -m pip install --no-cache-dir --no-deps -r /tmp/requirements.txt

COPY pyproject.toml README.md LICENSE /tmp/tpuctl/
COPY cli /tmp/tpuctl/cli
COPY recipes /tmp/tpuctl/recipes
COPY templates /tmp/tpuctl/templates
COPY workloads/tpuctl_workloads /tmp/tpuctl/workloads/tpuctl_workloads
RUN python -m pip install --no-cache-dir --no-deps /tmp/tpuctl \
    && rm -r /tmp/tpuctl /tmp/requirements.txt \
    && useradd --create-home --uid 1000 tpuctl

USER 1000
WORKDIR /home/tpuctl
ENV HOME=/home/tpuctl PYTHONUNBUFFERED=1
CMD ["python", "-m", "tpuctl_workloads"]

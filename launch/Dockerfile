# An image for `manylora serve` and for Ray's nodes, from a wheel. It has never been built. See docs/deployment.md.
#   pip wheel --no-deps --wheel-dir dist .
#   docker build --file launch/Dockerfile --tag manylora dist
FROM python:3.11-slim-bookworm

# The C kernels and Triton's launchers are compiled at the first start. KubeRay's readiness probe runs wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# torch's wheel brings the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"
COPY manylora-*.whl /tmp/wheel/
RUN pip install --no-cache-dir "$(echo /tmp/wheel/*.whl)[serve,s3]"

# With that file and these variables, a Ray head queries no cloud metadata address, and sends no report.
RUN useradd --create-home --uid 1000 manylora \
    && echo '{}' > /home/manylora/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/manylora
EXPOSE 8000
ENTRYPOINT ["manylora"]
CMD ["--help"]

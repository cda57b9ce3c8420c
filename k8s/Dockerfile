# From the repository's root: docker build -f k8s/Dockerfile -t ray-omni:0.1.0 .
# torch's wheels bring CUDA with them, so the node supplies only the driver.
FROM python:3.11-slim

# Triton compiles its kernels' launchers when they first run.
RUN apt-get update && apt-get install -y --no-install-recommends gcc g++ && rm -rf /var/lib/apt/lists/*

# The chart's image.rayVersion. KubeRay chooses features by it.
ARG RAY_VERSION=2.61.0
# "voice" is GPL-3.0, and only the cascade needs it.
ARG EXTRAS=vllm,voice,webrtc
WORKDIR /src
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt

# The dependencies first, around an empty package, so that a change of code rebuilds only the last layer.
COPY pyproject.toml constraints.txt ./
RUN mkdir ray_omni && touch ray_omni/__init__.py README.md && pip install "ray[serve]==${RAY_VERSION}" ".[${EXTRAS}]"
COPY README.md ./
COPY ray_omni ray_omni
RUN pip install --no-deps --force-reinstall .

RUN useradd --uid 1000 --create-home ray && install -d -o ray -g ray /models
USER 1000
WORKDIR /home/ray
ENV HF_HOME=/models \
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 ORT_DISABLE_TELEMETRY=1 VLLM_HOST_IP=127.0.0.1
EXPOSE 8000 8001
# KubeRay replaces this with `ray start`. With `docker run`, pass RAY_OMNI_API_KEY: the host is another machine.
CMD ["ray-omni", "serve", "--host", "0.0.0.0"]

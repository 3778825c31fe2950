# autotune on top of an engine's image, in an environment of its own. docs/verified.md says what has run.
#   docker build -t autotune .
#   docker run --init --gpus all --ipc=host -e HF_TOKEN -v "$PWD/runs:/study/runs" \
#     -v ~/.cache/huggingface:/root/.cache/huggingface autotune run --model Qwen/Qwen3-8B
ARG ENGINE_IMAGE=vllm/vllm-openai:v0.33.0
FROM ${ENGINE_IMAGE}

COPY pyproject.toml README.md /opt/src/
COPY requirements/dev.txt /opt/src/constraints.txt
COPY search_spaces /opt/src/search_spaces
COPY autotune /opt/src/autotune
RUN python3 -m venv /opt/autotune \
 && /opt/autotune/bin/pip install --no-cache-dir --constraint /opt/src/constraints.txt "/opt/src[postgres]" \
 && ln -sf /opt/autotune/bin/autotune /opt/autotune/bin/ray /usr/local/bin/

WORKDIR /study
ENTRYPOINT ["autotune"]
CMD ["--help"]

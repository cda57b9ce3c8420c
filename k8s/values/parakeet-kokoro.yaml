# One GPU of 16 GB, in one pod that holds all four stages. The shares are from `ray-omni plan`.
args:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  dtype: bfloat16
  stages:
    listener: {model: nvidia/parakeet-tdt-0.6b-v3, gpus: 0.18} # CC-BY-4.0: credit NVIDIA.
    thinker: {gpus: 0.59}
    talker: {model: onnx-community/Kokoro-82M-v1.0-ONNX, gpus: 0.08}
    vocoder: {gpus: 0.15}

groups:
  listener: {joins: thinker}
  thinker: {cpus: 8, memory: 24Gi, objectStoreGi: 2}
  talker: {joins: thinker}
  vocoder: {joins: thinker}

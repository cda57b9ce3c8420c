# Prompts are computed on GPUs of their own, so a long one does not hold up answers that are under way.
# Five GPUs, growing to thirteen: 80 GB for the two thinker pools, 24 GB for the rest.
args:
  model: Qwen/Qwen3-Omni-30B-A3B-Instruct
  dtype: bfloat16
  stages:
    thinker:
      gpus: 1
      replicas: {min: 1, max: 3}
      prefill:
        gpus: 1
        replicas: {min: 1, max: 2, target: 4} # Few prompts fit in one step, so a short queue is already a wait.
        max_batch_tokens: 4096
    talker:
      gpus: 1
      replicas: {min: 1, max: 4}
      prefill: {gpus: 1, replicas: {min: 1, max: 2, target: 4}, max_batch_tokens: 4096}
    vocoder: {gpus: 1, replicas: {min: 1, max: 2}}

# Change each gpuType to what your nodes' nvidia.com/gpu.product label says.
# The KV cache crosses through the object store, so both halves of a stage need a large one.
groups:
  ingress: {cpus: 4, objectStoreGi: 2}
  thinker_prefill: {gpuType: NVIDIA-H100-80GB-HBM3, cpus: 8, memory: 112Gi, objectStoreGi: 16}
  thinker: {gpuType: NVIDIA-H100-80GB-HBM3, cpus: 8, memory: 112Gi, objectStoreGi: 16}
  talker_prefill: {gpuType: NVIDIA-L4, cpus: 3, memory: 24Gi, objectStoreGi: 4}
  talker: {gpuType: NVIDIA-L4, cpus: 3, memory: 24Gi, objectStoreGi: 4}
  vocoder: {gpuType: NVIDIA-L4, memory: 12Gi}

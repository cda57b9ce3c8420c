# Three GPUs, growing to eight: 80 GB for each thinker (63 GB of weights), 24 GB for each talker and vocoder.
args:
  model: Qwen/Qwen3-Omni-30B-A3B-Instruct
  dtype: bfloat16
  ingress: {replicas: 2}
  stages:
    thinker:
      gpus: 1
      replicas: {min: 1, max: 2}
    talker: {gpus: 1, replicas: {min: 1, max: 4}}
    vocoder: {gpus: 1, replicas: {min: 1, max: 2}}

# Change each gpuType to what your nodes' nvidia.com/gpu.product label says.
groups:
  ingress: {cpus: 4, objectStoreGi: 2}
  thinker: {gpuType: NVIDIA-H100-80GB-HBM3, cpus: 8, memory: 96Gi, objectStoreGi: 4}
  talker: {gpuType: NVIDIA-L4, cpus: 3, memory: 24Gi, objectStoreGi: 2}
  vocoder: {gpuType: NVIDIA-L4, memory: 12Gi}

# One GPU of 24 GB, in one pod that holds all three stages. The shares are from `ray-omni plan`.
args:
  model: Qwen/Qwen2.5-Omni-3B
  dtype: bfloat16
  stages:
    thinker: {gpus: 0.68}
    talker: {gpus: 0.16}
    vocoder: {gpus: 0.16}

groups:
  thinker: {cpus: 6, memory: 24Gi, objectStoreGi: 2}
  talker: {joins: thinker}
  vocoder: {joins: thinker}

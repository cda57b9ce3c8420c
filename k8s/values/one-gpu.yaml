# One GPU of 24 GB, in one pod that holds all three stages. The args are those of deployments/qwen2_5_omni_3b.yaml.
args:
  model: Qwen/Qwen2.5-Omni-3B
  dtype: bfloat16
  stages:
    thinker: {gpus: 0.6, max_batch_tokens: 2048}
    talker: {gpus: 0.2}
    vocoder: {gpus: 0.2}

groups:
  thinker: {cpus: 6, memory: 24Gi, objectStoreGi: 2}
  talker: {joins: thinker}
  vocoder: {joins: thinker}

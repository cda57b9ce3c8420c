# One GPU of 24 GB, in one pod that holds all four stages. The shares are from `ray-omni plan`.
args:
  model: Qwen/Qwen3-4B-Instruct-2507
  dtype: bfloat16
  stages:
    listener: {model: openai/whisper-large-v3-turbo, gpus: 0.18}
    thinker: {gpus: 0.54}
    talker: {model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice, gpus: 0.17, max_requests: 16}
    vocoder: {gpus: 0.11, max_requests: 16}

groups:
  listener: {joins: thinker}
  thinker: {cpus: 8, memory: 32Gi, objectStoreGi: 2}
  talker: {joins: thinker}
  vocoder: {joins: thinker}

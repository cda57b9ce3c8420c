# One GPU of 24 GB, in one pod that holds all four stages. The args are those of deployments/voice_agent.yaml.
args:
  model: Qwen/Qwen3-4B-Instruct-2507
  dtype: bfloat16
  stages:
    listener: {model: openai/whisper-large-v3-turbo, gpus: 0.15}
    thinker: {gpus: 0.55, max_batch_tokens: 2048}
    talker: {model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice, gpus: 0.2}
    vocoder: {gpus: 0.1}

groups:
  listener: {joins: thinker}
  thinker: {cpus: 8, memory: 32Gi, objectStoreGi: 2}
  talker: {joins: thinker}
  vocoder: {joins: thinker}

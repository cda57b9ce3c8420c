# One GPU of 16 GB, in one pod that holds both stages.
args:
  model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice
  dtype: bfloat16
  stages:
    talker: {gpus: 0.7}
    vocoder: {gpus: 0.3}

stages: [talker, vocoder] # A Base checkpoint, which clones, also has `encoder`.
groups:
  talker: {cpus: 4, memory: 12Gi}
  vocoder: {joins: talker}

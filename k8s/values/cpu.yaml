# The CPU default: Whisper listens, a chat model answers and Piper speaks. With the head, it asks for 10.5 cores.
args:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

groupDefaults: {cpus: 1, memory: 4Gi}
groups:
  listener: {cpus: 2}
  thinker: {cpus: 2, memory: 6Gi}
  vocoder: {cpus: 2}

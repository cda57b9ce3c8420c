# For any laptop: 2 cores and 8 GB of memory are enough, and the weights are 700 MB.
# Whisper listens, a chat model answers and Piper speaks. Needs the "voice" extra.
http_options:
  host: 127.0.0.1 # A Serve config file listens on every interface unless told otherwise.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct # Any Hugging Face chat model, or a folder.
      stages:
        thinker:
          quantization: int8 # Less time for each token. Without it, the tokens are those of transformers.

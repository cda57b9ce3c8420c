# For a desktop with 16 GB of memory. The weights are 6 GB. On only 2 cores, an answer takes seconds to start.
# Parakeet listens, a chat model that can call tools answers, and Kokoro speaks. Needs the "voice" extra.
http_options:
  host: 127.0.0.1 # A Serve config file listens on every interface unless told otherwise.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      stages:
        listener: {model: nvidia/parakeet-tdt-0.6b-v3} # CC-BY-4.0: credit NVIDIA.
        thinker:
          quantization: int8
          draft_model: HuggingFaceTB/SmolLM2-135M-Instruct # It guesses tokens, and so speeds up a lone answer.
          kv_cache_tokens: 12288 # Room for a few calls with tools. It takes 4.8 GB when it is full.
        talker: {model: onnx-community/Kokoro-82M-v1.0-ONNX}

# Needs one GPU of 24 GB, shared by Whisper (1.6 GB of weights), a chat model with tools (8 GB) and Qwen3-TTS (2 GB).
# Sized from parameter counts. It has not run on a GPU or with the published weights.
http_options:
  host: 127.0.0.1 # Use 0.0.0.0 to serve other machines, and set RAY_OMNI_API_KEY.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen3-4B-Instruct-2507 # Any Hugging Face chat model, or a folder.
      dtype: bfloat16
      stages:
        listener: {model: openai/whisper-large-v3-turbo, gpus: 0.15}
        thinker: {gpus: 0.55, max_batch_tokens: 2048}
        talker: {model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice, gpus: 0.2}
        vocoder: {gpus: 0.1}

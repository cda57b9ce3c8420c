# Whisper, a chat model with tools and Qwen3-TTS, for one GPU of 24 GB.
# It has not run on a GPU or with the published weights.
# To see how it fits: ray-omni plan deployments/voice_agent.yaml --gpu-memory 22.5
http_options:
  host: 127.0.0.1 # To serve other machines, use 0.0.0.0 and set RAY_OMNI_API_KEY, without which they are refused.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen3-4B-Instruct-2507 # Any Hugging Face chat model, or a folder.
      stages:
        listener: {model: openai/whisper-large-v3-turbo}
        talker: {model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice, max_requests: 16}
        vocoder: {max_requests: 16}

# For one GPU of 16 GB. It has not run on a GPU or with the published weights.
# To see how it fits: ray-omni plan deployments/qwen3_tts.yaml --gpu-memory 15
http_options:
  host: 127.0.0.1 # To serve other machines, use 0.0.0.0 and set RAY_OMNI_API_KEY, without which they are refused.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice # A Base checkpoint, which clones, also has the stage `encoder`.

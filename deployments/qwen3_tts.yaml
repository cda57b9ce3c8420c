# Needs one GPU of 16 GB, shared by the talker (1.8 GB of weights) and the vocoder (0.2 GB).
# Sized from parameter counts. It has not run on a GPU or with the published weights.
http_options:
  host: 127.0.0.1 # Use 0.0.0.0 to serve other machines, and set RAY_OMNI_API_KEY.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice # A Base checkpoint, which clones, also has the stage `encoder`.
      dtype: bfloat16
      stages:
        talker: {gpus: 0.7}
        vocoder: {gpus: 0.3}

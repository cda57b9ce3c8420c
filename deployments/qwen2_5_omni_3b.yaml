# Needs one GPU of 24 GB, shared by the thinker (9.4 GB of weights), the talker (1.4 GB) and the vocoder (1.8 GB).
# Sized from parameter counts. It has not run on a GPU or with the published weights.
http_options:
  host: 127.0.0.1 # Use 0.0.0.0 to serve other machines, and set RAY_OMNI_API_KEY.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen2.5-Omni-3B
      dtype: bfloat16 # The vocoder stays in float32.
      stages:
        thinker: {gpus: 0.6, max_batch_tokens: 2048}
        talker: {gpus: 0.2}
        vocoder: {gpus: 0.2}

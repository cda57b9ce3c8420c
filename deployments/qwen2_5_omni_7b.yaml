# Needs two GPUs of 24 GB: one for the thinker (18 GB of weights), one for the talker (4 GB) and the vocoder (2 GB).
# Sized from parameter counts. It has not run on GPUs or with the published weights.
http_options:
  host: 127.0.0.1 # Use 0.0.0.0 to serve other machines, and set RAY_OMNI_API_KEY.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen2.5-Omni-7B
      dtype: bfloat16 # The vocoder stays in float32.
      stages:
        thinker:
          gpus: 1
          memory_fraction: 0.92 # The default would leave these weights little room for a KV cache.
          max_batch_tokens: 2048
        talker: {gpus: 0.5}
        vocoder: {gpus: 0.5}

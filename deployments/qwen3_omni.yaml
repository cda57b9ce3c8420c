# Needs two GPUs: 80 GB for the thinker (63 GB of weights), and 16 GB or more for the talker (7 GB) and the vocoder.
# Sized from parameter counts. It has not run on GPUs or with the published weights.
http_options:
  host: 127.0.0.1 # Use 0.0.0.0 to serve other machines, and set RAY_OMNI_API_KEY.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen3-Omni-30B-A3B-Instruct
      dtype: bfloat16
      stages:
        thinker:
          gpus: 1
          memory_fraction: 0.92 # The default would leave these weights little room for a KV cache.
          max_batch_tokens: 2048
        talker: {gpus: 0.75}
        vocoder: {gpus: 0.25}

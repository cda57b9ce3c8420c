# For two GPUs of 24 GB. It has not run on a GPU or with the published weights.
# To see how it fits: ray-omni plan deployments/qwen2_5_omni_7b.yaml --gpu-memory 22.5,22.5
http_options:
  host: 127.0.0.1 # To serve other machines, use 0.0.0.0 and set RAY_OMNI_API_KEY, without which they are refused.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen2.5-Omni-7B
      stages:
        thinker: {max_video_tokens: 4096, max_batch_tokens: 1024} # The weights leave little room on a card of this size.

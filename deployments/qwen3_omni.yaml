# For a GPU of 80 GB and one of 24 GB. The first alone fits too, but tightly.
# It has not run on a GPU or with the published weights.
# To see how it fits: ray-omni plan deployments/qwen3_omni.yaml --gpu-memory 79.6,22.5
http_options:
  host: 127.0.0.1 # To serve other machines, use 0.0.0.0 and set RAY_OMNI_API_KEY, without which they are refused.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: Qwen/Qwen3-Omni-30B-A3B-Instruct

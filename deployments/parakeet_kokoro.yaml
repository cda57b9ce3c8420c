# The parts of cpu_large.yaml, for one GPU of 16 GB. It has not run on a GPU. Needs the "voice" extra.
# To see how it fits: ray-omni plan deployments/parakeet_kokoro.yaml --gpu-memory 15
http_options:
  host: 127.0.0.1 # To serve other machines, use 0.0.0.0 and set RAY_OMNI_API_KEY, without which they are refused.
applications:
  - name: omni
    import_path: ray_omni.app:build
    args:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct # Any Hugging Face chat model, or a folder.
      stages:
        listener: {model: nvidia/parakeet-tdt-0.6b-v3} # CC-BY-4.0: credit NVIDIA.
        talker: {model: onnx-community/Kokoro-82M-v1.0-ONNX}

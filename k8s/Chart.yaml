apiVersion: v2
name: ray-omni
description: An omni model as a KubeRay RayService, with a worker group for each stage.
version: 0.1.0
appVersion: 0.1.0

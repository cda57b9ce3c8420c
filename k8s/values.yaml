# docs/deploying.md explains these. values/ has complete examples.

# The application's args, as in deployments/. `model` is required.
args: {}

image:
  repository: ray-omni # None is published: build the Dockerfile and push it to your own registry.
  tag: "" # The chart's appVersion, if empty.
  rayVersion: 2.61.0
  pullPolicy: IfNotPresent
  pullSecrets: []

# The ingress and every pool get a worker group, whose pods hold one replica each. Its GPUs and its range follow from
# the pool's `gpus` and `replicas` in args. Here, by pool name, go the keys that differ from groupDefaults, and:
#   pods: {min, max}   a range other than the replicas', to keep a spare pod or to leave room for a rolling update
#   joins: POOL        no group of its own: it shares that pool's pods, and their GPU
groups: {}

# The model's stages. One that is named in groups or in args counts too. A cascade also has a `listener`, a listener has
# only that, and a voice has `talker` and `vocoder`. A Qwen3-TTS that clones adds `encoder`.
stages: [thinker, talker, vocoder]

groupDefaults:
  cpus: 2
  memory: 8Gi # Includes the object store.
  objectStoreGi: 1
  gpuType: "" # A value of the node label gpuTypeLabel.
  nodeSelector: {}
  tolerations: []
  affinity: {}

gpuResource: nvidia.com/gpu
gpuTypeLabel: nvidia.com/gpu.product
idleTimeoutSeconds: 60 # How long a pod that holds no replica is kept.

# Runs Ray's control plane and builds the application. It holds no replica.
head:
  cpus: 2
  memory: 8Gi
  objectStoreGi: 1
  nodeSelector: {}
  tolerations: []
  affinity: {}

# With neither claimName nor storageClass, each pod downloads its own weights whenever it starts.
modelCache:
  claimName: "" # An existing ReadWriteMany claim.
  storageClass: "" # Or the chart makes one of this class.
  size: 200Gi

# Secrets that you have made, in the release's namespace.
secrets:
  hubToken: {name: "", key: token}
  apiKey: {name: "", key: key}
  thinkerKey: {name: "", key: key} # For a remote thinker's endpoint.
  rayToken: {name: ""} # Under the key auth_token. If empty, KubeRay makes one.

# Without an API key the chart sets args.allow_anonymous, so that other pods are served.
# It then refuses to expose the service outside the cluster, unless this is set.
allowAnonymous: false

env: [] # For every Ray container.
serviceAccountName: "" # For the workers. KubeRay makes the head's.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

service:
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

# A node's drain may evict the pods of a group until it has one fewer than its least number.
disruptionBudgets:
  enabled: true
  protectLastPod: true # It may not evict the head, or a group's only pod. The drain then waits for you to delete that.

# Closes every port to pods outside the release, but the API's on the ingress pods and, with podMonitor, the metrics'.
networkPolicy:
  enabled: true
  operatorLabels: {app.kubernetes.io/component: kuberay-operator} # These pods may reach Ray's dashboard.

podMonitor:
  enabled: false
  labels: {}
  interval: 15s

# The Grafana dashboard, as a ConfigMap for Grafana's sidecar to find.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# KubeRay's gcsFaultToleranceOptions, such as {redisAddress: "redis:6379"}. It costs a Redis that you keep available.
# Without it, losing the head pod restarts every stage.
faultTolerance: {}

upgrade:
  # NewCluster needs twice the GPUs until the new cluster has loaded. NewClusterWithIncrementalUpgrade needs fewer, and
  # a Gateway. None needs no more, and stops serving while the stages load.
  strategy: NewCluster
  oldClusterSeconds: 60 # How long the old cluster is kept once the new one is ready.
  incremental: {gatewayClassName: "", maxSurgePercent: 25, stepSizePercent: 25, intervalSeconds: 30}

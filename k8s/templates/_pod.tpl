{{/* Not app.kubernetes.io/name: KubeRay sets that on its pods, and selects the head by it. */}}
{{- define "omni.labels" -}}
app.kubernetes.io/part-of: ray-omni
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "omni.ingressLabels" -}}
{{ include "omni.labels" . }}
ray-omni/ingress: "true"
{{- end }}

{{- define "omni.confinement" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "omni.storeBytes" -}}
{{ mulf .objectStoreGi 1073741824 | int64 | quote }}
{{- end }}

{{/* The spec of the head's pod or a worker's. Takes `root`, `group` and `isHead`. */}}
{{- define "omni.pod" -}}
{{- $values := .root.Values }}
{{- $group := .group }}
{{- $drain := dig "drain_timeout_s" 60 ($values.args.flow | default dict) | float64 | ceil }}
{{- $selector := deepCopy $group.nodeSelector }}
{{- $tolerations := $group.tolerations }}
{{- if $group.gpus }}
  {{- with $group.gpuType }}{{ $_ := set $selector $values.gpuTypeLabel . }}{{ end }}
  {{- $tolerations = append $tolerations (dict "key" $values.gpuResource "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
securityContext: {{ toJson $values.podSecurityContext }}
nodeSelector: {{ toJson $selector }}
tolerations: {{ toJson $tolerations }}
affinity: {{ toJson $group.affinity }}
imagePullSecrets: {{ toJson $values.image.pullSecrets }}
terminationGracePeriodSeconds: {{ add $drain 45 }}
{{- if not .isHead }}
automountServiceAccountToken: false
{{- with $values.serviceAccountName }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- end }}
containers:
  - name: ray
    image: "{{ $values.image.repository }}:{{ $values.image.tag | default .root.Chart.AppVersion }}"
    imagePullPolicy: {{ $values.image.pullPolicy }}
    securityContext: {{- include "omni.confinement" . | nindent 6 }}
    resources:
      # No CPU limit: a throttled stage is a gap in the sound.
      requests: {cpu: {{ quote $group.cpus }}, memory: {{ $group.memory }}}
      limits:
        memory: {{ $group.memory }}
        {{- with $group.gpus }}
        {{ $values.gpuResource }}: {{ . }}
        {{- end }}
    ports:
      # On an ingress pod this is the replica's own server. Elsewhere it is Serve's proxy, which KubeRay asks.
      - {name: serve, containerPort: {{ ternary 8001 8000 (eq (toString $group.hasIngress) "true") }}}
      - {name: metrics, containerPort: 8080}
      {{- if .isHead }}
      - {name: gcs-server, containerPort: 6379}
      - {name: dashboard, containerPort: 8265}
      {{- end }}
    env:
      - {name: HF_HOME, value: /models}
      - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ add $drain 35 | quote }}}
      # Hides a shared pod's GPU from a stage that has `gpus: 0`.
      - {name: RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO, value: "1"}
      # At Ray's 15, its own agents would come before the stage.
      - {name: RAY_worker_niceness, value: "0"}
      # By default, three failed starts end a deployment that has not yet run, whatever their cause.
      - {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: "1000000"}
      # Without it, Serve's proxy answers 500 to a request id that is not UTF-8.
      - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: ray_omni.proxy.middleware}
      {{- if $values.podMonitor.enabled }}
      # Otherwise Prometheus would need Ray's token, which also runs code.
      - {name: RAY_AUTH_SKIP_METRICS, value: "1"}
      {{- end }}
      {{- if $values.secrets.hubToken.name }}
      - {name: HF_TOKEN, valueFrom: {secretKeyRef: {{ toJson $values.secrets.hubToken }}}}
      {{- end }}
      {{- if and $values.secrets.apiKey.name $group.hasIngress }}
      - {name: RAY_OMNI_API_KEY, valueFrom: {secretKeyRef: {{ toJson $values.secrets.apiKey }}}}
      {{- end }}
      {{- if and $values.secrets.thinkerKey.name $group.hasIngress }}
      - {name: RAY_OMNI_THINKER_API_KEY, valueFrom: {secretKeyRef: {{ toJson $values.secrets.thinkerKey }}}}
      {{- end }}
      {{- range $values.env }}
      - {{ toJson . }}
      {{- end }}
    # These ask Ray, not the model, so a load may take any time. /health would take text down with the talker.
    startupProbe:
      {{- if $group.hasIngress }}
      # But it must pass once, or in an upgrade the Service would send clients to a cluster that is still loading.
      httpGet: {path: /health, port: 8001}
      failureThreshold: 1000000
      {{- else }}
      httpGet: {path: /api/healthz, port: 52365}
      failureThreshold: 120
      {{- end }}
      timeoutSeconds: 10
      periodSeconds: 5
    livenessProbe:
      httpGet: {path: /api/healthz, port: 52365}
      timeoutSeconds: 10
      periodSeconds: 15
      failureThreshold: 20
    readinessProbe:
      {{- if .isHead }}
      httpGet: {path: /api/healthz, port: 52365}
      {{- else if $group.hasIngress }}
      httpGet: {path: /-/healthz, port: 8001}
      {{- else }}
      httpGet: {path: /-/healthz, port: 8000}
      {{- end }}
      timeoutSeconds: 5
      periodSeconds: 5
      failureThreshold: 2
    volumeMounts:
      - {name: shared-memory, mountPath: /dev/shm}
      - {name: models, mountPath: /models}
volumes:
  # The object store, and a GiB for what vLLM and NCCL keep there.
  - name: shared-memory
    emptyDir: {medium: Memory, sizeLimit: {{ addf $group.objectStoreGi 1 }}Gi}
  - name: models
    {{- if or $values.modelCache.claimName $values.modelCache.storageClass }}
    persistentVolumeClaim: {claimName: {{ $values.modelCache.claimName | default (print .root.Release.Name "-models") | quote }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
{{- end }}

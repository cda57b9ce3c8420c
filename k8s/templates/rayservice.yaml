{{- $plan := include "omni.plan" . | fromYaml }}
{{- $upgrade := .Values.upgrade }}
{{- $incremental := eq $upgrade.strategy "NewClusterWithIncrementalUpgrade" }}
{{- if not (regexMatch "^[a-z][-a-z0-9]{0,46}$" .Release.Name) }}
  {{- fail "KubeRay needs a release name of at most 47 letters, digits and hyphens that starts with a letter" }}
{{- end }}
{{- $exposed := or .Values.ingress.enabled (ne .Values.service.type "ClusterIP") $incremental }}
{{- if and $exposed (not .Values.secrets.apiKey.name) (not .Values.allowAnonymous) }}
  {{- fail "secrets.apiKey.name: set it, or allowAnonymous, to expose the service outside the cluster" }}
{{- end -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "omni.labels" . | nindent 4 }}
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    logging_config: {enable_access_log: false}
    applications:
      - name: omni
        import_path: ray_omni.app:build
        args: {{- toYaml $plan.args | nindent 10 }}
  excludeHeadPodFromServeSvc: true
  serveService:
    metadata:
      name: {{ .Release.Name }}-all-pods # KubeRay needs it, and clients use the one in service.yaml.
    spec:
      type: ClusterIP
      ports: [{name: serve, port: 8000}]
  rayClusterDeletionDelaySeconds: {{ int $upgrade.oldClusterSeconds }}
  upgradeStrategy:
    type: {{ $upgrade.strategy }}
    {{- if $incremental }}
    {{- $_ := required "upgrade.incremental.gatewayClassName is required" $upgrade.incremental.gatewayClassName }}
    clusterUpgradeOptions: {{ toJson $upgrade.incremental }}
    {{- end }}
  rayClusterConfig:
    rayVersion: {{ quote .Values.image.rayVersion }}
    authOptions:
      mode: token
      {{- with .Values.secrets.rayToken.name }}
      secretName: {{ quote . }}
      {{- end }}
    {{- with .Values.faultTolerance }}
    gcsFaultToleranceOptions: {{ toJson . }}
    {{- end }}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: {{ int .Values.idleTimeoutSeconds }}
      securityContext: {{- include "omni.confinement" . | nindent 8 }}
    headGroupSpec:
      resources: {CPU: "0"}
      rayStartParams:
        object-store-memory: {{ include "omni.storeBytes" .Values.head }}
      template:
        metadata:
          labels:
            {{- include "omni.labels" . | nindent 12 }}
            ray-omni/group: head
          {{- if ne $upgrade.strategy "None" }}
          annotations:
            # Makes new ranges an upgrade too, and args that could restart every stage. A stage's own apply in place.
            checksum/plan: {{ toJson (list $plan.groups (omit $plan.args "stages")) | sha256sum | quote }}
          {{- end }}
        spec: {{- include "omni.pod" (dict "root" . "group" .Values.head "isHead" true) | nindent 10 }}
    workerGroupSpecs:
      {{- range $name, $group := $plan.groups }}
      - groupName: {{ replace "_" "-" $name }}
        replicas: {{ $group.pods.min }}
        minReplicas: {{ $group.pods.min }}
        maxReplicas: {{ $group.pods.max }}
        resources: {{ toJson $group.offers }}
        rayStartParams:
          object-store-memory: {{ include "omni.storeBytes" $group }}
        template:
          metadata:
            labels:
              {{- include (ternary "omni.ingressLabels" "omni.labels" $group.hasIngress) $ | nindent 14 }}
              ray-omni/group: {{ $name }}
          spec: {{- include "omni.pod" (dict "root" $ "group" $group "isHead" false) | nindent 12 }}
      {{- end }}

{{- if .Values.disruptionBudgets.enabled }}
{{- $plan := include "omni.plan" . | fromYaml }}
{{- range $name, $group := merge (dict "head" (dict "pods" (dict "min" 1))) $plan.groups }}
{{- /* A count, since a share or maxUnavailable needs an owner with a scale, which a RayCluster is not. */}}
{{- $kept := sub $group.pods.min 1 }}
{{- if $.Values.disruptionBudgets.protectLastPod }}{{ $kept = max $kept 1 }}{{ end }}
{{- if $kept }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ replace "_" "-" $name }}
  labels: {{- include "omni.labels" $ | nindent 4 }}
spec:
  minAvailable: {{ $kept }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "omni.labels" $ | nindent 6 }}
      ray-omni/group: {{ $name }}
{{- end }}
{{- end }}
{{- end }}

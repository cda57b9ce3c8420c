{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ merge (include "omni.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "omni.labels" . | nindent 6 }}
  podMetricsEndpoints: [{port: metrics, interval: {{ .Values.podMonitor.interval }}}]
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge (include "omni.labels" . | fromYaml) .Values.dashboard.labels | toJson }}
data:
  ray-omni.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "omni.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "omni.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq .Values.upgrade.strategy "NewClusterWithIncrementalUpgrade" }}
    # KubeRay's gateway sends clients to every pod.
    - ports: [{port: 8000}]
    {{- end }}
    - from:
        - podSelector:
            matchLabels: {{- include "omni.labels" . | nindent 14 }}
    - ports: [{port: 8265}, {port: 8000}]
      from:
        - namespaceSelector: {}
          podSelector: {matchLabels: {{ toJson .Values.networkPolicy.operatorLabels }}}
    {{- if .Values.podMonitor.enabled }}
    - ports: [{port: 8080}]
      from: [{namespaceSelector: {}}]
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-api
  labels: {{- include "omni.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "omni.ingressLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: serve}]
    {{- if dig "webrtc" "" .Values.args }}
    # Each WebRTC call takes a UDP port from the system's ephemeral range.
    - ports: [{protocol: UDP, port: 32768, endPort: 60999}]
    {{- end }}
{{- end }}

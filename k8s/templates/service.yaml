# KubeRay's own Service selects every pod, and a stream that entered through a stage's pod would die with that pod.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-serve-svc
  labels: {{- include "omni.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "omni.ingressLabels" . | nindent 4 }}
  ports: [{name: serve, port: 8000, targetPort: serve}]

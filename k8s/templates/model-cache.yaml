{{- if and .Values.modelCache.storageClass (not .Values.modelCache.claimName) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-models
  labels: {{- include "omni.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: {{ quote .Values.modelCache.storageClass }}
  resources: {requests: {storage: {{ .Values.modelCache.size }}}}
{{- end }}

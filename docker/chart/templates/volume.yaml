{{- if not .Values.volume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "fedgant.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .Values.volume.accessMode }}]
  {{- if kindIs "string" .Values.volume.storageClass }}
  storageClassName: {{ toJson .Values.volume.storageClass }}
  {{- end }}
  resources:
    requests: { storage: {{ .Values.volume.size }} }
{{- end }}

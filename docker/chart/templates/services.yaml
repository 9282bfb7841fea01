{{- if eq .Values.role "coordinator" }}
{{- $service := .Values.coordinator.service }}
{{- $metrics := .Values.coordinator.metrics }}
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "fedgant.labels" . | nindent 4 }}
  annotations: {{ $service.annotations | default dict | toJson }}
spec:
  type: {{ $service.type }}
  selector: {{- include "fedgant.selector" . | nindent 4 }}
  {{- with $service.loadBalancerSourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  ports:
    - name: tls
      port: {{ $service.port }}
      targetPort: tls
      {{- with $service.nodePort }}
      nodePort: {{ . }}
      {{- end }}
{{- if $metrics.enabled }}
---
# A Service of its own, so that publishing the coordinator does not publish its metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "fedgant.labels" . | nindent 4 }}
spec:
  selector: {{- include "fedgant.selector" . | nindent 4 }}
  ports:
    - { name: metrics, port: 9464, targetPort: 9464 }
{{- end }}
{{- if $metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- merge (include "fedgant.labels" . | fromYaml) ($metrics.serviceMonitorLabels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "fedgant.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
{{- end }}
{{- end }}

{{- define "fedgant.folder" }}/volume/{{ .Values.coordinator.run }}{{ end }}

{{- define "fedgant.serving" -}}
ports:
  - { name: tls, containerPort: 50051 }
  {{- if .Values.coordinator.metrics.enabled }}
  - { name: metrics, containerPort: 9464 }
  {{- end }}
{{- /* Kubernetes's own gRPC probe has no TLS. */}}
{{- $check := list "python" "/src/docker/healthcheck.py" (include "fedgant.folder" .) | toJson }}
startupProbe:
  exec: { command: {{ $check }} }
  timeoutSeconds: 20
  periodSeconds: 5
  failureThreshold: {{ mul .Values.coordinator.startupMinutes 12 }}
livenessProbe:
  exec: { command: {{ $check }} }
  timeoutSeconds: 20
  periodSeconds: 60
  failureThreshold: 10
{{- /* No other pod could take its calls, so a busy coordinator stays in the Service. */}}
readinessProbe:
  tcpSocket: { port: tls }
  timeoutSeconds: 20
  periodSeconds: 30
{{- end }}

{{- if and (eq .Values.role "coordinator") (not .Values.paused) }}
{{- $coordinator := .Values.coordinator }}
{{- $command := list "fedgant" "serve" "/etc/fedgant/config.yaml" (print "--out=" (include "fedgant.folder" .)) "--listen=0.0.0.0:50051" "--keep-serving" }}
{{- $files := list (dict "configMap" (dict "name" .Release.Name)) }}
{{- if $coordinator.metrics.enabled }}
  {{- $command = append $command "--metrics=0.0.0.0:9464" }}
{{- end }}
{{- with $coordinator.tlsSecret }}
  {{- $command = concat $command (list "--tls-cert=/etc/fedgant/tls.crt" "--tls-key=/etc/fedgant/tls.key") }}
  {{- $files = append $files (dict "secret" (dict "name" .)) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "fedgant.labels" . | nindent 4 }}
data: {{ dict "config.yaml" $coordinator.config | toJson }}
---
{{- /*
With --keep-serving, a run that is done or has failed is not started over and over, and its pod is
there for the operator's commands.
*/}}
{{- $pod := dict "root" . "command" $command "files" $files "container" (include "fedgant.serving" .) }}
{{- $_ := set $pod "annotations" (dict "checksum/config" (toString $coordinator.config | sha256sum)) }}
{{ include "fedgant.statefulSet" $pod }}
{{- end }}

{{- if and (eq .Values.role "client") (not .Values.paused) }}
{{- $client := .Values.client }}
{{- /* An upgrade starts the new pod as it stops the old one, so the new one waits for this lock. */}}
{{- $command := list "flock" "--no-fork" (printf "/volume/.%s.lock" .Release.Name) }}
{{- $command = concat $command (list "fedgant" "join" "/etc/fedgant/client.invite" "--states=/volume") }}
{{- range $key, $value := omit $client "inviteSecret" "retries" "peers" }}
  {{- if kindIs "bool" $value }}
    {{- if $value }}{{ $command = append $command (print "--" (kebabcase $key)) }}{{ end }}
  {{- else if not (has $value (list nil "")) }}
    {{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
    {{- $command = append $command (print "--" (kebabcase $key) "=" $text) }}
  {{- end }}
{{- end }}
{{- $items := list (dict "key" "invite" "path" "client.invite") }}
{{- $files := list (dict "secret" (dict "name" $client.inviteSecret "items" $items)) }}
{{- $annotations := dict }}
{{- with $client.peers }}
  {{- $command = append $command "--peers=/etc/fedgant/peers" }}
  {{- $files = append $files (dict "configMap" (dict "name" $.Release.Name)) }}
  {{- $annotations = dict "checksum/peers" (sha256sum .) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name | quote }}
  labels: {{- include "fedgant.labels" $ | nindent 4 }}
data: {{ dict "peers" . | toJson }}
---
{{- end }}
{{- $pod := include "fedgant.pod" (dict "root" . "restartPolicy" "Never" "command" $command "files" $files "annotations" $annotations) }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so other values make another one.
  name: {{ .Release.Name }}-{{ print $pod $client.retries | sha256sum | trunc 6 }}
  labels: {{- include "fedgant.labels" . | nindent 4 }}
spec:
  backoffLimit: {{ int64 $client.retries }}
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      # The input is wrong, and would be again.
      - action: FailJob
        onExitCodes: { operator: In, values: [2] }
  template: {{- $pod | nindent 4 }}
{{- end }}

{{- if .Values.paused }}
{{ include "fedgant.statefulSet" (dict "root" . "command" (list "sleep" "infinity") "files" list) }}
{{- end }}

{{- /* What values.schema.json could not refuse in plain words. */}}
{{- $coordinator := .Values.coordinator }}
{{- $client := .Values.client }}
{{- if not .Values.role }}
  {{- fail "Say what to install: --set role=coordinator, or --set role=client" }}
{{- else if not .Values.image }}
  {{- fail "Build the image from docker/Dockerfile, push it, and name it: --set image=REGISTRY/NAME:TAG" }}
{{- else if not (regexMatch "^[a-z][a-z0-9-]{0,49}$" .Release.Name) }}
  {{- fail "Name the release with up to 50 small letters, digits and dashes, starting with a letter" }}
{{- else if eq .Values.role "coordinator" }}
  {{- if not (or $coordinator.config .Values.paused) }}
    {{- fail "A coordinator needs its config: --set-file coordinator.config=FILE" }}
  {{- else if and $coordinator.config (not (contains ":" $coordinator.config)) }}
    {{- fail "coordinator.config is the config's text, and not its path. Give it with --set-file" }}
  {{- else if and $coordinator.metrics.serviceMonitor (not $coordinator.metrics.enabled) }}
    {{- fail "A ServiceMonitor needs metrics: --set coordinator.metrics.enabled=true" }}
  {{- else if and $coordinator.service.nodePort (eq $coordinator.service.type "ClusterIP") }}
    {{- fail "A node port needs --set coordinator.service.type=NodePort" }}
  {{- end }}
{{- else if not (or $client.inviteSecret .Values.paused) }}
  {{- fail "A client needs its invite. Run `kubectl create secret generic NAME --from-file=invite=FILE`, and add --set client.inviteSecret=NAME" }}
{{- else if and (or $client.data $client.dataRoot) (not .Values.dataClaim) }}
  {{- fail "Name the PersistentVolumeClaim that holds the data: --set dataClaim=NAME" }}
{{- else if and .Values.dataClaim (not (or $client.data $client.dataRoot)) }}
  {{- fail "Say where in dataClaim the images are: --set client.data=PATH, which is . for its top folder" }}
{{- end }}

{{- define "fedgant.selector" -}}
app.kubernetes.io/name: fedgant
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "fedgant.labels" -}}
{{ include "fedgant.selector" . }}
app.kubernetes.io/component: {{ .Values.role }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A command's words. Kubernetes would replace $(NAME) by a variable, such as the proxy's URL. */}}
{{- define "fedgant.words" -}}
{{- $words := list }}
{{- range . }}{{ $words = append $words (replace "$" "$$" .) }}{{ end }}
{{- toYaml $words }}
{{- end }}

{{/*
The pod of either role. It takes the chart's `root`, the `command`, the sources of the `files` in
/etc/fedgant, and optionally a `restartPolicy`, more of the `container` and further `annotations`.
*/}}
{{- define "fedgant.pod" -}}
{{- $values := .root.Values }}
{{- $command := concat .command ($values.extraArgs | default list) }}
{{- $resources := deepCopy ($values.resources | default dict) }}
{{- if $values.paused }}
  {{- $command = .command }}
  {{- $resources = dict "requests" (dict "cpu" "100m" "memory" "512Mi") }}
{{- else if $values.gpu }}
  {{- $command = append $command "--device=cuda" }}
  {{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" 1)) }}
{{- end -}}
metadata:
  labels: {{- merge (include "fedgant.labels" .root | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 4 }}
  annotations: {{- merge (.annotations | default dict) ($values.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  restartPolicy: {{ .restartPolicy | default "Always" }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  # As a container's first process, `sleep` ignores SIGTERM.
  terminationGracePeriodSeconds: {{ if $values.paused }}1{{ else }}30{{ end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: {{ int64 $values.user }}
    runAsGroup: {{ int64 $values.group }}
    supplementalGroups: {{ $values.supplementalGroups | default list | toJson }}
    fsGroup: {{ int64 $values.group }}
    # Otherwise each new pod would open the private files to the group.
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  {{- with $values.imagePullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
  {{- with get $values $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ $values.role }}
      image: {{ toJson $values.image }}
      imagePullPolicy: {{ $values.imagePullPolicy }}
      command: {{- include "fedgant.words" $command | nindent 8 }}
      workingDir: {{ if $values.dataClaim }}/data{{ else }}/tmp{{ end }}
      env:
        - { name: HOME, value: /tmp }
        - { name: MPLCONFIGDIR, value: /tmp/matplotlib }
        - { name: XDG_CACHE_HOME, value: /volume/.cache }
        - { name: XDG_STATE_HOME, value: /volume/.state }
        {{- with $values.proxySecret }}
        - name: https_proxy
          valueFrom:
            secretKeyRef: { name: {{ toJson . }}, key: url }
        {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      securityContext:
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - { name: volume, mountPath: /volume }
        - { name: tmp, mountPath: /tmp }
        - { name: files, mountPath: /etc/fedgant, readOnly: true }
        {{- if $values.dataClaim }}
        - { name: data, mountPath: /data, readOnly: true }
        {{- end }}
      {{- with .container }}
      {{- . | nindent 6 }}
      {{- end }}
  volumes:
    - name: volume
      persistentVolumeClaim:
        claimName: {{ $values.volume.existingClaim | default .root.Release.Name | toJson }}
    - name: tmp
      emptyDir: {}
    - name: files
      projected:
        # 0440. The files belong to root, and the pod reads them as their group.
        defaultMode: 288
        sources: {{- toYaml .files | nindent 10 }}
    {{- with $values.dataClaim }}
    - name: data
      # Without readOnly here too, Kubernetes would give every image to fsGroup.
      persistentVolumeClaim: { claimName: {{ toJson . }}, readOnly: true }
    {{- end }}
{{- end }}

{{/* Unlike a Deployment, it starts a new pod only once the old one has ended. */}}
{{- define "fedgant.statefulSet" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .root.Release.Name | quote }}
  labels: {{- include "fedgant.labels" .root | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .root.Release.Name | quote }}
  # Otherwise an upgrade would never replace a pod that cannot start, as with a wrong config.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "fedgant.selector" .root | nindent 6 }}
  template: {{- include "fedgant.pod" . | nindent 4 }}
{{- end }}

{{/* No version is among them, so that a new chart alone restarts nothing. */}}
{{- define "sidegate.labels" -}}
app.kubernetes.io/name: sidegate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

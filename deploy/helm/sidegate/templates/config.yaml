{{- $config := required "give the config with --set-file config=sidegate.toml" .Values.config }}
{{- if and (gt (int .Values.replicas) 1) (not (regexMatch `(?m)^\s*(\[\s*redis\s*\]|redis\s*[.=])` $config)) }}
{{- fail "more than one replica needs [redis] in the config; without it, each would be active with bans of its own" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sidegate.labels" . | nindent 4 }}
data:
  sidegate.toml: {{ toJson $config }}

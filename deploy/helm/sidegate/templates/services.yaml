# For sidecars and operators. It may lead to a standby, which passes the call on.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sidegate.labels" . | nindent 4 }}
spec:
  selector: {{- include "sidegate.labels" . | nindent 4 }}
  ports:
    - { name: https, port: 7600, targetPort: api }
---
# Gives each pod the name at which standbys reach it. A pod can be active before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-pods
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sidegate.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "sidegate.labels" . | nindent 4 }}
  ports:
    - { name: https, port: 7600, targetPort: api }

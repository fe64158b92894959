{{- $url := printf "https://$(POD_NAME).%s-pods.%s.svc:7600" .Release.Name .Release.Namespace }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "sidegate.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ .Release.Name }}-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "sidegate.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sidegate.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "sidegate.labels" . | nindent 20 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: control
          image: {{ required "give the image that you built with --set image=NAME:TAG" .Values.image | quote }}
          args:
            - control
            - --config=/etc/sidegate/config/sidegate.toml
            - --listen={{ .Values.listenAddress }}:7600
            - --ops-listen={{ .Values.listenAddress }}:7601
            - --advertise={{ $url }}
            - --tls-cert=/etc/sidegate/tls/tls.crt
            - --tls-key=/etc/sidegate/tls/tls.key
            {{- if .Values.tls.mutual }}
            - --tls-client-ca=/etc/sidegate/tls/ca.crt
            {{- end }}
            - --proxy-token-file=/etc/sidegate/secrets/proxy-token
          # These also serve `kubectl exec POD -- sidegate ...`.
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - { name: SIDEGATE_CONTROL, value: {{ quote $url }} }
            - { name: SIDEGATE_CONTROL_CA, value: /etc/sidegate/tls/ca.crt }
            - { name: SIDEGATE_CONTROL_CERT, value: /etc/sidegate/tls/tls.crt }
            - { name: SIDEGATE_CONTROL_KEY, value: /etc/sidegate/tls/tls.key }
            - { name: SIDEGATE_ADMIN_TOKEN_FILE, value: /etc/sidegate/secrets/admin-token }
          ports:
            - { name: api, containerPort: 7600 }
            - { name: ops, containerPort: 7601 }
          # It answers only once it has read its store.
          startupProbe:
            httpGet: { path: /healthz, port: ops }
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz, which passes only on the active one. A standby would stall updates and evictions,
          # and with Redis down, new sidecars would find no control plane to give them the last state.
          readinessProbe:
            httpGet: { path: /healthz, port: ops }
            # Before an update stops the next pod, this one copies the journal, and DNS caches drop its old address.
            # With parallel pods, some versions of Kubernetes ignore minReadySeconds.
            initialDelaySeconds: {{ if gt (int .Values.replicas) 1 }}30{{ else }}0{{ end }}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: ops }
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # Whole folders, since a file that is mounted by subPath is never updated.
          volumeMounts:
            - { name: config, mountPath: /etc/sidegate/config, readOnly: true }
            - { name: secrets, mountPath: /etc/sidegate/secrets, readOnly: true }
            - { name: tls, mountPath: /etc/sidegate/tls, readOnly: true }
            - { name: state, mountPath: /var/lib/sidegate }
      volumes:
        - name: config
          configMap: { name: {{ .Release.Name }} }
        - name: secrets
          secret: { secretName: {{ quote .Values.tokensSecret }}, defaultMode: 288 } # 0440
        - name: tls
          secret: { secretName: {{ quote .Values.tls.secret }}, defaultMode: 288 }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.storage.size }}

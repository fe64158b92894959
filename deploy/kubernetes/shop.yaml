# An app with Sidegate as a native sidecar. A stock nginx stands for the app. See docs/deploy-kubernetes.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7601"
    spec:
      automountServiceAccountToken: false
      # The app's pause below, and then its own stop.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      initContainers:
        - name: sidegate
          image: registry.example/sidegate:0.2.0 # Put your own here.
          restartPolicy: Always
          # With no --name, it is named after its pod.
          args:
            - proxy
            - --service=shop
            - --listen=0.0.0.0:8090
            - --ops-listen=0.0.0.0:7601
            - --control=https://sidegate.sidegate.svc:7600
            - --control-ca=/etc/sidegate/ca.crt
            - --proxy-token-file=/etc/sidegate/proxy-token
            # With no CPU limit, the default would be one for each core of the node.
            - --workers=2
            - --drain-delay=5s
            - --drain-timeout=10s
          ports:
            - { name: http, containerPort: 8090 }
            - { name: ops, containerPort: 7601 }
          # The app starts once this passes, so it cannot be /readyz, which waits for the app.
          startupProbe:
            httpGet: { path: /healthz, port: ops }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: ops }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: ops }
            timeoutSeconds: 5
            failureThreshold: 6
          # A native sidecar gets SIGTERM only once the app has gone, which is too late to drain.
          lifecycle:
            preStop:
              exec: { command: [sidegate, stop, "1"] }
          resources:
            requests: { cpu: 100m, memory: 64Mi }
          securityContext:
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: sidegate-secrets, mountPath: /etc/sidegate, readOnly: true }
            - { name: sidegate-state, mountPath: /var/lib/sidegate }
      containers:
        - name: app
          image: nginx:1.28
          command: [nginx, -e, stderr, -c, /etc/app/nginx.conf]
          # Longer than the sidecar's drain delay plus its drain timeout.
          lifecycle:
            preStop:
              sleep: { seconds: 17 }
          securityContext:
            runAsUser: 101
            runAsGroup: 101
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: app-config, mountPath: /etc/app, readOnly: true }
            - { name: app-tmp, mountPath: /tmp }
      volumes:
        - name: sidegate-secrets
          secret: { secretName: sidegate-sidecar, defaultMode: 288 } # 0440
        # The snapshot outlives a restart of the container.
        - { name: sidegate-state, emptyDir: {} }
        - { name: app-config, configMap: { name: shop } }
        - { name: app-tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector: { app: shop }
  ports:
    # By number, since not every controller finds the name of an init container's port.
    - { name: http, port: 80, targetPort: 8090 }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: shop
data:
  nginx.conf: |
    daemon off;
    pid /tmp/nginx.pid;
    events {}
    http {
      access_log off;
      client_body_temp_path /tmp/body;
      proxy_temp_path /tmp/proxy;
      fastcgi_temp_path /tmp/fastcgi;
      uwsgi_temp_path /tmp/uwsgi;
      scgi_temp_path /tmp/scgi;
      server {
        # Only the sidecar can reach this.
        listen 127.0.0.1:8080;
        return 200 "Hello, $http_x_real_ip\n";
      }
    }

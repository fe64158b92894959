# A control plane, its Redis, and a sidecar in front of a stock nginx that stands for your app.
# docs/deploy-vms.md has the commands.
name: sidegate

x-sidegate: &sidegate
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 262144
  # More than a sidecar's 5 s of drain delay and 20 s of drain timeout.
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, sidegate, probe]
    interval: 5s
    timeout: 5s
    start_period: 30s

services:
  control:
    <<: *sidegate
    hostname: control
    command: [control, --config, /etc/sidegate/sidegate.toml, --listen, "0.0.0.0:7600"]
    environment:
      SIDEGATE_OPS_LISTEN: 0.0.0.0:7601
      SIDEGATE_TLS_CERT: /run/secrets/control.crt
      SIDEGATE_TLS_KEY: /run/secrets/control.key
      SIDEGATE_ADMIN_TOKEN_FILE: /run/secrets/admin-token
      SIDEGATE_PROXY_TOKEN_FILE: /run/secrets/proxy-token
      # For `docker compose exec control sidegate ...`.
      SIDEGATE_CONTROL: https://localhost:7600
      SIDEGATE_CONTROL_CA: /run/secrets/ca.crt
    secrets: [admin-token, proxy-token, ca.crt, control.crt, control.key]
    volumes:
      # The folder, since a mounted file would stay the old one when an editor replaces it.
      - ./config:/etc/sidegate:ro
      - control:/var/lib/sidegate
    networks: [control, store]
    ports: ["127.0.0.1:7600:7600"]
    depends_on: [redis]

  proxy:
    <<: *sidegate
    # It names the sidecar, so a new container takes the place of a killed one on the roster.
    hostname: proxy
    command: [proxy, --service, shop, --listen, "0.0.0.0:8090"]
    environment:
      SIDEGATE_OPS_LISTEN: 0.0.0.0:7601
      SIDEGATE_CONTROL: https://control:7600
      SIDEGATE_CONTROL_CA: /run/secrets/ca.crt
      SIDEGATE_PROXY_TOKEN_FILE: /run/secrets/proxy-token
    secrets: [proxy-token, ca.crt]
    volumes: ["proxy:/var/lib/sidegate"]
    networks: [control, app]
    ports: ["${PUBLISH:-127.0.0.1:8090}:8090"]
    # So it also stops first, while it can finish its requests and say goodbye.
    depends_on: [control, app]

  # It publishes no port, so clients can reach it only through the sidecar.
  app:
    image: nginx:1.28
    restart: unless-stopped
    networks: [app]

  # It has no password, so only the control plane shares its network.
  redis:
    image: redis:7
    command: [redis-server, --appendonly, "yes"]
    restart: unless-stopped
    volumes: ["redis:/data"]
    networks: [store]

networks:
  app:
  control:
  store:
    internal: true

volumes:
  control:
  proxy:
  redis:

secrets:
  admin-token: { file: secrets/admin-token }
  proxy-token: { file: secrets/proxy-token }
  ca.crt: { file: secrets/ca.crt }
  control.crt: { file: secrets/control.crt }
  control.key: { file: secrets/control.key }

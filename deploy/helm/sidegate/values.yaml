# Required: the image that you built from deploy/Dockerfile, with its tag.
image: ""
imagePullSecrets: []

# Required: the text of sidegate.toml, best given with --set-file. A change restarts nothing.
config: ""

# More than one needs [redis] in the config.
replicas: 1

# A Secret with the keys admin-token and proxy-token. All its keys are files in /etc/sidegate/secrets,
# so it can also hold a Redis password and more tokens.
tokensSecret: sidegate-tokens

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for RELEASE.NAMESPACE.svc and *.RELEASE-pods.NAMESPACE.svc.
  secret: sidegate-tls
  # Require a client certificate from the same authority. tls.crt must then be valid for clients too.
  mutual: false

# "[::]" in a cluster with IPv6.
listenAddress: 0.0.0.0

storage:
  size: 2Gi
  # Empty for the cluster's default.
  className: ""

# There is no limit on memory, since that grows with your lists and sessions.
resources:
  requests:
    cpu: 100m
    memory: 256Mi

podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "7601"
nodeSelector: {}
tolerations: []
priorityClassName: ""

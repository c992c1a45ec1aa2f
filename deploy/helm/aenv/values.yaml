image:
  # Required: where you have pushed the release's image.
  repository: ""
  # The default is the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Either `existing` names a Secret, or the chart makes one of the other values.
secret:
  # Its keys: database-url, admin-key, and if needed aws-access-key-id and aws-secret-access-key.
  existing: ""
  databaseUrl: ""
  adminKey: ""
  awsAccessKeyId: ""
  awsSecretAccessKey: ""

store:
  # Required: s3://BUCKET/PREFIX, or a directory that node.volumes mounts on every node.
  url: ""
  region: ""
  # For an S3 other than AWS's.
  endpoint: ""

ingress:
  # With one, the API is https://api.DOMAIN and a guest's port https://PORT-ID.DOMAIN.
  domain: ""
  className: ""
  # The Secret with the certificate for *.DOMAIN. The default is the controller's own.
  tlsSecret: ""
  annotations: {}

# Templates to make, unless they exist: a name and an image. `base: null` leaves that one out.
templates:
  base: oci:/usr/lib/aenv/images/base

# A cache of packages, at which every build and sandbox is pointed.
cache:
  enabled: false
  image: nginx:1.28
  size: 50g
  # Required: the hosts in your images' apt sources, and where the rest comes from.
  aptHosts: []
  pythonUpstream: ""
  pythonFilesUpstream: ""
  npmUpstream: ""
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

metrics:
  # For the Prometheus Operator. Nodes have the prometheus.io annotations in any case.
  podMonitor: false
  podMonitorLabels: {}
  # A Secret whose `key` may read /metrics. Without it, only nodes are scraped.
  gatewayKeySecret: ""

gateway:
  replicas: 2
  # Flags of `aenv serve`, by their long names.
  settings:
    log-format: json
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

node:
  settings:
    log-format: json
  env: []
  volumes: []
  volumeMounts: []
  # With a limit on memory, sandboxes get nine tenths of it.
  resources:
    requests: { cpu: "1", memory: 2Gi }
  nodeSelector:
    aenv/node: "true"
  tolerations: []
  # The kubelet evicts any less critical pod when the disk is nine tenths full, and that ends its sandboxes.
  priorityClassName: system-node-critical
  # A Secret of the type kubernetes.io/dockerconfigjson, with which every team's images are pulled.
  registryLogins: ""
  # On the host: the node's identity, cache and captures. The default is /var/lib/aenv-NAMESPACE-NAME.
  dataDir: ""
  # How long a node has to move its sandboxes away.
  drainSeconds: 300
  # Such as a cloud's role for the store.
  serviceAccountAnnotations: {}

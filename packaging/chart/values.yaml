# docs/guides/kubernetes.md explains these.

image:
  # Required: an image built from packaging/Containerfile.
  repository: ""
  # Required, unless there is a digest.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

secret:
  # Required: an existing Secret. Each of its keys is a file in /run/secrets/stockade.
  name: ""
  # The key that holds STOCKADE_API_KEY, for a config with no tenants.
  apiKey: ""

# The service's config, with the keys of its TOML file.
config:
  cluster:
    # Required.
    database: ""
    secret_file: /run/secrets/stockade/cluster-secret
  storage:
    # Required.
    url: ""
  host:
    drain_timeout: 30s
    save_timeout: 120s
  tenants: {}

# The text of policy files, by the names that tenants list, such as judge.toml.
policies: {}
# More arguments of `stockade serve`, and more of the container's variables.
extraArgs: []
env: []

replicas: 2
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The average of stockade_utilization to aim for.
  targetPercent: 70

# Replica N gets the `perReplica` host uids that start at first + N * perReplica. These have room for 16 replicas.
uids:
  first: 1879113728
  count: 65536
  perReplica: 4096
imageUids:
  first: 1879179264
  count: 268173312
  perReplica: 16711680

# Sandboxes count against these. They can reserve 3/4 of the memory limit.
resources:
  requests:
    cpu: 1
    memory: 8Gi
  limits:
    memory: 8Gi
# The emptyDir for caches and temporary files, such as {sizeLimit: 100Gi}.
scratch: {}

service:
  type: ClusterIP
  port: 7878
  annotations: {}
networkPolicy:
  enabled: true
  # The peers that may reach the API. With none, all may.
  apiFrom: []
maxUnavailable: 1
preStopSeconds: 5

serviceAccountName: ""
podAnnotations: {}
podLabels: {}
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}

# Every option, with text that TOML, YAML, Helm, the kubelet or a shell could take for syntax.
image:
  repository: registry.example.com/stockade
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
  pullPolicy: Always
  pullSecrets: [registry]
secret: {name: stockade}
config:
  cluster:
    database: postgres://stockade@db.example.com:5432/stockade
    password_file: /run/secrets/stockade/database-password
  storage: {url: "s3://bucket/stockade", instance_role: false}
  tls: {certificate: /run/secrets/stockade/tls.crt, key: /run/secrets/stockade/tls.key}
  host: {drain_timeout: 45s, save_timeout: 5m}
  pool: {size: 0}
  tenants:
    acme:
      key_sha256: [0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef]
      policies: [default, judge.toml]
      max_queued_jobs: 10000000
      compile_args: ["\"]\n[tenants.other]\n", "\\ ''' <é😀\x7f> {{ .Release.Name }}"]
      registries:
        registry.example.com: {user: acme, password_file: /run/secrets/stockade/acme-token}
    empty: {}
policies:
  judge.toml: |
    # {{ .Release.Name }}
    [limits]
    memory = "256MiB"
extraArgs: [--languages, "/a b/$(POD_IP) $$ $HOME `id` '\"; *"]
env:
  - {name: AWS_SECRET_ACCESS_KEY, valueFrom: {secretKeyRef: {name: aws, key: secret}}}
autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 32, targetPercent: 65}
uids: {perReplica: 2048}
imageUids: {perReplica: 8323072}
resources: {requests: {memory: 16Gi}, limits: {memory: 16Gi}}
scratch: {sizeLimit: 100Gi}
service: {type: LoadBalancer, port: 443, annotations: {example.com/internal: "true"}}
networkPolicy:
  apiFrom: [{namespaceSelector: {matchLabels: {team: agents}}}]
maxUnavailable: 2
preStopSeconds: 10
serviceAccountName: stockade
podAnnotations: {prometheus.io/scrape: "true"}
podLabels: {team: sandboxes, app.kubernetes.io/name: ignored}
nodeSelector: {pool: sandboxes}
tolerations: [{key: sandboxes, operator: Exists}]
affinity:
  podAntiAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 1
        podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {team: sandboxes}}}

# Only what is required.
image: {repository: registry.example.com/stockade, tag: "1"}
secret: {name: stockade, apiKey: api-key}
config:
  cluster: {database: "postgres://stockade@db.example.com/stockade"}
  storage: {url: "s3://bucket/stockade"}

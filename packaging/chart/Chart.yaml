apiVersion: v2
name: stockade
description: A cluster of Stockade's service, which runs untrusted code
type: application
version: 0.1.0
# For the preStop hook's sleep action.
kubeVersion: ">=1.30.0-0"

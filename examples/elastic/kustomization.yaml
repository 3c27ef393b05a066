# The training example, made elastic: it runs on two to four ranks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../training
patches:
  - target: {kind: Job, name: train}
    patch: |
      - {op: add, path: /metadata/annotations, value: {moorage.dev/min-pods: "2"}}
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: MIN_RANKS, value: "2"}}

# Add this component to an overlay, and Moorage only follows Kueue. Take it out again after the takeover.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: rbac.yaml
  - target: {kind: Role, name: moorage-adapter}
    patch: |-
      - {op: replace, path: /rules, value: []}
  - target: {kind: Deployment, name: moorage-adapter}
    patch: |-
      - {op: replace, path: /spec/replicas, value: 1}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --shadow}

# Moorage's services in a cluster. docs/install.md says what an overlay must add: an image and three Secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: moorage-system
labels:
  - pairs:
      app.kubernetes.io/name: moorage
    includeSelectors: true
resources:
  - namespace.yaml
  - rbac.yaml
  - adapter.yaml
  - admission.yaml
  - console.yaml
  - ledger.yaml
  - placement.yaml
patches:
  - path: every-pod.yaml
    target:
      kind: Deployment

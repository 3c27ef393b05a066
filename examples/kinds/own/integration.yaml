# Declares a custom resource as a kind of workload: moorage install --declare integration.yaml
apiVersion: moorage.dev/v1alpha1
kind: Integration
metadata:
  name: renderjobs.example.com
spec:
  kind: RenderJob
  versions: [v1]
  suspend: spec.runPolicy.paused
  suspended: "'Paused' in conditions"
  succeeded: "'Rendered' in conditions"
  failed: "'Abandoned' in conditions"
  podSets:
    - at: spec.workers
      count: self.replicas
      rank:
        - label: example.com/index

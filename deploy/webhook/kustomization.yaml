# Add this component to an overlay if the API server has no MutatingAdmissionPolicy. `moorage install` then registers it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [webhook.yaml]

# Scrapes every pod of deploy/. Its token needs the role viewer, and its account the right to list those pods.
global:
  scrape_interval: 30s
  evaluation_interval: 30s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: moorage
    scheme: https
    tls_config:
      ca_file: /etc/prometheus/moorage/ca.crt
      # Pods are called by their IP addresses, which the certificate does not have.
      server_name: moorage-admission
    authorization:
      credentials_file: /etc/prometheus/moorage/token
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [moorage-system]}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], target_label: component}

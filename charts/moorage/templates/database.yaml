{{- with .Values.database.url }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "moorage.metadata" (list $ "moorage-database" "ledger") | nindent 2 }}
data:
  url: {{ b64enc . }}
{{- end }}
{{- if include "moorage.hasTrialDatabase" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "moorage.metadata" (list . "moorage-postgres" "postgres") | nindent 2 }}
spec:
  serviceName: moorage-postgres
  selector:
    matchLabels:
      {{- include "moorage.labels" "postgres" | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "moorage.labels" "postgres" | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      priorityClassName: moorage
      {{- include "moorage.pod" (list . 999) | nindent 6 }}
      containers:
        - name: postgres
          image: {{ quote .Values.database.trial.image }}
          command:
            - sh
            - -ec
            - |
              # A first start that is cut short leaves nothing under the real name.
              if [ ! -d /data/postgres ]; then
                rm -rf /data/new
                initdb --pgdata=/data/new --username=moorage --pwfile=/etc/moorage/database/password --auth=scram-sha-256 --encoding=UTF8
                echo 'hostssl all all all scram-sha-256' >> /data/new/pg_hba.conf
                mv /data/new /data/postgres
              fi
              chmod 700 /data/postgres
              exec postgres -D /data/postgres -c 'listen_addresses=*' -c unix_socket_directories=/tmp -c ssl=on \
                -c ssl_cert_file=/etc/moorage/database/tls.crt -c ssl_key_file=/etc/moorage/database/tls.key
          {{- include "moorage.container" (list . "postgres") | nindent 10 }}
          readinessProbe:
            exec: {command: [pg_isready, --host=/tmp, --username=moorage, --dbname=postgres]}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: database, mountPath: /etc/moorage/database, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: database, secret: {secretName: moorage-postgres, defaultMode: 288}}
  # Kubernetes keeps the claim when the StatefulSet goes.
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.database.trial.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources: {requests: {storage: {{ quote .Values.database.trial.size }}}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "moorage.metadata" (list . "moorage-postgres" "postgres") | nindent 2 }}
spec:
  selector:
    {{- include "moorage.labels" "postgres" | nindent 4 }}
  ports:
    - {name: postgres, port: 5432}
{{- end }}

# `make deploy` writes this file from charts/moorage. Edit the chart.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-webhook
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: webhook
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: webhook
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage-webhook
  namespace: moorage-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: moorage-webhook
rules:
  # To tell the adapter and controllers from users, and to guard its metrics.
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # To have the API server trust a new authority.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [moorage]
    verbs: [get, update]
  # To find a namespace's default queue.
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [list]
  # To know the kinds that admins have declared.
  - apiGroups: [moorage.dev]
    resources: [integrations]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: moorage-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: moorage-webhook}
subjects:
  - {kind: ServiceAccount, name: moorage-webhook, namespace: moorage-system}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-webhook
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: webhook
spec:
  selector:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: webhook
  ports:
    - {"name":"https","port":443,"targetPort":9443}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-webhook
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: webhook
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: webhook
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
        app.kubernetes.io/component: webhook
    spec:
      serviceAccountName: moorage-webhook
      priorityClassName: moorage
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: moorage
              app.kubernetes.io/component: webhook
      containers:
        - name: moorage
          image: "moorage:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "webhook"
            - "--listen=0.0.0.0:9443"
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          ports:
            - {name: http, containerPort: 7480}
          resources: {"requests":{"cpu":"100m","memory":"256Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /livez, port: http, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /livez, port: http, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # It answers until the API server has seen that it is leaving.
            preStop: {sleep: {seconds: 5}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: moorage-tls, defaultMode: 288}}
        - {name: access, secret: {secretName: moorage-access, defaultMode: 288}}

# `make deploy` writes this file from charts/moorage. Edit the chart.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: moorage
value: 1000000000
# Or a rollout on a full cluster would evict training pods.
preemptionPolicy: Never
description: For Moorage's own services, without which nothing else that is queued can start.
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-adapter
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: adapter
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: adapter
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-admission
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: admission
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: admission
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-console
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: console
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: console
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-ledger
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: ledger
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: ledger
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: moorage-placement
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: placement
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: placement
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-admission
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: admission
spec:
  selector:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: admission
  ports:
    - {"name":"grpc","port":7400}
    - {"name":"peers","port":7410}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-console
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: console
spec:
  selector:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: console
  ports:
    - {"name":"http","port":7480}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-ledger
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: ledger
spec:
  selector:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: ledger
  ports:
    - {"name":"grpc","port":7402}
    - {"name":"peers","port":7412}
---
apiVersion: v1
kind: Service
metadata:
  name: moorage-placement
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: placement
spec:
  selector:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: placement
  ports:
    - {"name":"grpc","port":7401}
    - {"name":"peers","port":7411}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-adapter
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: adapter
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: adapter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
        app.kubernetes.io/component: adapter
    spec:
      serviceAccountName: moorage-adapter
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
              app.kubernetes.io/component: adapter
      containers:
        - name: moorage
          image: "moorage:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "k8s"
            - "--admission=moorage-admission:7410"
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          ports:
            - {name: http, containerPort: 7480}
          resources: {"requests":{"cpu":"500m","memory":"512Mi"}}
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
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: moorage-tls, defaultMode: 288}}
        - {name: access, secret: {secretName: moorage-access, defaultMode: 288}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-admission
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: admission
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: admission
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
        app.kubernetes.io/component: admission
    spec:
      serviceAccountName: moorage-service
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
              app.kubernetes.io/component: admission
      containers:
        - name: moorage
          image: "moorage:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "admission"
            - "--listen=0.0.0.0:7400"
            - "--placement=moorage-placement:7411"
            - "--ledger=moorage-ledger:7412"
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          ports:
            - {name: http, containerPort: 7480}
          resources: {"requests":{"cpu":1,"memory":"1Gi"}}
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
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: moorage-tls, defaultMode: 288}}
        - {name: access, secret: {secretName: moorage-access, defaultMode: 288}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-console
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: console
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: console
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
        app.kubernetes.io/component: console
    spec:
      serviceAccountName: moorage-service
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
              app.kubernetes.io/component: console
      containers:
        - name: moorage
          image: "moorage:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "console"
            - "--admission=moorage-admission:7400"
            - "--ledger=moorage-ledger:7402"
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          ports:
            - {name: http, containerPort: 7480}
          resources: {"requests":{"cpu":"100m","memory":"128Mi"}}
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
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: moorage-tls, defaultMode: 288}}
        - {name: access, secret: {secretName: moorage-access, defaultMode: 288}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-ledger
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: ledger
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: ledger
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
        app.kubernetes.io/component: ledger
    spec:
      serviceAccountName: moorage-service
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
              app.kubernetes.io/component: ledger
      containers:
        - name: moorage
          image: "moorage:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "ledger"
            - "--listen=0.0.0.0:7402"
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          env:
            - name: MOORAGE_DATABASE_URL
              valueFrom:
                secretKeyRef:
                  name: moorage-database
                  key: url
          ports:
            - {name: http, containerPort: 7480}
          resources: {"requests":{"cpu":"250m","memory":"256Mi"}}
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
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: moorage-tls, defaultMode: 288}}
        - {name: access, secret: {secretName: moorage-access, defaultMode: 288}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moorage-placement
  namespace: moorage-system
  labels:
    app.kubernetes.io/name: moorage
    app.kubernetes.io/component: placement
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: moorage
      app.kubernetes.io/component: placement
  template:
    metadata:
      labels:
        app.kubernetes.io/name: moorage
        app.kubernetes.io/component: placement
    spec:
      serviceAccountName: moorage-service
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
              app.kubernetes.io/component: placement
      containers:
        - name: moorage
          image: "moorage:latest"
          imagePullPolicy: IfNotPresent
          args:
            - serve
            - "placement"
            - "--listen=0.0.0.0:7401"
            - --http=0.0.0.0:7480
            - --tls=/etc/moorage/tls
            - --access=/etc/moorage/access/access.csv
            - --token-review
          ports:
            - {name: http, containerPort: 7480}
          resources: {"requests":{"cpu":1,"memory":"512Mi"}}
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
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /etc/moorage/tls, readOnly: true}
            - {name: access, mountPath: /etc/moorage/access, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        # The mode is 0440.
        - {name: tls, secret: {secretName: moorage-tls, defaultMode: 288}}
        - {name: access, secret: {secretName: moorage-access, defaultMode: 288}}

# A leader and a standby on PostgreSQL. docs/deployment.md shows how to create the Secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chargefed-provider
spec:
  replicas: 2
  # Only the leader is ever ready, so a rolling update would never finish.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: chargefed-provider
  template:
    metadata:
      labels:
        app.kubernetes.io/name: chargefed-provider
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named chargefed would set CHARGEFED_PORT.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: chargefed-provider
      containers:
        - name: provider
          image: chargefed
          command: [csp-server, run, /srv/provider]
          env:
            - { name: CHARGEFED_DASHBOARD_LISTEN, value: 0.0.0.0 } # See metrics.yaml.
          ports:
            - { name: stations, containerPort: 8470 }
            - { name: enrolment, containerPort: 8471 }
            - { name: dashboard, containerPort: 8472 }
          # A standby does not listen, so the Service sends every station to the leader. For the
          # same reason this must not be a liveness probe.
          readinessProbe:
            exec:
              command: [csp-server, health, /srv/provider]
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 2
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 4Gi } # for up to 10,000 stations
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: state, mountPath: /srv/provider }
            - { name: keys, mountPath: /srv/provider/settings.toml, subPath: settings.toml }
            - { name: keys, mountPath: /srv/provider/secrets.json, subPath: secrets.json }
            - { name: keys, mountPath: /srv/provider/dashboard.token, subPath: dashboard.token }
            - { name: sites, mountPath: /srv/provider/sites }
            - { name: prices, mountPath: /srv/provider/prices }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: state
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: keys
          secret:
            secretName: chargefed-provider
            defaultMode: 288 # 0440
        - name: sites
          configMap: { name: chargefed-sites, optional: true }
        - name: prices
          configMap: { name: chargefed-prices, optional: true }

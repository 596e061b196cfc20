# One address for each pod, including the standby, which is never ready.
apiVersion: v1
kind: Service
metadata:
  name: chargefed-metrics
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: chargefed-provider
  ports:
    - { name: dashboard, port: 8472, targetPort: dashboard }
---
# The dashboard's port is plain HTTP, so only Prometheus's namespace may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: chargefed-provider
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: chargefed-provider
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: stations }, { port: enrolment }]
    - ports: [{ port: dashboard }]
      from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring

# Plain TCP: stations authenticate to the provider itself, so no proxy may terminate TLS.
apiVersion: v1
kind: Service
metadata:
  name: chargefed-provider
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local # Failed enrolments are rate-limited by source address.
  selector:
    app.kubernetes.io/name: chargefed-provider
  ports:
    - { name: stations, port: 8470, targetPort: stations }
    - { name: enrolment, port: 8471, targetPort: enrolment }

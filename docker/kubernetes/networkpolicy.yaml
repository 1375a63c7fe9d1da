apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: teletensor
  labels:
    app.kubernetes.io/name: teletensor
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: teletensor
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: teletensor}
        - podSelector:
            matchLabels: {teletensor-client: "true"}
      ports:
        - {port: 7100}
        - {port: 7110}
        - {port: 7180}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 7180}
  # A client chooses what a worker dials, so it may reach only its peers and DNS.
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: teletensor}
      ports:
        - {port: 7100}
        - {port: 7110}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}

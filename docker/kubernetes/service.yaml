apiVersion: v1
kind: Service
metadata:
  name: teletensor
  labels:
    app.kubernetes.io/name: teletensor
spec:
  clusterIP: None
  # Or a client that connects while one worker restarts would number the tasks differently.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: teletensor
  ports:
    - {name: grpc, port: 7100, targetPort: grpc}
    - {name: data, port: 7110, targetPort: data}
    - {name: http, port: 7180, targetPort: http}

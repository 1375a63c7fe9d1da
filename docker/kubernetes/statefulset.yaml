apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: teletensor
  labels:
    app.kubernetes.io/name: teletensor
spec:
  serviceName: teletensor
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: teletensor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: teletensor
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"  # Its tensors would be lost.
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30  # Longer than --grace.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: teletensor-worker
          imagePullPolicy: IfNotPresent
          env:
            - name: TELETENSOR_TOKEN
              valueFrom:
                secretKeyRef: {name: teletensor, key: token}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: TELETENSOR_ADVERTISE
              value: $(POD_NAME).teletensor:7100
            - name: TELETENSOR_DATA_LISTEN
              value: 0.0.0.0:7110
            # TensorFlow would otherwise start a thread for each of the node's cores.
            - name: TELETENSOR_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
            - name: TELETENSOR_LOG_FORMAT
              value: json
          ports:
            - {name: grpc, containerPort: 7100}
            - {name: data, containerPort: 7110}
            - {name: http, containerPort: 7180}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {cpu: "2", memory: 4Gi}  # --max-memory defaults to 80% of this.
          # With TLS, add `scheme: HTTPS` to each probe.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # The worker restarts a crashed engine by itself, and a restart here loses tensors.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 8
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}

apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: teletensor
spec:
  template:
    spec:
      terminationGracePeriodSeconds: 45  # Longer than --grace and a last snapshot.
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: worker
          env:
            # Inside the volume, whose top belongs to root.
            - {name: TELETENSOR_STATE_DIR, value: /state/worker}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi}

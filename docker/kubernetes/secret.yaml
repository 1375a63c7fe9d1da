# It has no data, so that no token is in version control and applying it again keeps yours.
# The workers wait until it has the key `token`; `make kubernetes` adds a random one.
apiVersion: v1
kind: Secret
metadata:
  name: teletensor
  labels:
    app.kubernetes.io/name: teletensor
type: Opaque

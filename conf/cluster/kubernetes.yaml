# Three hosts with no persistent volume, on a PostgreSQL of yours. Push the image to your registry and
# name it below. Then, from this directory:
#   kubectl create secret generic moonbean-cluster --from-literal=token="$(openssl rand -hex 32)" \
#     --from-literal=url=postgresql://shop@db-1,db-2/shop --from-literal=password=...
#   kubectl create configmap moonbean-cluster-config --from-file=moonbean.lua
#   kubectl create configmap moonbean-cluster-listeners --from-file=listeners
#   kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: moonbean-cluster
spec:
  selector:
    app: moonbean-cluster
  # For the console and the commands. Any host shows the shared dead letters.
  ports:
    - { name: http, port: 7480 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: moonbean-cluster
spec:
  replicas: 3
  selector:
    matchLabels:
      app: moonbean-cluster
  template:
    metadata:
      labels:
        app: moonbean-cluster
    spec:
      # Longer than a handler's default timeout, so that running handlers finish.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: moonbean
          image: moonbean:0.1.0
          args: ["run", "--watch"]
          env:
            - name: MOONBEAN_CONF
              value: /config/moonbean.lua
            # The image's variables would otherwise beat the file.
            - { name: MOONBEAN_NNG, value: "off" }
            - { name: MOONBEAN_STOMP, value: "off" }
            - name: MOONBEAN_LOG_FORMAT
              value: json
            - name: MOONBEAN_TOKEN
              valueFrom:
                secretKeyRef: { name: moonbean-cluster, key: token }
            - name: SHOP_URL
              valueFrom:
                secretKeyRef: { name: moonbean-cluster, key: url }
            - name: SHOP_PASSWORD
              valueFrom:
                secretKeyRef: { name: moonbean-cluster, key: password }
          ports:
            - { name: http, containerPort: 7480 }
          # A host stays alive while PostgreSQL is away, since a restart would not help.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: ["ALL"]
          volumeMounts:
            - { name: scratch, mountPath: /data }
            - { name: config, mountPath: /config, readOnly: true }
            - { name: listeners, mountPath: /listeners, readOnly: true }
      volumes:
        # It goes with the pod, and holds nothing that matters.
        - name: scratch
          emptyDir: {}
        - name: config
          configMap:
            name: moonbean-cluster-config
        - name: listeners
          configMap:
            name: moonbean-cluster-listeners

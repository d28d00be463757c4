# Push the image to your registry and name it below. Then:
#   kubectl create secret generic moonbean --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f conf/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: moonbean-listeners
data:
  hello.lua: |
    return {
      activationConfig = { destinationLookup = "hello" },
      onMessage = function(message, ctx)
        ctx.log:info("received", { body = message.body })
      end,
    }
---
apiVersion: v1
kind: Service
metadata:
  name: moonbean
spec:
  selector:
    app: moonbean
  # A listener that is broken at the start keeps the pod unready, but the host still takes messages.
  publishNotReadyAddresses: true
  ports:
    - { name: nng, port: 7470 }
    - { name: http, port: 7480 }
    - { name: stomp, port: 61613 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moonbean
spec:
  serviceName: moonbean
  # Each host has its own database. Several share work only through an outside broker.
  replicas: 1
  selector:
    matchLabels:
      app: moonbean
  template:
    metadata:
      labels:
        app: moonbean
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
            - name: MOONBEAN_LOG_FORMAT
              value: json
            - name: MOONBEAN_TOKEN
              valueFrom:
                secretKeyRef: { name: moonbean, key: token }
          ports:
            - { name: nng, containerPort: 7470 }
            - { name: http, containerPort: 7480 }
            - { name: stomp, containerPort: 61613 }
          # Migrations run at the start, and may take a while.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 300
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
            - { name: data, mountPath: /data }
            - { name: listeners, mountPath: /listeners, readOnly: true }
      volumes:
        - name: listeners
          configMap:
            name: moonbean-listeners
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: ["ReadWriteOnce"]
        resources:
          requests:
            storage: 10Gi

# Push the image to your registry and name it below. Then:
#   kubectl create secret generic moonbean --from-literal=token="$(openssl rand -hex 32)" \
#     --from-literal=stripe=whsec_...
#   kubectl apply -f conf/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: moonbean-config
data:
  moonbean.lua: |
    return {
      webhooks = {
        ["/stripe"] = { destination = "stripe", verify = "stripe", secret = os.getenv("STRIPE_WEBHOOK_SECRET") },
      },
    }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: moonbean-listeners
data:
  payments.lua: |
    local money = require("money")

    return {
      activationConfig = { destinationLookup = "stripe" },
      onMessage = function(message, ctx)
        local event = message:json()
        if event.type ~= "payment_intent.succeeded" then return end
        local payment = event.data.object
        ctx.log:info("paid", { id = payment.id, amount = money.text(payment.amount, payment.currency) })
      end,
    }
---
# A ConfigMap is flat, so the volume below puts each of these keys in lib/.
apiVersion: v1
kind: ConfigMap
metadata:
  name: moonbean-lib
data:
  money.lua: |
    return {
      text = function(cents, currency) return ("%.2f %s"):format(cents / 100, currency:upper()) end,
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
    # The one port for an Ingress to publish.
    - { name: webhooks, port: 7481 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moonbean
spec:
  serviceName: moonbean
  # Each host has its own database. cluster/kubernetes.yaml has several that share one.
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
            - name: MOONBEAN_CONF
              value: /config/moonbean.lua
            - name: MOONBEAN_LOG_FORMAT
              value: json
            - name: MOONBEAN_TOKEN
              valueFrom:
                secretKeyRef: { name: moonbean, key: token }
            - name: STRIPE_WEBHOOK_SECRET
              valueFrom:
                secretKeyRef: { name: moonbean, key: stripe }
          ports:
            - { name: nng, containerPort: 7470 }
            - { name: http, containerPort: 7480 }
            - { name: stomp, containerPort: 61613 }
            - { name: webhooks, containerPort: 7481 }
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
            - { name: config, mountPath: /config, readOnly: true }
            - { name: listeners, mountPath: /listeners, readOnly: true }
      volumes:
        - name: config
          configMap:
            name: moonbean-config
        - name: listeners
          projected:
            sources:
              - configMap:
                  name: moonbean-listeners
              - configMap:
                  name: moonbean-lib
                  items:
                    - { key: money.lua, path: lib/money.lua }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: ["ReadWriteOnce"]
        resources:
          requests:
            storage: 10Gi

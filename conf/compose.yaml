# From the checkout:
#   STRIPE_WEBHOOK_SECRET=whsec_... docker compose -f conf/compose.yaml up -d
#   docker compose -f conf/compose.yaml exec moonbean cat /data/token
#   docker compose -f conf/compose.yaml exec moonbean moonbean reload
name: moonbean
services:
  moonbean:
    image: moonbean
    build:
      context: ..
      dockerfile: Containerfile
    restart: unless-stopped
    # Longer than a handler's default timeout, so that running handlers finish.
    stop_grace_period: 40s
    environment:
      MOONBEAN_CONF: /config/examples.lua
      STRIPE_WEBHOOK_SECRET: ${STRIPE_WEBHOOK_SECRET:-}
    ports:
      - "127.0.0.1:7470:7470"
      - "127.0.0.1:7480:7480"
      # Webhooks, and nothing else: the one port to put behind a public HTTPS address.
      - "127.0.0.1:7481:7481"
      - "127.0.0.1:61613:61613"
    volumes:
      - data:/data
      # A directory, since a file that is mounted alone goes stale when an editor replaces it.
      - .:/config:ro
      - ../listeners:/listeners:ro
volumes:
  data:

# From the checkout:
#   docker compose -f conf/compose.yaml up -d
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
    ports:
      - "127.0.0.1:7470:7470"
      - "127.0.0.1:7480:7480"
      - "127.0.0.1:61613:61613"
    volumes:
      - data:/data
      - ../listeners:/listeners:ro
volumes:
  data:

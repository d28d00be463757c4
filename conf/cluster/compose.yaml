# Three hosts and their PostgreSQL. From this directory:
#   export SHOP_PASSWORD=$(openssl rand -hex 16)
#   docker compose up -d --wait
#   docker compose exec postgres psql -U shop -c "SELECT moonbean.send('orders', json_build_object('id', 1))"
#   docker compose exec postgres psql -U shop -c "TABLE orders"
#   docker compose exec moonbean moonbean status
name: moonbean-cluster
services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${SHOP_PASSWORD:?set SHOP_PASSWORD to any long text}
    volumes:
      - data:/var/lib/postgresql/data
  moonbean:
    image: moonbean
    build:
      context: ../..
      dockerfile: Containerfile
    deploy:
      replicas: 3
    restart: unless-stopped
    # Longer than a handler's default timeout, so that running handlers finish.
    stop_grace_period: 40s
    # A host waits for PostgreSQL by itself. This only lets `up --wait` do the same.
    healthcheck:
      test: ["CMD", "moonbean", "health", "--ready"]
      interval: 5s
      start_period: 60s
    environment:
      MOONBEAN_CONF: /config/moonbean.lua
      # The image's variables would otherwise beat the file.
      MOONBEAN_NNG: "off"
      MOONBEAN_STOMP: "off"
      SHOP_URL: postgresql://shop@postgres/shop
      SHOP_PASSWORD: ${SHOP_PASSWORD}
    volumes:
      - .:/config:ro
      - ./listeners:/listeners:ro
volumes:
  data:

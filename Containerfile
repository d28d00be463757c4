# podman build --format docker -t moonbean .
# Podman's default format has no health checks. BASE is any Debian 13 image.
ARG BASE=debian:trixie-slim

FROM ${BASE} AS build
WORKDIR /source
COPY dev packages.txt ./
COPY scripts scripts
COPY patches patches
RUN ./dev setup build package && scripts/luajit-prefix
COPY . .
RUN ./dev package

FROM ${BASE}
RUN --mount=type=bind,from=build,source=/source/build,target=/build \
    useradd --uid 10001 --user-group --home-dir /data --shell /usr/sbin/nologin moonbean \
    && install -d -o moonbean -g moonbean /data /listeners \
    && apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends /build/moonbean_*.deb \
    && apt-get clean && rm -rf /var/lib/apt/lists/*

ENV MOONBEAN_DB=/data/moonbean.db \
    MOONBEAN_TOKEN_FILE=/data/token \
    MOONBEAN_LISTENERS=/listeners \
    MOONBEAN_NNG=tcp://0.0.0.0:7470 \
    MOONBEAN_STOMP=tcp://0.0.0.0:61613 \
    MOONBEAN_HTTP=http://0.0.0.0:7480 \
    MOONBEAN_WEBHOOK_URL=http://0.0.0.0:7481
USER 10001:10001
WORKDIR /data
VOLUME ["/data", "/listeners"]
EXPOSE 7470 7480 7481 61613
HEALTHCHECK --interval=15s --timeout=5s CMD ["moonbean", "health"]
ENTRYPOINT ["moonbean"]
CMD ["run"]

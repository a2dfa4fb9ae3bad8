# BASE is any Debian-like image with Python 3.11 or later and its venv module.
ARG BASE=docker.io/library/python:3.13-slim

FROM ${BASE} AS build
# Such as --build-arg EXTRAS=text,otel
ARG EXTRAS=text
COPY . /source
RUN python3 -m venv /opt/foxfire \
    && /opt/foxfire/bin/pip install --no-cache-dir --only-binary :all: "/source${EXTRAS:+[$EXTRAS]}" \
    && /opt/foxfire/bin/pip uninstall --yes pip setuptools \
    && find /opt/foxfire/lib/*/site-packages/scipy /opt/foxfire/lib/*/site-packages/sympy -name tests -prune -exec rm -r {} +

FROM ${BASE}
COPY --from=build /opt/foxfire /opt/foxfire
# /cache is like /tmp, so that the server may run as any user: each keeps compiled code in a private folder there.
RUN useradd --uid 10001 --user-group --home-dir /cache --shell /usr/sbin/nologin foxfire \
    && mkdir /models \
    && mkdir --mode 1777 /cache
ENV PATH=/opt/foxfire/bin:$PATH \
    HOME=/cache \
    TMPDIR=/cache \
    FOXFIRE_CACHE_DIR=/cache \
    FOXFIRE_HOST=0.0.0.0
USER 10001:10001
WORKDIR /cache
VOLUME ["/models", "/cache"]
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["python", "-c", "import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('FOXFIRE_HTTP_PORT', 8000))); \
server.request('GET', '/v2/health/ready'); exit(server.getresponse().status != 200)"]
ENTRYPOINT ["foxfire"]
CMD ["serve", "/models"]

# The wheels of torch and faiss bring their CUDA libraries, so the host supplies only the driver.
FROM python:3.14-slim AS build
RUN pip install --no-cache-dir uv && python -m venv /opt/sprompts
WORKDIR /source
# The dependencies are gigabytes, so they get a layer that code changes do not invalidate.
COPY pyproject.toml .
RUN uv pip install --no-cache --compile-bytecode --python /opt/sprompts -r pyproject.toml --extra s3
COPY . .
RUN uv pip install --no-cache --compile-bytecode --python /opt/sprompts --no-deps .

FROM python:3.14-slim
RUN useradd --uid 10001 --user-group --create-home --home-dir /data sprompts && chmod 700 /data
COPY --from=build /opt/sprompts /opt/sprompts
ENV PATH=/opt/sprompts/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    SPROMPTS_HOME=/data/home \
    SPROMPTS_HTTP=0.0.0.0:9400
USER 10001
WORKDIR /data
# The home directory and the weight cache.
VOLUME /data
# The probes need no token. The status page and /metrics need SPROMPTS_HTTP_TOKEN, since this is not loopback.
EXPOSE 9400
# The first start downloads the backbone.
HEALTHCHECK --interval=10s --timeout=5s --start-period=10m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 9400); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["sprompts"]
CMD ["serve"]
